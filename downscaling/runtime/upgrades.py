"""The one place that knows what earlier releases stored."""

import math
from typing import Any, Literal


def upgrade(kind: Literal["model", "checkpoint", "dataset"], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON that describes a stored model, checkpoint or prepared dataset, in the current format.

    Early releases stored fewer checksums. Those that are missing become None.
    """
    if kind == "dataset":
        return {"spans": {}, "starts": {}} | stored
    if kind == "checkpoint":
        return {"checksum": None} | stored
    return _model_from_format_1(stored) if stored["format_version"] == 1 else stored


def _model_from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    transforms = dict(stored["transforms"])
    rain, root = transforms["rain"], dict(transforms.pop("root", None) or {})
    highest = root.pop("cap") if root else rain.get("own_cap") or 500 / math.sqrt(rain["hours"])
    transforms["rain"] = {"hours": rain["hours"]}
    target = {
        "name": "precipitation",
        "units": stored["rain_units"],
        "period_hours": stored["period_hours"],
        "transform": {"kind": "square_root" if root else "log"} | (root or transforms["rain"]),
        "valid_range": [0.0, highest],
    }
    history = {"patience": 0, "recipes": {}, "dates_inherited": [], "description": ""} | stored["history"]
    # Before 0.8.0 a CPU ignored the setting `precision`, and computed in float32.
    precision = stored["precision"] if stored.get("precision_was_used") else "float32"
    absent = {"description_checksum": None, "sampler": None, "calibration": None, "summary": None, "patch": [0, 0]}
    return absent | stored | {"target": target, "transforms": transforms, "history": history, "precision": precision}

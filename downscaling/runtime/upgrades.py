"""The one place that knows what earlier releases stored."""

from typing import Any, Literal


def upgrade(kind: Literal["model", "checkpoint", "dataset"], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON that describes a stored model, checkpoint or prepared dataset, in the current format."""
    if kind == "dataset":
        return {"spans": {}, "starts": {}} | stored
    return stored

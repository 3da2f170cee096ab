"""Turns coarse weather and climate fields into ensembles of fine-scale rainfall, and scores them.

`prepare` makes a paired dataset, `train` fits a `Model` to it, `Model.sample` draws forecasts, and `evaluate` scores
them. Each name is imported when it is first used, so that `--help` is quick and the networks need no data libraries.
"""

import importlib
from typing import TYPE_CHECKING, Any

from downscaling.errors import InputError as InputError

if TYPE_CHECKING:
    from downscaling.evaluation.arrays import evaluate as evaluate
    from downscaling.evaluation.report import figures as figures
    from downscaling.evaluation.results import Evaluation as Evaluation
    from downscaling.experiment.stages import train as train
    from downscaling.forecasting.model import Model as Model
    from downscaling.forecasting.storage import load as load
    from downscaling.preparation.pipeline import prepare as prepare
    from downscaling.readers.arrays import open_field as open_field
    from downscaling.readers.arrays import open_rainfall as open_rainfall
    from downscaling.readers.arrays import regrid as regrid
    from downscaling.training.networks import network_family as network_family

_MODULES = {
    "prepare": "preparation.pipeline",
    "train": "experiment.stages",
    "network_family": "training.networks",
    "Model": "forecasting.model",
    "load": "forecasting.storage",
    "evaluate": "evaluation.arrays",
    "Evaluation": "evaluation.results",
    "figures": "evaluation.report.figures",
    "layers": "layers",
    **dict.fromkeys(["open_field", "open_rainfall", "regrid"], "readers.arrays"),
}
__all__ = ["InputError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    return module if name in ("figures", "layers") else getattr(module, name)


def __dir__() -> list[str]:
    return __all__

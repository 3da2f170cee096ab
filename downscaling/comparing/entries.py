"""The trained models of a comparison, and how they are related."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from downscaling import files, fine_tuning, sources
from downscaling.config import flatten, override
from downscaling.data.joining import same_place
from downscaling.data.periods import spans_of, within
from downscaling.data.region import Region
from downscaling.errors import InputError
from downscaling.experiment import Experiment
from downscaling.forecasting.model import Model
from downscaling.forecasting.storage import load_model
from downscaling.settings import BASELINES
from downscaling.workdir import CHANGEABLE, Workdir

OWN_INPUTS = "_own_inputs"


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    name: str
    model: Model
    experiment: Experiment | None  # None if there is only `model/`.

    def own_test_times(self, place: Region) -> Region | None:
        """Those that it forecasts by itself, if it was trained there."""
        tested = self.experiment.times("test") if self.experiment else []
        return next((region for region in tested if same_place(region.first, place.first)), None)

    def has_seen(self, region: Region) -> list[bool]:
        """For each time: was it trained on, anywhere, or validated on in an area that overlaps?

        A checkpoint that was chosen on distant weather knows nothing of this region's, and the years of Cooper et al.
        need that much.
        """
        spans = []
        for site, seen in self.model.history["dates_seen"].items():
            spans += spans_of(seen["train"])
            spans += spans_of(seen["validation"]) if self.model.sites[site].grid.may_overlap(region.grid.bounds) else []
        return (within(region.stamps, spans) | fine_tuning.was_seen_before(self.model, region)).tolist()

    def recipe(self, *ignored: str) -> Hashable:
        """How it was trained, its data apart."""
        if not self.experiment:
            return self.name
        ignored = (*ignored, *CHANGEABLE, "data.synthetic_regions")
        fields = {k: v for k, v in flatten(self.experiment.config.to_dict()).items() if not k.startswith(ignored)}
        length = self.model.history["steps"], self.model.history.get("patience", 0)
        return files.digest(self.model.family.name, fields, length, self.model.sampling)


def open_entry(name: str, root: Path, overrides: Mapping[str, str]) -> Entry:
    model, workdir = load_model(root), Workdir(root)
    if not workdir.record.exists():
        return Entry(name, model, None)
    config = override(workdir.saved_config(model.family), overrides)
    try:
        study = sources.open_data(config.settings, workdir)
    except InputError as error:
        raise InputError(
            f"Cannot open the data of {root}. {error} If it has moved, run that experiment with --mode=sample and "
            f"its new --config.data.paths; or compare {workdir.model} alone."
        ) from error
    identity = study.identity
    try:
        workdir.check_data(identity)
    except InputError as error:  # Its advice is for training.
        raise InputError(
            f"The data of {root} has changed since it was trained. Restore it, or compare {workdir.model} alone."
        ) from error
    model = dataclasses.replace(model, sampling=config.sections.get("sampler"))  # It may have changed since training.
    return Entry(name, model, Experiment(config, workdir, study))


def name_workdirs(roots: Sequence[Path]) -> dict[str, Path]:
    """By the shortest ends of their paths that tell them apart. One that is given twice counts once."""
    paths = list(dict.fromkeys(root.resolve() for root in roots))
    parts = [path.parts[:-1] if path.name == "model" else path.parts for path in paths]
    names = [files.safe_name(part[-1]) for part in parts]
    for length in range(2, max(map(len, parts)) + 1):
        counts = collections.Counter([*names, *BASELINES, "observed"])
        names = [
            files.safe_name("-".join(part[-length:])) if counts[name] > 1 or name.endswith(OWN_INPUTS) else name
            for name, part in zip(names, parts, strict=True)
        ]
    if len({*names, *BASELINES}) < len(paths) + len(BASELINES) or any(name.endswith(OWN_INPUTS) for name in names):
        raise InputError(f"The work directories need names of their own, in letters and digits: got {names}.")
    return dict(zip(names, paths, strict=True))


def repeats(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The groups whose members differ in their seed alone."""
    return groups(entries, lambda e: (e.recipe("seed"), e.experiment and files.digest(e.experiment.study.fingerprints)))


def groups(entries: Sequence[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    """Those of two or more with one key, in the order given."""
    keys = [key(entry) for entry in entries]
    found = (list(itertools.compress(entries, (other == one for other in keys))) for one in dict.fromkeys(keys))
    return [group for group in found if len(group) > 1]

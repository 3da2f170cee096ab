"""The files that a config names, or the synthetic ones that stand for them."""

from pathlib import Path

from downscaling import fine_tuning
from downscaling.data import synthetic, synthetic_climate
from downscaling.data.study import Study, open_study
from downscaling.settings import Settings, comma_separated
from downscaling.workdir import Workdir


def open_data(settings: Settings, workdir: Workdir) -> Study:
    """The paired datasets, split as they were when the experiment in `workdir` began."""
    cache = Path(settings.data.cache) if settings.data.cache else workdir.root / "cache"
    earlier = {name: saved["spans"] for name, saved in workdir.saved_regions().items()}
    parent = fine_tuning.parent_of(settings, workdir)
    inherited = parent.transforms if parent else None
    return open_study(paths(settings, workdir)[0], settings.data, cache, earlier, inherited)


def paths(settings: Settings, workdir: Workdir) -> tuple[list[Path], list[Path]]:
    """Of the paired datasets, and of the GCMs' inputs."""
    data, folder = settings.data, workdir.root / f"synthetic-{settings.data.synthetic_times}"
    paired, gcms = ([Path(path) for path in comma_separated(text)] for text in (data.paths, settings.gcm.paths))
    if not data.synthetic_times:
        return paired, gcms
    if data.synthetic_kind == "weather":
        return synthetic.write_regions(folder, data.synthetic_times, comma_separated(data.synthetic_regions)), gcms
    run, gcm = synthetic_climate.write_climate(folder, data.synthetic_times)
    return [run], gcms or [gcm]

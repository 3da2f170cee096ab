"""`--dry-run`: checks an experiment and estimates its needs, in seconds and with no GPU. It writes nothing."""

import contextlib
import dataclasses
import math
import shutil
import tempfile
import zlib
from pathlib import Path

import jax

from downscaling.config import Config, ablation_config
from downscaling.data.region import Region
from downscaling.data.splits import SplitData
from downscaling.errors import InputError
from downscaling.experiment.inputs import open_data, open_gcms
from downscaling.experiment.stages import Experiment
from downscaling.experiment.workdir import Workdir
from downscaling.family import Layout
from downscaling.runtime import costs, files
from downscaling.runtime.devices import cores
from downscaling.runtime.sharding import abstract_batch, abstract_mesh
from downscaling.training.checkpoints import LATEST_KEPT
from downscaling.training.examples import RESIDENT_SHARE
from downscaling.training.fitting import make_trainer, training_cores
from verification.platforms import planning_for

SAMPLED_TIMES = 8
# These assume an A100 of 80 GB at 60% of its peak, in operations a second and in bytes a second.
GPU_RATES, GPU_BANDWIDTH = {"bfloat16": 187e12, "tf32": 94e12, "float32": 12e12}, 1.2e12
GPU_BYTES = 60e9  # JAX takes three quarters of its memory.
CORE_RATE = 40e9  # A CPU core does this many operations a second.
CORES_PER_GPU = 8  # The scripts in `launch/` ask for this many.
# A core takes these seconds for each patch, and then reads this many cells a second.
READ_SECONDS, READ_CELLS = 3e-4, 4e7
FORECAST_BYTES = 3.3  # A compressed value takes this many bytes.
GIB = 2**30


@dataclasses.dataclass(frozen=True)
class StepCost:
    """The cost of one training step on each device."""

    flops: float
    bytes_moved: float
    state_bytes: int
    working_bytes: int
    examples: float


def step_cost(config: Config, layout: Layout, devices: int, platform: str) -> StepCost:
    """Returns the cost of a training step, by tracing it for the given number of devices and platform."""
    with planning_for(platform):
        trainer = make_trainer(config, layout, abstract_mesh(devices))
        leading = trainer.batches_per_step, config.settings.train.batch_size
        state = jax.eval_shape(trainer.initialize, jax.random.key(0))
        batch = abstract_batch(layout, leading, config.family.takes_cells(config.sections["model"]))
        step = costs.without_dead_code(jax.make_jaxpr(trainer.step)(state, batch))
    memory = costs.size_of(jax.tree.leaves(state)), costs.working_bytes(step, platform)
    examples = math.prod(leading) / devices
    return StepCost(costs.flops(step, platform), costs.bytes_moved(step, platform), *memory, examples)


def dry_run(config: Config, workdir: Workdir, gpus: int) -> None:
    """Checks an experiment and prints its estimated cost on `gpus` GPUs, or on this machine's CPU if that is 0."""
    workdir.check_config(config)
    settings, models = config.settings, 2 if ablation_config(config) else 1
    with tempfile.TemporaryDirectory() as scratch:
        home = Workdir(Path(scratch)) if settings.data.synthetic_times else workdir
        with contextlib.closing(open_data(config, home)) as data:
            experiment = Experiment(config, home, data, open_gcms(data, settings, home))
            for one in experiment.with_ablation().values():
                one.check_settings()
            experiment.describe()
            experiment.check_alignment()
            experiment.plan_scoring("test", list(experiment.with_ablation()))
            cache_bytes = sum(_cache_bytes(region, data) for region in data.split("train"))
            resident = sum(_examples_bytes(region, data) for region in data.split("train"))
            values = sum(_values(region, settings.sample.members) for region in experiment.times("test"))
            values += sum(_values(gcm.times, settings.gcm.members * len(gcm.kinds)) for gcm in experiment.gcms)
            layout = data.layout(settings.data.patch)
            count = gpus or training_cores(config, layout, cores())
            cost = step_cost(config, layout, count, "cuda" if gpus else "cpu")
    # While a checkpoint or a forecast is written, the disk holds one more copy of it.
    checkpoint_bytes = models * (LATEST_KEPT + 2) * cost.state_bytes
    own_bytes = checkpoint_bytes + (models + 1 / len(data.regions)) * values * FORECAST_BYTES
    cache = Path(settings.data.cache).expanduser() if settings.data.cache else workdir.root / "cache"
    lines = _check_disks({cache: 0 if _is_cached(cache, data) else cache_bytes, workdir.root: own_bytes}, workdir)
    seconds, notes = _gpu_seconds(cost, layout, resident, settings.precision) if gpus else (cost.flops / CORE_RATE, [])
    print(
        "The config and a sample of the data are valid. These figures are rough estimates.",
        *lines,
        f"Memory to train: {(cost.state_bytes + cost.working_bytes) * (1 if gpus else count) / GIB:.2f} GiB on "
        + (f"each GPU, with {gpus}." if gpus else "this machine's CPU, plus about 1 GiB for the program."),
        f"Work: {cost.flops / 1e9:,.0f} GFLOP and {cost.bytes_moved / 1e9:,.1f} GB moved in a step, on each device.",
        *notes,
        f"Time to train: {seconds:.3f} s a step and {models * settings.train.steps * seconds / 3600:,.2f} hours"
        + (" on A100s, not counting communication or validation." if gpus else "."),
        sep="\n",
    )


def _gpu_seconds(cost: StepCost, layout: Layout, examples_bytes: int, precision: str) -> tuple[float, list[str]]:
    """Returns the time of a step, and a line about its input. Memory traffic and arithmetic do not overlap."""
    busy = cost.flops / GPU_RATES[precision] + cost.bytes_moved / GPU_BANDWIDTH
    line = f"Input: each GPU needs {cost.examples / busy:,.0f} patches a second. "
    line += f"The examples ({examples_bytes / GIB:,.2f} GiB) "
    if examples_bytes <= RESIDENT_SHARE * (GPU_BYTES - cost.state_bytes - cost.working_bytes):
        return busy, [line + "fit on it."]
    rate = CORES_PER_GPU / (READ_SECONDS + math.prod(layout.patch) / READ_CELLS)
    line += f"stay on the disk, and {CORES_PER_GPU} cores read about {rate:,.0f} a second."
    return max(busy, cost.examples / rate), [line + " Give each task more cores." * (cost.examples / rate > busy)]


def _examples_bytes(region: Region, data: SplitData) -> int:
    """Returns the memory that a device needs to hold a region's training split."""
    coarse = len(region.case_labels) * math.prod(region.grid.coarse_shape) * len(data.schema.predictors)
    return 4 * len(region) * (coarse + region.runs * math.prod(region.grid.shape))


def _values(region: Region, members: int) -> int:
    return len(region) * len(region.case_labels) * members * math.prod(region.grid.shape)


def _cache_bytes(region: Region, data: SplitData) -> float:
    """Estimates the size of a region's cached examples from a few times. Reading those also checks their values."""
    region.read_static(data.schema.static)
    sample = region.random_subset(SAMPLED_TIMES)
    each = (
        len(zlib.compress(one.targets().tobytes(), 1)) + one.predictors(data.schema.predictors).nbytes
        for one in sample.chunks()
    )
    return sum(each) * len(region) / len(sample)


def _is_cached(cache: Path, data: SplitData) -> bool:
    """Guesses whether the examples are cached. Only reading all the data could tell for certain."""
    return sum(path.is_dir() for path in cache.glob("examples/[!.]*")) >= len(data.regions)


def _check_disks(needs: dict[Path, float], workdir: Workdir) -> list[str]:
    by_disk: dict[int, tuple[Path, float]] = {}
    for path, size in needs.items():
        folder = files.nearest_folder(path)
        first, total = by_disk.get(folder.stat().st_dev, (folder, 0))
        by_disk[folder.stat().st_dev] = first, total + size
    lines = []
    for folder, size in by_disk.values():
        free = shutil.disk_usage(folder).free
        lines.append(f"Disk: {size / GIB:.2f} GiB, where {folder} has {free / GIB:.1f} free.")
        if size > free and not workdir.model.exists():
            raise InputError(f"{lines[-1]} Free some space, or move --workdir or --config.data.cache to another disk.")
    return lines

"""The shipped experiments, on synthetic arrays. They need only jax, flax, optax and numpy."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from cgan_jax import settings as cgan
from cgan_jax.family import CGAN
from diffusion_jax.family import DIFFUSION
from downscaling.family import Batch, Family, Layout, Sampler, Trainer
from downscaling.forecasting.members import Case, MemberProgram, case_key
from downscaling.runtime import costs
from downscaling.runtime.sharding import Feed, abstract_batch, compile_initializer, compile_step

SIDE = 940  # This is the side of the UK's grid in Cooper et al., in fine cells.
PAPER = Layout(predictors=9, static=2, factor=10, patch=(200, 200), cells=SIDE**2)
UKCP18 = Layout(predictors=1, static=0, factor=1, patch=(64, 64), cells=64**2)
# These count the work of the networks as published, whatever is really computed. The last is for one field.
MEMBER_GFLOP, STEP_GFLOP, NCSNPP_GFLOP = 2918.5, 15_930, 84.25


@dataclasses.dataclass(frozen=True)
class Workload:
    family: Family
    layout: Layout
    batch_size: int
    sections: dict[str, Any]  # These are the family's own settings.

    @classmethod
    def of(cls, family: Family, layout: Layout, batch_size: int) -> "Workload":
        """Returns the workload with the family's default settings."""
        return cls(family, layout, batch_size, {name: kind() for name, kind in family.sections.items()})

    def but(self, **changes: dict[str, Any]) -> "Workload":
        """Returns a copy with changes to some fields of each section, or of the `layout`."""
        parts = {
            n: dataclasses.replace(s, **changes.get(n, {}))
            for n, s in (self.sections | {"layout": self.layout}).items()
        }
        return Workload(self.family, parts.pop("layout"), self.batch_size, parts)

    def trainer(self, mesh: Mesh, precision: str) -> Trainer:
        options = {name: section for name, section in self.sections.items() if name != "sampler"}
        return self.family.trainer(self.layout, mesh, precision, **options)

    def sampler(self, precision: str) -> Sampler:
        sections = (self.sections[name] for name in ("model", "sampler") if name in self.sections)
        return self.family.sampler(self.layout, precision, *sections)

    @property
    def takes_cells(self) -> bool:
        return self.family.takes_cells(self.sections["model"])

    def trace_step(self, trainer: Trainer, feed: Feed, state: Any) -> jax.stages.Traced:
        """Traces a step as the training loop does."""
        batch = abstract_batch(self.layout, feed.slots.shape, self.takes_cells)
        return compile_step(trainer.step, feed).trace(state, batch)

    def weight_shapes(self, mesh: Mesh) -> Any:
        """Returns the shapes and types of the weights that its sampler takes."""
        trainer = self.trainer(mesh, "float32")
        return jax.eval_shape(lambda key: trainer.weights(trainer.initialize(key)), jax.random.key(0))

    def fields(self, leading: tuple[int, ...], side: int) -> Any:
        """Returns a `Batch` of square fields with these leading axes. It rains where the first predictor is high."""
        rng, factor = np.random.default_rng(0), self.layout.factor
        predictors = rng.random((*leading, side // factor, side // factor, self.layout.predictors), np.float32)
        static = rng.random((*leading, side, side, self.layout.static), np.float32)
        cells = np.resize(np.arange(min(side**2, self.layout.cells), dtype=np.int32), (*leading, side, side, 1))
        wetness = predictors[..., :1].repeat(factor, -2).repeat(factor, -3)
        rain = np.maximum(8 * wetness - 4 + rng.standard_normal(wetness.shape, np.float32), 0)
        return Batch._make([predictors, static, np.log10(1 + rain), cells if self.takes_cells else None])


class Training:
    """A workload's compiled step and its state. Each call takes a step on the same batch, and returns its metrics."""

    def __init__(self, workload: Workload, mesh: Mesh, precision: str, **compiler_options: Any) -> None:
        self.trainer = workload.trainer(mesh, precision)
        feed = Feed(mesh, (self.trainer.batches_per_step, workload.batch_size))
        self.state = compile_initializer(self.trainer.initialize, mesh)(jax.random.key(0))
        self.batches = feed.put(workload.fields(feed.slots.shape, workload.layout.patch[0]))
        self.step = workload.trace_step(self.trainer, feed, self.state).lower().compile(compiler_options)

    def __call__(self) -> dict[str, jax.Array]:
        self.state, metrics = self.step(self.state, self.batches)
        return metrics

    @property
    def weights(self) -> Any:
        """A copy on the host, since a step reuses the arrays of the state."""
        return jax.tree.map(np.array, self.trainer.weights(self.state))

    @property
    def gib(self) -> float:
        """The memory that a step needs on each device."""
        return costs.compiled_bytes(self.step) / 2**30


class Sampling:
    """A sampler with some cases on a square grid, on one device."""

    def __init__(self, workload: Workload, sampler: Sampler, side: int, cases: int = 1) -> None:
        predictors, static, _, cells = workload.fields((cases,), side)
        self.cells = None if cells is None else cells[0, ..., 0]
        self.static, self.program = static[0], MemberProgram(sampler, jax.local_devices()[:1])
        self.cases: list[Case] = [(fields, case_key(number)) for number, fields in enumerate(predictors)]

    def __call__(self, weights: Any, members: int, **options: Any) -> list[np.ndarray]:
        """Returns the blocks of members on the host. The options are those of `MemberProgram.blocks`."""
        return [
            block.values
            for block in self.program.blocks(weights, self.cases, self.static, members, cells=self.cells, **options)
        ]


def random_weights(workload: Workload, mesh: Mesh) -> Any:
    """Returns weights that keep the size of a signal from layer to layer. Making them compiles nothing."""
    rng = np.random.default_rng(0)

    def draw(like: jax.ShapeDtypeStruct) -> jax.Array:
        spread = math.prod(like.shape[:-1]) ** -0.5 if like.ndim > 1 else 0.3
        return jax.device_put(np.asarray(spread * rng.standard_normal(like.shape, np.float32)), mesh.devices.flat[0])

    return jax.tree.map(draw, workload.weight_shapes(mesh))


# A test checks that these match the files in `configs/`, which need ml-collections.
PUBLISHED = Workload.of(CGAN, PAPER, 2)
TAPERED = Workload(
    CGAN,
    PAPER,
    32,
    {
        "model": cgan.ModelSettings(192, 16, generator="tapered", coarse_blocks=6, fine_features=64),
        "loss": cgan.LossSettings("almost_fair_crps", 8.0, members=4, rain_weight=1.0, spectral_weight=1.0),
        "optimizer": cgan.OptimizerSettings(5e-4, 3e-4, 0.9, 0.99, 0, 500, 20_000, 10_000, 0.1, 20.0),
    },
)
NARROW_TAPERED = TAPERED.but(model={"features": 64, "coarse_blocks": 1, "fine_features": 16})
EMULATOR = Workload.of(DIFFUSION, UKCP18, 16)
WINDOWED = Workload.of(DIFFUSION, dataclasses.replace(PAPER, patch=(70, 70), target_std=0.5), 16).but(
    model={"preconditioning": "edm", "head_convolutions": 1}, sampler={"method": "short_dpm_solver"}
)

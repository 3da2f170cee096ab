"""Makes a family of models from a Flax module and a loss."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import verification
from downscaling.errors import InputError
from downscaling.family import Batch, Family, Layout
from downscaling.layers.precision import matmul_precision
from downscaling.runtime.progress import log
from downscaling.runtime.sharding import abstract_batch, spread
from downscaling.settings import RESERVED_NAMES, between
from downscaling.training.updates import State, updated_average, warmup_factor

type Build = Callable[[Any], nn.Module]  # It makes the network from the `model` settings.
type Loss = Callable[[jax.Array, jax.Array], jax.Array]

DEFAULTS = {  # These suit a small network on a CPU. Every observed cell is used, and wet patches are not favoured.
    "precision": "tf32",
    **{"data.scaling": "standard", "data.patch": 70, "data.min_observed": 0.0, "data.class_weights": ()},
    **{"train.steps": 2000, "train.batch_size": 16, "train.checkpoints": 10, "train.calibration_fields": 4000},
    **{"train.validation_times": 180, "train.validation_members": 8, "train.validation_score": "fair_crps"},
    **{"sample.members": 20, "sample.times": 0, "evaluate.variogram_block": 1},
}


@dataclasses.dataclass(frozen=True)
class LossSettings:
    members: int = between(1, 64, default=4)  # The loss is given this many members for each example.


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    learning_rate: float = between(1e-12, 1e9, default=2e-3)
    warmup_steps: int = between(0, 10**9, default=50)
    weight_decay: float = between(0, 1e3, default=0.01)
    clip_norm: float = between(1e-12, 1e12, default=1.0)  # The gradient is scaled down to at most this norm.
    average_steps: int = between(0, 10**9, default=200)  # The model is the mean of the weights over about these steps.


def fair_crps(members: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the fair continuous ranked probability score, which is lowest for members that are calibrated."""
    return verification.crps(members, target, fair=True)


def network_family(
    name: str, network: nn.Module, loss: Loss = fair_crps, *, defaults: Mapping[str, Any] | None = None
) -> Family:
    """Makes a family of models from your own network, for `train` and `load`.

    Args:
        name: The name of its models in the scores and in the model folder.
        network: Maps standardised predictors `[B, h, w, P]` and static fields `[B, H, W, S]` to one member of
            `log10(1 + rain in mm)`, `[B, H, W, 1]`. It takes its random keys from `self.make_rng("noise")`. It is
            trained on patches and run on whole grids. Its fields that hold numbers, text, Booleans or tuples of
            numbers become the settings `model.*`, which are stored with the weights.
        loss: Maps members `[M, B, H, W, 1]` and their target `[B, H, W, 1]` to a loss for each cell, or to one
            number. Both are 0 in unobserved cells, and those cells are left out of the mean.
        defaults: Settings to use unless `train` overrides them, such as `{"loss.members": 1}`.
    """
    if not isinstance(network, nn.Module):
        raise InputError(f"network is {network!r}. Give an instance of a flax.linen.Module, such as MyNetwork().")
    if not re.fullmatch(r"[^\W_](\w*[^\W_])?", name) or name in (*RESERVED_NAMES, "ablation"):
        raise InputError(f"The name {name!r} is taken or not allowed. Choose another, in letters, digits and _.")
    values = {field.name: getattr(network, field.name) for field in dataclasses.fields(network) if field.name != "name"}
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
    settings = [(key, type(value), value) for key, value in values.items() if _is_setting(value)]
    model = dataclasses.make_dataclass("ModelSettings", settings, frozen=True)
    build = functools.partial(_configured, network)
    return Family(
        name,
        {"model": model, "loss": LossSettings, "optimizer": OptimizerSettings},
        trainer=functools.partial(_Trainer, build, loss),
        sampler=lambda layout, precision, model: _Sampler(build, model, precision),
        describe=lambda **sections: f"the network {type(network).__name__}",
        check=functools.partial(_check_members, loss),
        probe=lambda layout, model, **others: _probe(build, loss, layout, model, others.get("loss")),
        demo="a file that defines get_config, as in docs/extending.md",
        defaults=DEFAULTS | dict(defaults or {}),
    )


def _check_members(function: Loss, loss: LossSettings, **others: Any) -> None:
    if function is fair_crps and loss.members < 2:
        raise InputError(
            "The default loss, the fair CRPS, needs two members. Raise loss.members, or give another loss."
        )


def _is_setting(value: Any) -> bool:
    return (
        all(isinstance(n, int | float) for n in value)
        if type(value) is tuple
        else type(value) in (int, float, str, bool)
    )


def _configured(network: nn.Module, model: Any) -> nn.Module:
    """Returns the network with the `model` settings. An override gives tuples of floats, which may stand for ints."""
    fields = dict(vars(model))
    for name, values in fields.items():
        if isinstance(values, tuple) and all(isinstance(n, int) for n in getattr(network, name)):
            fields[name] = tuple(int(n) if float(n).is_integer() else n for n in values)
    return network.clone(**fields)


@dataclasses.dataclass(frozen=True)
class _Sampler:
    build: Build  # Unlike a module, whose fields may be lists, this can always be hashed.
    model: Any
    precision: str

    def condition(self, weights: Any, predictors: jax.Array, static: jax.Array, *cells: jax.Array) -> Any:
        return predictors, jnp.broadcast_to(static, (len(predictors), *static.shape[1:]))

    def draw(self, weights: Any, condition: Any, keys: jax.Array) -> jax.Array:
        """Runs the network on each input alone, so that a member never depends on the rest of its batch."""

        def member(predictors: jax.Array, static: jax.Array, key: jax.Array) -> jax.Array:
            return jnp.asarray(
                self.build(self.model).apply(weights, predictors[None], static[None], rngs=_streams(key))
            )[0]

        with matmul_precision(self.precision):
            return jax.vmap(member)(condition[0], condition[1], keys).astype(jnp.float32)


@functools.lru_cache(8)
def _probe(
    build: Build, loss: Loss, layout: Layout, model: Any, settings: LossSettings | None
) -> dict[str, list[float]]:
    """Returns what the network and the loss give for fixed numbers, which changes if their code does."""
    rng, key = np.random.default_rng(0), jax.random.key(0)

    def filled(shapes: Any) -> Any:
        return jax.tree.map(lambda a: rng.normal(0.1, math.prod(a.shape[:-1]) ** -0.5, a.shape).astype("f4"), shapes)

    predictors, static, target, _ = jax.tree.map(
        lambda a: rng.random(a.shape, np.float32), abstract_batch(layout, (1,), with_cells=False)
    )
    weights = filled(jax.eval_shape(functools.partial(_initial_weights, build(model), layout), key))
    with matmul_precision("float32"):
        draw = jax.jit(_Sampler(build, model, "float32").draw)
        output, other = (draw(weights, (predictors, static), one[None]) for one in jax.random.split(key))
        found = {"network": [float(np.mean(output)), float(np.std(output))]}
        if settings is None:  # A model that is loaded has no loss.
            return found
        losses = jax.jit(loss)(rng.random((settings.members, *target.shape), np.float32), target)
    if settings.members > 1 and np.array_equal(output, other):
        log.warning(
            "Warning: all the members of this network are the same. Add noise, or nn.Dropout with deterministic=False; "
            "or set loss.members and sample.members to 1."
        )
    return found | {"loss": [float(np.mean(losses))]}


def _initial_weights(network: nn.Module, layout: Layout, key: jax.Array) -> Any:
    batch = jax.tree.map(jnp.zeros_like, abstract_batch(layout, (1,), with_cells=False))
    output, params = network.init_with_output({"params": key} | _streams(key), *batch[:2])
    if jnp.shape(output) != batch.target.shape:
        raise InputError(
            f"The network gives the shape {jnp.shape(output)} for predictors {batch.predictors.shape} and static "
            f"fields {batch.static.shape}. It must give {batch.target.shape}."
        )
    if set(params) != {"params"}:
        raise InputError(
            f"The network has the variable collections {sorted(params)}, but it must have 'params' and no other. "
            "Use nn.GroupNorm or nn.LayerNorm in place of nn.BatchNorm."
        )
    return params


def _streams(key: jax.Array) -> dict[str, jax.Array]:
    return dict(zip(("noise", "dropout"), jax.random.split(key), strict=True))


@dataclasses.dataclass(frozen=True)
class _Trainer:
    build: Build
    loss_function: Loss
    layout: Layout
    mesh: Mesh
    precision: str
    model: Any
    loss: LossSettings
    optimizer: OptimizerSettings
    microbatches: int = 1
    batches_per_step = 1

    def initialize(self, key: jax.Array) -> State:
        params_key, key = jax.random.split(key)
        params = _initial_weights(self.build(self.model), self.layout, params_key)
        return State(jnp.zeros((), jnp.int32), key, params, self._adamw.init(params), params)

    def weights(self, state: State) -> Any:
        return state.average

    def with_weights(self, state: State, weights: Any) -> State:
        return state._replace(params=weights, average=weights)

    def step(self, state: State, batches: Batch) -> tuple[State, dict[str, jax.Array]]:
        batch, key = jax.tree.map(lambda a: a[0], batches), jax.random.fold_in(state.key, state.step)
        loss, gradients = jax.value_and_grad(self._mean_loss)(state.params, batch, key)
        updates, optimizer = self._adamw.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        average = updated_average(state.average, params, state.step, self.optimizer.average_steps)
        metrics = {"loss": loss, "gradient_norm": optax.tree.norm(gradients)}
        return State(state.step + 1, state.key, params, optimizer, average), metrics

    def _mean_loss(self, params: Any, batch: Batch, key: jax.Array) -> jax.Array:
        def generate(params: Any, rows: tuple[jax.Array, ...]) -> jax.Array:
            draw = functools.partial(self._sampler.draw, params, rows[:2])
            return jax.vmap(draw, in_axes=1, out_axes=1)(jax.random.wrap_key_data(rows[2]))

        keys = jax.random.key_data(jax.random.split(key, (len(batch.target), self.loss.members)))
        members = spread(generate, self.mesh, self.microbatches)(params, (*batch[:2], keys)).swapaxes(0, 1)
        is_observed = ~jnp.isnan(batch.target)
        losses = self.loss_function(jnp.where(is_observed, members, 0), jnp.where(is_observed, batch.target, 0))
        if jnp.shape(losses) not in ((), is_observed.shape, members.shape):
            raise InputError(f"The loss gives the shape {jnp.shape(losses)}. Give one number, or {is_observed.shape}.")
        if not jnp.ndim(losses):
            return losses
        return jnp.mean(jnp.where(is_observed, losses, 0)) * is_observed.size / jnp.maximum(is_observed.sum(), 1)

    @property
    def _sampler(self) -> _Sampler:
        return _Sampler(self.build, self.model, self.precision)

    @property
    def _adamw(self) -> optax.GradientTransformation:
        settings = self.optimizer

        def learning_rate(step: jax.Array) -> jax.Array:
            return settings.learning_rate * warmup_factor(step, settings.warmup_steps)

        adamw = optax.adamw(learning_rate, b2=0.99, weight_decay=settings.weight_decay)
        return optax.chain(optax.clip_by_global_norm(settings.clip_norm), adamw)

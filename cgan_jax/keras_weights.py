"""Reads a generator that the code of Harris et al. (2022), or code derived from it, saved with Keras 2."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import jax
import numpy as np

from cgan_jax.networks import BLOCKS, Generator, upsampling_steps
from cgan_jax.settings import ModelSettings
from downscaling.errors import InputError
from downscaling.family import Layout
from downscaling.settings import build

MOST_BYTES = 2**32
REMEDY = "Give a generator's file, such as gen_weights-0163840.h5, that Keras 2 wrote in the mode 'GAN' with no norm."

Layer = dict[str, np.ndarray]  # The keys are "kernel" and "bias".


class KerasGenerator(NamedTuple):
    model: ModelSettings
    factor: int
    weights: Any


def read_generator(path: Path, predictors: int, static: int, noise_channels: int) -> KerasGenerator:
    """Returns the generator in a Keras file. Its widths, depth and factor come from the shapes of its layers."""
    try:
        plain, padded, output = _layers(path)
        (*_, inputs, features), blocks = padded[0]["kernel"].shape, len(padded) // 2
        # Only the static reducer and the skips have no padding. A step of 1 is always the only step.
        reducer = plain[: max(1, sum(len(layer["kernel"]) > 1 for layer in plain))]
        steps, fields = tuple(len(layer["kernel"]) for layer in reducer), reducer[0]["kernel"].shape[2]
    except (OSError, KeyError, IndexError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a cGAN generator ({error!r}). {REMEDY}") from error
    if steps != upsampling_steps(factor := math.prod(steps)):
        raise InputError(
            f"{path} upsamples in steps of {steps}. Only prime steps, the largest first, can be imported: for its "
            f"factor those are {upsampling_steps(factor)}."
        )
    if (fields, inputs - features) != (static, predictors + noise_channels):
        raise InputError(
            f"{path} takes {fields} static fields, and {inputs - features} predictors and noise channels together, but "
            f"the description has {static}, {predictors} and {noise_channels}. List each channel that it takes."
        )
    coarse_blocks = blocks - len(steps) - BLOCKS
    if coarse_blocks < 1:
        raise InputError(f"{path} has only {blocks} residual blocks, so it may be a critic. {REMEDY}")
    sizes = {"features": features, "noise_channels": noise_channels, "coarse_blocks": coarse_blocks}
    model, layout = build(ModelSettings, sizes, "model."), Layout(predictors, static, factor)
    names = [
        f"{part}_{n}"
        for part, count in (("coarse", coarse_blocks), ("upsampling", len(steps)), ("fine", BLOCKS))
        for n in range(count)
    ]
    params = dict(zip(names, _blocks(padded, plain[len(steps) :]), strict=True))
    params |= {"static": {f"conv_{n}": layer for n, layer in enumerate(reducer)}, "output": output}
    _require_shapes({"params": params}, Generator.of(layout, model), path)
    return KerasGenerator(model, factor, {"params": params})


def _layers(path: Path) -> tuple[list[Layer], list[Layer], Layer]:
    """Returns the plain convolutions and the padded ones, each in the order of creation, and the output layer."""
    found: dict[str, dict[str, Any]] = {}

    def visit(name: str, item: Any) -> None:
        parts = name.removeprefix("model_weights/").split("/")
        if isinstance(item, h5py.Dataset) and parts[0] != "optimizer_weights":
            if item.external or item.is_virtual:
                raise ValueError(f"{name} is in another file")
            found.setdefault(parts[0], {})[parts[-1].removesuffix(":0")] = item

    with h5py.File(path) as file:
        file.visititems(visit)
        if others := [name for name in found if not re.fullmatch(r"output|conv2d(_padding)?(_\d+)?", name)]:
            raise ValueError(f"it has a layer {others[0]}")
        if sum(4 * item.size for layer in found.values() for item in layer.values()) > MOST_BYTES:
            raise ValueError(f"it has over {MOST_BYTES:,} bytes of weights")
        layers = {
            name: {key: np.asarray(one[key], np.float32) for key in ("kernel", "bias")} for name, one in found.items()
        }

    def in_order(kind: str) -> list[Layer]:
        numbers = {int(m[1] or 0): m[0] for name in layers if (m := re.fullmatch(rf"{kind}(?:_(\d+))?", name))}
        return [layers[numbers[number]] for number in sorted(numbers)]

    return in_order("conv2d"), in_order("conv2d_padding"), layers["output"]


def _blocks(padded: list[Layer], skips: list[Layer]) -> list[dict[str, Any]]:
    """Returns the residual blocks. A skip that the architecture "normal" leaves out becomes the identity."""
    blocks: list[dict[str, Any]] = []
    remaining, has_all = iter(skips), len(skips) >= len(padded) // 2
    for conv_in, conv_out in zip(padded[::2], padded[1::2], strict=False):
        channels, features = conv_in["kernel"].shape[-2:]
        identity = {"kernel": np.eye(features, dtype=np.float32)[None, None], "bias": np.zeros(features, np.float32)}
        skip = next(remaining, None) if has_all or channels != features else identity
        blocks.append({"skip": skip, "conv_in": conv_in, "conv_out": conv_out})
    blocks[-1] |= {"unused": left} if (left := list(remaining)) else {}  # `_require_shapes` refuses these.
    return blocks


def _require_shapes(weights: Any, generator: Generator, path: Path) -> None:
    layout, side = generator.layout, 2 * generator.layout.factor
    shapes = (1, 2, 2, layout.predictors), (1, side, side, layout.static), (1, 2, 2, generator.noise_channels)
    like = jax.eval_shape(generator.init, jax.random.key(0), *(np.zeros(shape, np.float32) for shape in shapes))
    if jax.tree.map(np.shape, weights) != jax.tree.map(np.shape, like):
        raise InputError(f"The layers of {path} are not those of the published generator. {REMEDY}")
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(weights)):
        raise InputError(f"Some weights in {path} are not finite. Choose an earlier checkpoint.")

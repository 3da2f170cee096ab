"""The terms of the two losses. Rain is transformed, and NaN in a target means "not observed"."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

import verification
from downscaling.layers.filters import stored_on_cpu

LEAST_POWER = 1e-3  # In mm^2. Below this a field is as good as dry, and its slopes would drown all others.
DRYNESS_SHARE = 0.02  # The weight of `dryness`, beside that of the content loss.


def ensemble_mean_mse(members: jax.Array, target: jax.Array) -> jax.Array:
    """The paper's content loss, for `[M, ...]` members. It rewards too little spread, which only the critic resists."""
    return _observed_mean((members.mean(axis=0) - hide_gaps(target, target)) ** 2, target)


def fair_crps(members: jax.Array, target: jax.Array) -> jax.Array:
    """A content loss that is least when the members come from the distribution of the target."""
    # Zeros stand in for the gaps so that a NaN member, which `crps` would take for a gap, shows in the loss.
    return _observed_mean(verification.crps(members, hide_gaps(target, target), fair=True), target)


def almost_fair_crps(members: jax.Array, target: jax.Array) -> jax.Array:
    """Unlike the fair one, it holds back a member that strays while the others are right."""
    return _observed_mean(verification.almost_fair_crps(members, hide_gaps(target, target)), target)


def rain_crps(members: jax.Array, target: jax.Array) -> jax.Array:
    """The fair CRPS of rain itself, where a peak that is a little too high in the logarithm is a gross error."""
    return _observed_mean(verification.crps(_depths(members, target), _depths(target, target), fair=True), target)


def dryness(outputs: jax.Array, target: jax.Array) -> jax.Array:
    """How far below zero the outputs are where it rained.

    No score has a slope there, so a generator that had gone wholly dry would stay so. This one moves dry outputs
    towards zero and no further, and so asks for no change in the rain.
    """
    return _observed_mean(jnp.where(target > 0, jax.nn.relu(-outputs).mean(axis=0), 0), target)


def spectra(members: jax.Array, target: jax.Array) -> jax.Array:
    """`[B, 1 + M, wavenumber]`: of the depths of a `[B, H, W, 1]` target, and then of its `[B, M, H, W, 1]` members."""
    depths = _depths(jnp.concatenate([target[:, None], members], axis=1), target[:, None])[..., 0]
    for axis in -2, -1:  # So that the patch wraps around. A taper would hide its edges.
        depths = stored_on_cpu(depths)
        depths = jnp.concatenate([depths, jnp.flip(depths, axis)], axis)
    return verification.rapsd(stored_on_cpu(depths)) + LEAST_POWER


def spectral_crps(spectra: jax.Array) -> jax.Array:
    """The fair CRPS of the log power at each wavenumber. Pointwise losses miss texture."""
    return verification.crps(jnp.log10(spectra[:, 1:]), jnp.log10(spectra[:, 0]), axis=1, fair=True).mean()


def batch_ralsd(spectra: jax.Array) -> jax.Array:
    """In dB, between the batch's mean spectra. It is no proper score, but it sees the rare peak that rules them."""
    return verification.spectral_distance(spectra[:, 1:].mean(axis=(0, 1)), spectra[:, 0].mean(axis=0))


CONTENT_LOSSES = {"ensemble_mean_mse": ensemble_mean_mse, "fair_crps": fair_crps, "almost_fair_crps": almost_fair_crps}


def hide_gaps(rain: jax.Array, target: jax.Array) -> jax.Array:
    """Zeroes the cells that were not observed, so that real and fake images look alike there."""
    return jnp.where(jnp.isnan(target), 0.0, rain)


def gradient_norms(judge: Callable[[jax.Array], jax.Array], rain: jax.Array) -> jax.Array:
    """For each image of `[B, H, W, 1]`, the norm of the gradient of its score."""
    gradient = jax.grad(lambda rain: judge(rain).sum())(rain)
    return jnp.sqrt(jnp.sum(gradient**2, axis=(1, 2, 3)) + 1e-12)  # The root has no finite slope at zero.


def _depths(rain: jax.Array, target: jax.Array) -> jax.Array:
    """In mm, and 0 in the gaps. The bound keeps an untrained generator's finite."""
    return jnp.exp(jnp.minimum(hide_gaps(rain, target), 4) * math.log(10)) - 1


def _observed_mean(values: jax.Array, target: jax.Array) -> jax.Array:
    observed = ~jnp.isnan(target)
    return jnp.sum(values, where=observed) / jnp.maximum(observed.sum(), 1)

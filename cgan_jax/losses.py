"""The terms of the generator's and the critic's losses. Rain is transformed, and NaN in a target is not observed."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

import verification
from downscaling.layers.filters import stored_on_cpu

LEAST_POWER = 1e-3  # A field with less power (in mm^2) is nearly dry, and its gradients would dominate all others.
DRYNESS_SHARE = 0.02  # This is the weight of `dryness`, relative to that of the content loss.


def ensemble_mean_mse(members: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the paper's content loss, the squared error of the mean of `[M, ...]` members.

    It rewards too little spread, and only the critic counteracts that.
    """
    return _observed_mean((members.mean(axis=0) - hide_gaps(target, target)) ** 2, target)


def fair_crps(members: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the fair CRPS, which is lowest when the members come from the distribution of the target."""
    # Zeros fill the gaps, so that a NaN member, which `crps` would treat as a gap, shows in the loss.
    return _observed_mean(verification.crps(members, hide_gaps(target, target), fair=True), target)


def almost_fair_crps(members: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the almost fair CRPS. Unlike the fair one, it penalises one wrong member when the others are right."""
    return _observed_mean(verification.almost_fair_crps(members, hide_gaps(target, target)), target)


def rain_crps(members: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the fair CRPS of untransformed rain, where a peak that is a little too high in log space costs much."""
    return _observed_mean(verification.crps(_depths(members, target), _depths(target, target), fair=True), target)


def dryness(outputs: jax.Array, target: jax.Array) -> jax.Array:
    """Returns how far below zero the outputs are where it rained.

    No score has a gradient there, so a generator that had become completely dry would stay dry. This loss moves dry
    outputs up to zero and no further, so it does not change the rain.
    """
    return _observed_mean(jnp.where(target > 0, jax.nn.relu(-outputs).mean(axis=0), 0), target)


def spectra(members: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the power spectra of the rain depths, `[B, 1 + M, wavenumber]`.

    The first is that of the `[B, H, W, 1]` target, and the others are those of its `[B, M, H, W, 1]` members.
    """
    depths = _depths(jnp.concatenate([target[:, None], members], axis=1), target[:, None])[..., 0]
    for axis in -2, -1:  # Mirroring makes the patch periodic. A taper would hide its edges.
        depths = stored_on_cpu(depths)
        depths = jnp.concatenate([depths, jnp.flip(depths, axis)], axis)
    return verification.rapsd(stored_on_cpu(depths)) + LEAST_POWER


def spectral_crps(spectra: jax.Array) -> jax.Array:
    """Returns the fair CRPS of the log power at each wavenumber. Pointwise losses miss texture."""
    return verification.crps(jnp.log10(spectra[:, 1:]), jnp.log10(spectra[:, 0]), axis=1, fair=True).mean()


def batch_ralsd(spectra: jax.Array) -> jax.Array:
    """Returns the radially averaged log spectral distance between the batch's mean spectra, in dB.

    It is not a proper score, but it detects the rare peak that dominates those spectra.
    """
    return verification.spectral_distance(spectra[:, 1:].mean(axis=(0, 1)), spectra[:, 0].mean(axis=0))


CONTENT_LOSSES = {"ensemble_mean_mse": ensemble_mean_mse, "fair_crps": fair_crps, "almost_fair_crps": almost_fair_crps}


def hide_gaps(rain: jax.Array, target: jax.Array) -> jax.Array:
    """Zeroes the cells that were not observed, so that real and fake images look alike there."""
    return jnp.where(jnp.isnan(target), 0.0, rain)


def gradient_norms(score: Callable[[jax.Array], jax.Array], rain: jax.Array) -> jax.Array:
    """Returns the norm of the gradient of the critic's score, for each image of `[B, H, W, 1]`."""
    gradient = jax.grad(lambda rain: score(rain).sum())(rain)
    return jnp.sqrt(jnp.sum(gradient**2, axis=(1, 2, 3)) + 1e-12)  # The square root has no finite gradient at zero.


def _depths(rain: jax.Array, target: jax.Array) -> jax.Array:
    """Returns the rain in mm, with 0 in the gaps. The upper limit keeps an untrained generator's rain finite."""
    return jnp.exp(jnp.minimum(hide_gaps(rain, target), 4) * math.log(10)) - 1


def _observed_mean(values: jax.Array, target: jax.Array) -> jax.Array:
    observed = ~jnp.isnan(target)
    return jnp.sum(values, where=observed) / jnp.maximum(observed.sum(), 1)

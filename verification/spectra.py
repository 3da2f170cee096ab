"""Power spectra, and the distance between a forecast's and the observed one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from verification.inputs import as_ensemble_and_obs, as_float, safe_power, zero_gaps


def rapsd(field: ArrayLike) -> jax.Array:
    """Radially averaged power spectral density, binned as in pysteps: `[..., H, W]` -> `[..., ceil(max(H, W) / 2)]`.

    Bin r is the mean of `|DFT|^2 / (H W)` over the wavenumbers whose length rounds to r. A NaN in a field makes its
    whole spectrum NaN.
    """
    return _rapsd(_require_fields(as_float(field)))


def mean_spectra(ensemble: ArrayLike, obs: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The mean `rapsd` of `[M, ..., H, W]` members and of `[..., H, W]` obs, with invalid cells zeroed in both."""
    ensemble, obs = as_ensemble_and_obs(ensemble, obs)
    return _mean_spectra(ensemble, _require_fields(obs))


def spectral_distance(spectrum: ArrayLike, reference: ArrayLike) -> jax.Array:
    """Root-mean-square difference in dB between two spectra, along their last axis.

    A bin that is empty in both is left out, and one that is empty in only one gives infinity.
    """
    spectrum, reference = as_float(spectrum), as_float(reference)
    if spectrum.shape != reference.shape:
        raise ValueError(f"Expected spectra of one shape: got {spectrum.shape} and {reference.shape}.")
    return _spectral_distance(spectrum, reference)


def ralsd(ensemble: ArrayLike, obs: ArrayLike) -> jax.Array:
    """Radially averaged log spectral distance (Cooper et al. 2023, equation 1), in dB. Lower is better.

    Spectra are averaged over members and dates before the logarithm, so the score is not a mean over dates. To go
    date by date, add up `mean_spectra` and end with `spectral_distance`.

    Args:
        ensemble: Members, `[M, ..., H, W]`.
        obs: Observations, `[..., H, W]`, NaN where not observed.
    """
    return spectral_distance(*mean_spectra(ensemble, obs))


def _require_fields(field: jax.Array) -> jax.Array:
    if field.ndim < 2 or 0 in field.shape[-2:]:
        raise ValueError(f"Expected fields of shape [..., H, W]: got {field.shape}.")
    return field


def _power(field: jax.Array) -> jax.Array:
    transform = jnp.fft.rfft2(field)
    return (transform.real**2 + transform.imag**2) / (field.shape[-2] * field.shape[-1])


def _ring_means(power: jax.Array, width: int) -> jax.Array:
    """Averages the half plane that `rfft2` gives for a field of `width` columns over rings of whole wavenumbers."""
    height, bins = power.shape[-2], (max(power.shape[-2], width) + 1) // 2
    rows, columns = np.arange(height), np.arange(width // 2 + 1)
    ring = np.rint(np.hypot(np.minimum(rows, height - rows)[:, None], columns)).astype(np.int32)
    # Each column also stands for its mirror image, unless it is its own.
    weight = np.broadcast_to(np.where((columns == 0) | (2 * columns == width), 1, 2), ring.shape)
    share = weight / np.bincount(ring.ravel(), weight.ravel())[ring]
    means = jnp.zeros((*power.shape[:-2], bins), power.dtype)
    return means.at[..., ring].add(power * share.astype(power.dtype), mode="drop")


@jax.jit
def _rapsd(field: jax.Array) -> jax.Array:
    return _ring_means(_power(field), field.shape[-1])


@jax.jit
def _mean_spectra(ensemble: jax.Array, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
    def mean_spectrum(fields: jax.Array) -> jax.Array:
        return _ring_means(_power(fields.reshape(-1, *obs.shape[-2:])).mean(axis=0), obs.shape[-1])

    ensemble, obs, _ = zero_gaps(ensemble, obs)
    return mean_spectrum(ensemble), mean_spectrum(obs)


@jax.jit
def _spectral_distance(spectrum: jax.Array, reference: jax.Array) -> jax.Array:
    empty = (spectrum == 0) & (reference == 0)
    decibels = 10 * (jnp.log10(jnp.where(empty, 1.0, spectrum)) - jnp.log10(jnp.where(empty, 1.0, reference)))
    return safe_power(jnp.sum(decibels**2, axis=-1) / jnp.sum(~empty, axis=-1), 0.5)

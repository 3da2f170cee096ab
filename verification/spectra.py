"""Power spectra, and the distance between a forecast's spectrum and the observed one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from verification.calls import compiled
from verification.inputs import members_first, promote, require_fields, safe_power, safe_ratio
from verification.members import map_in_groups, valid_points
from verification.platforms import on_cpu
from verification.tally import Pooled, Tally, tally_of

_TRANSFORMED_AT_ONCE = 2**21  # A CPU transforms this many values at once. More would not fit in its cache.


@compiled
def rapsd(field: ArrayLike) -> jax.Array:
    """Returns the radially averaged power spectral density (RAPSD) of `[..., H, W]` fields, binned as in pysteps.

    The result is `[..., ceil(max(H, W) / 2)]`. Bin r is the mean of `|F|^2 / (H W)` over the wavenumbers whose length
    rounds to r, where F is the discrete Fourier transform. A NaN in a field makes its whole spectrum NaN.
    """
    field = jnp.asarray(field)
    require_fields(field)
    fields = field.reshape(-1, *field.shape[-2:])
    spectra = map_in_groups(_spectrum, fields, cpu_values=_TRANSFORMED_AT_ONCE)
    return spectra.reshape(*field.shape[:-2], spectra.shape[-1])


@Pooled
def mean_spectra(ensemble: ArrayLike, obs: ArrayLike) -> Tally:
    """Returns the mean radially averaged power spectrum (`rapsd`) of the members, and that of the observations.

    `ensemble` is `[M, ..., H, W]`, and `obs` is `[..., H, W]`. Invalid cells are set to 0 in both.
    """
    valid, *spectra = _summed_spectra(ensemble, obs)
    return tally_of(_means, valid, *spectra, valid.any(axis=(-2, -1)).sum()[None])


@Pooled
def ralsd(ensemble: ArrayLike, obs: ArrayLike) -> Tally:
    """Returns the radially averaged log spectral distance (RALSD) in dB. Lower is better.

    It is the `spectral_distance` of the `mean_spectra` (Cooper et al. 2023, equation 1). The spectra are averaged over
    members and dates before the logarithm, so the score is not a mean over dates.

    Args:
        ensemble: Members, `[M, ..., H, W]`.
        obs: Observations, `[..., H, W]`, NaN where not observed.
    """
    return tally_of(spectral_distance, *_summed_spectra(ensemble, obs))


@compiled
def spectral_distance(spectrum: ArrayLike, reference: ArrayLike) -> jax.Array:
    """Returns the root-mean-square difference in dB between two spectra of one shape, along their last axis.

    A bin that is empty in both is left out, and one that is empty in only one gives infinity.
    """
    spectrum, reference = promote(spectrum), promote(reference)
    if spectrum.shape != reference.shape or not spectrum.ndim:
        raise ValueError(f"Expected spectra of one shape: got {spectrum.shape} and {reference.shape}.")
    empty, other_empty = spectrum == 0, reference == 0
    decibels = 10 * jnp.log10(jnp.where(empty, 1.0, spectrum)) - 10 * jnp.log10(jnp.where(other_empty, 1.0, reference))
    distance = safe_power(safe_ratio(jnp.sum(decibels**2, axis=-1), jnp.sum(~empty, axis=-1)), 0.5)
    return jnp.where((empty != other_empty).any(axis=-1), jnp.inf, distance)


def _summed_spectra(ensemble: ArrayLike, obs: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the valid cells, and the sums over dates of the members' mean spectrum and of the observed one."""
    ensemble, obs = members_first(ensemble, obs)
    require_fields(obs)
    valid = valid_points(ensemble, obs)

    def summed(fields: jax.Array) -> jax.Array:
        spectra = rapsd(jnp.where(valid, fields, 0))
        return spectra.reshape(-1, spectra.shape[-1]).sum(axis=0)

    spectrum = map_in_groups(summed, ensemble, cpu_values=_TRANSFORMED_AT_ONCE).mean(axis=0)
    return valid, spectrum, summed(obs)


def _means(spectrum: jax.Array, observed: jax.Array, dates: jax.Array) -> tuple[jax.Array, jax.Array]:
    return safe_ratio(spectrum, dates), safe_ratio(observed, dates)


def _spectrum(field: jax.Array) -> jax.Array:
    field = promote(field)
    (height, width), bins = field.shape, (max(field.shape) + 1) // 2
    rows, columns = np.arange(height), np.arange(width // 2 + 1)
    ring = np.rint(np.hypot(np.minimum(rows, height - rows)[:, None], columns)).astype(np.int32)
    # `rfft2` gives half of the plane: each column also stands for its mirror image, unless it is its own.
    copies = np.where((columns == 0) | (2 * columns == width), 1, 2).astype(field.dtype)
    ring_sizes = np.bincount(ring.ravel(), np.tile(copies, height))[:bins].astype(field.dtype)
    # An offset changes bin 0 alone, but its rounding errors would fill the others.
    transform = jnp.fft.rfft2(field - field[0, 0])
    power = _ring_sums(((transform.real**2 + transform.imag**2) * copies).ravel(), ring.ravel(), bins)
    return jnp.where(np.arange(bins) == 0, field.sum() ** 2, power) / (ring_sizes * field.size)


def _ring_sums(values: jax.Array, rings: np.ndarray, bins: int) -> jax.Array:
    """Returns the sum of the `values` in each of the first `bins` rings."""
    if on_cpu():
        return jnp.zeros(bins, values.dtype).at[rings].add(values, mode="drop")
    # A GPU would add to each sum from many threads, slowly and in an order that varies. So each ring gathers its own.
    sizes = np.bincount(rings)[:bins]
    is_used = np.arange(sizes.max()) < sizes[:, None]
    places = len(rings) + np.arange(is_used.size, dtype=np.int32).reshape(is_used.shape)  # Indices past the end read 0.
    places[is_used] = np.argsort(rings, kind="stable")[: sizes.sum()]
    return values.at[places].get(mode="fill", fill_value=0, unique_indices=True).sum(axis=1)

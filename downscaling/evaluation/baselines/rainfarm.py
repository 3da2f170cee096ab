"""RainFARM (Rebora et al. 2006), as Harris et al. used it: random texture that extends the coarse spectrum."""

import functools
import math

import numpy as np
from scipy import fft

DEFAULT_SLOPE, STEEPEST_SLOPE = 3.0, 8.0  # The default is for a field with no spectrum to fit.


def downscale(coarse: np.ndarray, factor: int, members: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `[M, H, W]` from `[h, w]` rain. It corrects no error: each coarse cell keeps about the same total."""
    (height, width), smooth_rain = coarse.shape, _smoothed(coarse, factor)
    shape = height * factor, width * factor
    ensemble = np.zeros((members, *shape), np.float32)
    wavenumbers = np.hypot(fft.fftfreq(shape[0])[:, None], fft.rfftfreq(shape[1])) * max(shape)
    wavenumbers[0, 0] = 1
    amplitudes = (wavenumbers ** (-spectral_slope(coarse) / 2)).astype(np.float32)
    amplitudes[0, 0] = 0
    for member in ensemble if coarse.any() else ():
        phases = rng.random(amplitudes.shape, np.float32) * np.float32(2 * math.pi)
        noise = fft.irfft2(amplitudes * np.cos(phases) + 1j * (amplitudes * np.sin(phases)), shape)
        texture = np.exp(noise / noise.std())
        means = texture.reshape(height, factor, -1).mean(axis=1).reshape(height, width, factor).mean(axis=2)
        member[:] = texture * smooth_rain / _smoothed(means, factor)
    return ensemble


def spectral_slope(field: np.ndarray) -> float:
    """Returns the exponent of the power law that fits the spectrum over the middle two thirds of log wavenumbers."""
    wavenumbers = np.hypot(fft.fftfreq(field.shape[0])[:, None], fft.fftfreq(field.shape[1]))
    power = np.abs(fft.fft2(field.astype(float))) ** 2
    is_usable = (wavenumbers > 0) & (power > 1e-24 * power.max())
    log_k, log_power = np.log(wavenumbers[is_usable]), np.log(power[is_usable])
    if is_usable.any():
        is_middle = np.abs(log_k - (log_k.min() + log_k.max()) / 2) <= np.ptp(log_k) / 3
        if is_middle.any() and np.ptp(log_k[is_middle]) > 1e-6:
            return float(np.clip(-np.polyfit(log_k[is_middle], log_power[is_middle], 1)[0], 0, STEEPEST_SLOPE))
    return DEFAULT_SLOPE


def _smoothed(coarse: np.ndarray, factor: int) -> np.ndarray:
    """Repeats the cells on the fine grid, and sums them over a disc with the area of a coarse cell."""
    neighbours = np.lib.stride_tricks.sliding_window_view(np.pad(coarse, 1), (3, 3)).reshape(-1, 9)
    blocks = (neighbours @ _overlaps(factor)).reshape(*coarse.shape, factor, factor)
    return blocks.swapaxes(1, 2).reshape(coarse.shape[0] * factor, -1)


@functools.cache
def _overlaps(factor: int) -> np.ndarray:
    """Returns `[9, factor^2]`: how much of each neighbouring coarse cell lies in the disc around each fine cell."""
    from scipy import signal  # It is slow to import.

    radius = round(factor / math.sqrt(math.pi))
    disc = np.hypot(*np.mgrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    neighbours = np.kron(np.eye(9).reshape(9, 3, 3), np.ones((factor, factor)))
    sums = signal.fftconvolve(neighbours, disc[None], "same", axes=(1, 2)).round()
    return sums[:, factor:-factor, factor:-factor].reshape(9, -1).astype(np.float32)

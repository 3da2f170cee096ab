"""Winds on grids whose axes do not point east and north, and their vorticity."""

import functools

import numpy as np

from downscaling.geometry.meshes import EARTH_RADIUS, Pair, Rectilinear, transform, wrap


def turn(u: np.ndarray, v: np.ndarray, axes: str, mesh: Rectilinear, wanted_axes: str) -> Pair:
    """Components on `mesh`, from along the axes of one coordinate system to those of another. Both keep angles."""
    if axes == wanted_axes:
        return u, v
    wind = (u + 1j * v) * _north(axes, mesh) / _north(wanted_axes, mesh)
    return wind.real, wind.imag


def vorticity(u: np.ndarray, v: np.ndarray, mesh: Rectilinear) -> np.ndarray:
    """In s-1, by centred differences, for winds in m/s along the axes of a mesh of plain or rotated angles."""
    lat, lon = np.radians(mesh.y), np.radians(mesh.x)
    cosine = np.cos(lat)[:, None]
    return (np.gradient(v, lon, axis=1) - np.gradient(u * cosine, lat, axis=0)) / (EARTH_RADIUS * cosine)


@functools.lru_cache(8)
def _north(axes: str, mesh: Rectilinear) -> np.ndarray:
    """At each cell, the direction in which y grows in `axes`, as a complex number in the mesh's own axes."""
    x, y = mesh.places(axes)
    (x0, y0), (x1, y1) = (transform(x, y + nudge, axes, mesh.crs) for nudge in (-0.01, 0.01))
    direction = wrap(x1 - x0) * np.cos(np.radians(y0)) + 1j * (y1 - y0)
    return direction / np.abs(direction)

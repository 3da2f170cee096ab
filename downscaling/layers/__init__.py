"""The operations that the networks are built on. Arrays are `[batch, y, x, channel]`."""

from downscaling.layers.convolution import conv3x3, mean_of_conv3x3, strided_conv
from downscaling.layers.resampling import resample, upsample
from downscaling.layers.tiling import in_tiles, in_windows

__all__ = ["conv3x3", "in_tiles", "in_windows", "mean_of_conv3x3", "resample", "strided_conv", "upsample"]

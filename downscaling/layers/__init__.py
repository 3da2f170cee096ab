"""The operations that the networks are built on. Arrays are `[batch, y, x, channel]`."""

from downscaling.layers.convolution import conv3x3, mean_of_conv3x3, strided_conv
from downscaling.layers.resampling import upsample
from downscaling.layers.tiling import in_tiles

__all__ = ["conv3x3", "in_tiles", "mean_of_conv3x3", "strided_conv", "upsample"]

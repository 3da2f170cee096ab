"""The operations that the networks are built on. Unless a function says otherwise, arrays are `[B, H, W, C]`."""

from downscaling.layers.convolution import activated_conv3x3, conv3x3, mean_of_conv3x3, strided_conv
from downscaling.layers.filters import resample, smooth_noise, upsample
from downscaling.layers.tiling import in_tiles, in_windows

__all__ = ["activated_conv3x3", "conv3x3", "mean_of_conv3x3", "strided_conv"]
__all__ += ["in_tiles", "in_windows", "resample", "smooth_noise", "upsample"]

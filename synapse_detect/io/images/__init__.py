"""Images of any size, read window by window from TIFF, PNG, MRC, OME-Zarr, arrays and tensors."""

from synapse_detect.io.images.image import Image
from synapse_detect.io.images.sources import open_images

__all__ = ["Image", "open_images"]

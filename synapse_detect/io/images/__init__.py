"""Images of any size, read window by window from files, arrays and tensors."""

from synapse_detect.io.images.image import Image
from synapse_detect.io.images.opening import open_images

__all__ = ["Image", "open_images"]

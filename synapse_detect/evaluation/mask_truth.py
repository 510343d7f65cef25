"""Whole synapses from a stack of masks, by overlap alone: the truth owes nothing to our own linking."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from skimage.measure import label as label_objects

from synapse_detect.errors import InputError
from synapse_detect.evaluation.inputs import label
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.marks.masks import mask_layers, profile_table
from synapse_detect.io.options import ImageOptions

MAX_VOXELS = 500_000_000  # Labelling takes about 12 bytes for each.


def linked_profiles(source: Any, images: Sequence[Image]) -> pd.DataFrame:
    """The columns image, z, y, x and synapse. Touching profiles of one value are one synapse."""
    name, image = label(source, "masks"), images[0]
    if len(images) > 1:
        raise InputError(f"{name}: masks are scored in 3D one stack at a time; give one image, or --stack")
    (mask,) = open_images(source, ImageOptions(image.pixel_size_nm, stack=True, axes=image.options.mask_axes))
    if mask.shape not in (image.shape, (image.shape[0], *image.frame_shape)):
        raise InputError(
            f"{name}: has the shape {mask.shape}, but {image.name} has {image.shape}; give that image's masks"
        )
    if np.prod(mask.shape) > MAX_VOXELS:
        raise InputError(f"{name}: 3D scoring takes masks of {MAX_VOXELS:,} voxels; crop them or give points")
    layers = np.stack([layer[: image.shape[1]] for volume in mask.volumes for layer in mask_layers(volume)])
    table = profile_table(layers)
    synapses = label_objects(layers, connectivity=3)[table["z"], table["y"], table["x"]]
    return table.assign(image=0, synapse=synapses)

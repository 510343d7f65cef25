"""Whole synapses from a stack of masks, by overlap alone: the truth owes nothing to our own linking."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from skimage.measure import label as label_objects

from synapse_detect.errors import InputError
from synapse_detect.evaluation.inputs import label
from synapse_detect.io.arrays import is_array
from synapse_detect.io.files import list_folder, reading
from synapse_detect.io.images import Image, open_images
from synapse_detect.io.images.formats import HDF5, IMAGE_SUFFIXES, TIFF_SUFFIXES, is_image, is_plain_folder
from synapse_detect.io.marks.imagej_rois import rois_in_tiff
from synapse_detect.io.marks.masks import mask_layers, profile_table
from synapse_detect.io.options import ImageOptions

MAX_VOXELS = 500_000_000  # Labelling takes about 12 bytes for each.


def is_mask(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return is_array(source) and source.ndim == 3
    path = Path(source)
    if is_plain_folder(path):
        return any(map(is_mask, list_folder(path, IMAGE_SUFFIXES)[:1]))
    suffix = path.suffix.lower()
    if suffix in HDF5.suffixes:
        from synapse_detect.io.marks.cremi import has_dataset

        with reading(path, "marks"):
            return not has_dataset(path, "annotations")
    with reading(path, "marks"):
        return (
            is_image(path)
            and not ((path / "info").is_file() and "annotation_type" in (path / "info").read_text())
            and not (suffix in TIFF_SUFFIXES and rois_in_tiff(path))
        )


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

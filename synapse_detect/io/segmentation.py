"""The ids of the neurons at the partners' points, from a segmentation that is read window by window."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import is_volume
from synapse_detect.geometry.coordinates import PARTNER_COLUMNS, px_to_index, rescale_px
from synapse_detect.io.addresses import located
from synapse_detect.io.areas.masks import covered_shape, open_mask
from synapse_detect.io.images import Image
from synapse_detect.io.images.formats import is_plain_folder, list_images
from synapse_detect.io.images.volume import StoredVolume
from synapse_detect.io.marks.image_lookup import ImageFinder, Target

WINDOW_PX = 512
# Segmentations often leave the membranes 0, so the nearest id this near is taken.
BORDER_NM = 35.0
SAME_EXTENT = 0.05


class _Part(NamedTuple):
    volume: StoredVolume
    target: Target
    covered_shape: tuple[int, int, int]


class Segmentation:
    """Of some stacks. Each file spans the whole of its image, at any resolution."""

    def __init__(self, source: Any, images: Sequence[Image]) -> None:
        """`source` is a file, an array, a folder of files named after the images, or a mapping by name."""
        images = [image.whole for image in images]
        self._images, self._parts = images, {image.name: list[_Part]() for image in images}
        for target, member in _matched(source, images):
            image, volume = images[target.image_number], open_mask(member, "of --segmentation", target)
            self._parts[image.name].append(_Part(volume, target, _checked_shape(volume, target, image)))
        stacks = [image for image in images if is_volume(image)]
        if not stacks:
            raise InputError(
                "--segmentation needs a stack; give --section-thickness-nm and --stack as needed"
            )
        for image in stacks:
            if sum(part.target.layer_count for part in self._parts[image.name]) != image.shape[0]:
                raise InputError(
                    f"--segmentation does not cover {image.name} once; name each file after its image"
                )

    @property
    def paths(self) -> list[Path]:
        return [part.volume.path for parts in self._parts.values() for part in parts if part.volume.path]

    def identity(self, image: Image) -> dict[str, Any]:
        """For run.json: a checksum, and the files as a mapping that opens them again."""
        parts = self._parts[image.name]
        facts = [(str(part.volume.path), part.volume.identity()) for part in parts]
        return {
            "files": {part.target.name: str(part.volume.path) for part in parts if part.volume.path},
            "fingerprint": hashlib.sha256(repr(facts).encode()).hexdigest()[:32],
        }

    def with_ids(self, synapses: pd.DataFrame) -> pd.DataFrame:
        """With `pre_id` and `post_id`, which are empty where there is no point or no neuron."""
        ids = np.zeros((len(synapses), 2), np.uint64)
        points = synapses[PARTNER_COLUMNS].to_numpy(float, na_value=np.nan).reshape(-1, 2, 3)
        rows_by_name = synapses.groupby("image").indices
        for image in self._images:
            rows = rows_by_name.get(image.name, [])
            own, found = points[rows], ids[rows]
            for part in self._parts[image.name]:
                moved = own - (part.target.first_layer, 0, 0)
                is_in = (moved[..., 0] >= 0) & (moved[..., 0] < part.target.layer_count)
                found[is_in] = _ids_at(part, moved[is_in], image.pixel_size_nm)
            # A point beyond the image was moved to its edge, and may so have crossed the cleft.
            is_at_edge = ((own <= image.corner) | (own >= np.add(image.corner, image.shape) - 1)).any((1, 2))
            found[is_at_edge & (found[:, 0] == found[:, 1])] = 0
            ids[rows] = found
        pre, post = (pd.arrays.IntegerArray(side.copy(), side == 0) for side in ids.T)
        return synapses.assign(pre_id=pre, post_id=post)


def edge_list(synapses: pd.DataFrame) -> pd.DataFrame:
    """For each pair of neurons in a table of synapses, their number and their summed area."""
    pairs = synapses.groupby(["image", "pre_id", "post_id"])
    return pairs.agg(synapses=("area_um2", "size"), area_um2=("area_um2", "sum")).round(4).reset_index()


def _matched(source: Any, images: Sequence[Image]) -> list[tuple[Target, Any]]:
    finder = ImageFinder(images)
    if isinstance(source, Mapping):
        targets = finder.find_all("--segmentation", list(source))
        return [
            (targets[name], located(part) if isinstance(part, str) else part) for name, part in source.items()
        ]
    source = located(source) if isinstance(source, str | os.PathLike) else source
    is_folder = isinstance(source, Path) and is_plain_folder(source)
    pairs = []
    for member in list_images(source) if is_folder else [source]:
        is_path = isinstance(member, Path)
        if is_path and any(member.resolve() == path.resolve() for image in images for path in image.paths):
            raise InputError(f"{member}: is the image itself; give --segmentation an image of neuron ids")
        if target := (finder.find_by_file(member) if is_path else None) or (
            None if is_folder else finder.only_image
        ):
            pairs.append((target, member))
    return pairs


def _checked_shape(volume: StoredVolume, target: Target, image: Image) -> tuple[int, int, int]:
    """What of the image it spans. One that was cropped would give the wrong neurons without a sign."""
    layers, own = volume.shape[0], volume.calibration
    *_, width = covered = (target.layer_count, *covered_shape(volume, target, image, layers))
    ratio = max(layers / target.layer_count, target.layer_count / layers)
    extents = [
        (own_nm * count, image_nm * image_count)
        for own_nm, count, image_nm, image_count in (
            (own.pixel_width_nm, volume.shape[2], image.pixel_size_nm, width),
            (own.layer_step_nm, layers, image.section_thickness_nm, target.layer_count),
        )
        if own_nm and image_nm and count != image_count
    ]
    is_binned = abs(max(layers, target.layer_count) / round(ratio) - min(layers, target.layer_count)) < 1
    if (
        not is_binned
        or any(abs(ours / theirs - 1) > SAME_EXTENT for ours, theirs in extents)
        or layers == 1 < target.layer_count
    ):
        raise InputError(
            f"{volume.label}: its {volume.shape} voxels do not span the {covered} of "
            f"{target.name}; give a segmentation of the whole stack, at any resolution"
        )
    _read_ids(volume, 0, slice(0, 1), slice(0, 1))
    return covered


def _ids_at(part: _Part, points_px: np.ndarray, pixel_size_nm: float) -> np.ndarray:
    shape = np.array(part.volume.shape)
    voxels = px_to_index(rescale_px(points_px, np.array(part.covered_shape), shape)).clip(0, shape - 1)
    reach = max(1, round(BORDER_NM / pixel_size_nm * shape[2] / part.covered_shape[2]))
    around = np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach
    around = around[np.argsort(np.square(around).sum(1), kind="stable")]
    ids = np.zeros(len(voxels), np.uint64)
    for (z, _, _), rows in (
        pd.DataFrame(voxels // (1, WINDOW_PX, WINDOW_PX)).groupby([0, 1, 2]).indices.items()
    ):
        at = (voxels[rows, None, 1:] + around).clip(0, shape[1:] - 1)
        first, last = at.min((0, 1)).tolist(), at.max((0, 1)).tolist()
        window = _read_ids(part.volume, int(z), slice(first[0], last[0] + 1), slice(first[1], last[1] + 1))
        near = window[at[..., 0] - first[0], at[..., 1] - first[1]]
        ids[rows] = near[np.arange(len(rows)), (near != 0).argmax(1)]
    return ids


def _read_ids(volume: StoredVolume, z: int, rows: slice, columns: slice) -> np.ndarray:
    values = volume.read_values(z, rows, columns)
    if (
        values.dtype.kind == "b"
        or (values < 0).any()
        or (values.dtype.kind == "f" and (values % 1 != 0).any())
    ):
        raise InputError(
            f"{volume.label}: holds values that are no ids; give whole numbers from 0, one for each neuron"
        )
    ids = values.astype(np.uint64)
    return ids @ np.array([1 << 16, 1 << 8, 1], np.uint64) if ids.ndim == 3 else ids  # As VAST exports them.

"""Opens a file of marks within the limits, and picks its reader."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import located
from synapse_detect.io.arrays import is_array
from synapse_detect.io.files import check_size, list_folder, read_limited, reading
from synapse_detect.io.images import Image
from synapse_detect.io.images.formats import (
    HDF5,
    IMAGE_SUFFIXES,
    JPEG,
    TIFF_SUFFIXES,
    format_by_name,
    is_image,
    is_plain_folder,
    split_dataset,
)
from synapse_detect.io.limits import MAX_ANNOTATION_BYTES, MAX_ROI_BYTES
from synapse_detect.io.marks.archives import read_members
from synapse_detect.io.marks.entries import Entries
from synapse_detect.io.marks.tables import read_table
from synapse_detect.io.marks.xml_marks import read_xml
from synapse_detect.io.options import MarkOptions
from synapse_detect.io.table_names import SHEET_SUFFIXES, SURE_TABLE_SUFFIXES, TABLE_SUFFIXES

XML_SUFFIXES = (".xml", ".nml")
# In a folder, a JPEG is more likely a preview than a mask.
MASK_SUFFIXES = tuple(suffix for suffix in IMAGE_SUFFIXES if suffix not in JPEG.suffixes)
MARK_SUFFIXES = (
    ".roi",
    ".zip",
    ".nmx",
    ".mod",
    ".annotations",
    *XML_SUFFIXES,
    *SURE_TABLE_SUFFIXES,
    *MASK_SUFFIXES,
)
UNREAD_FORMATS = {
    "an Amira file": ".am .hx .landmarkascii",
    "a skeleton in SWC": ".swc",
    "a VAST file": ".vsanno .vss .vsseg",
    "a MATLAB file": ".mat",
    "a NumPy array": ".npy .npz",
    "a Python pickle": ".pkl .pickle",
    "an ilastik project": ".ilp",
    "a Reconstruct series": ".ser .jser",
    "a webKnossos volume in WKW": ".wkw",
    "a binary table": ".parquet .feather .rds .rdata .numbers",
    "a document": ".pdf .doc .docx .pptx .html",
    "a mesh": ".obj .stl .ply",
    "a model": ".safetensors .pt .pth",
    "an image of a type that is not read": ".bmp .gif .psd .svg .nii .nrrd .czi .lif .nd2",
    "a compressed file": ".gz .bz2 .7z .rar .tar",
}


def read_file(path: Path, images: Sequence[Image], is_an_image: bool, options: MarkOptions) -> list[Entries]:
    """Nothing for one of the images themselves, unless it has an overlay or annotations.

    Readers are imported where they are needed, as some are slow to load.
    """
    suffix = path.suffix.lower()
    with reading(path, "marks"):
        if is_image(path):
            return _from_image(path, images, is_an_image, options)
        path.stat()
        if suffix in XML_SUFFIXES:
            return [read_xml(str(path), read_limited(path, MAX_ANNOTATION_BYTES))]
        if suffix == ".json":
            return _from_json(path)
        if suffix in (".zip", ".nmx") and (
            texts := read_members(path, (".nml", "annotation.xml"), MAX_ANNOTATION_BYTES)
        ):
            return [read_xml(str(path), text) for text in texts]
        if suffix == ".nmx":
            raise InputError(f"{path}: holds no NML; save the skeleton again")
        if suffix in (".roi", ".zip"):
            from synapse_detect.io.marks.imagej_rois import read_rois

            is_one = suffix == ".roi"
            contents = (
                [read_limited(path, MAX_ROI_BYTES)] if is_one else read_members(path, ".roi", MAX_ROI_BYTES)
            )
            return [read_rois(str(path), contents)]
        if suffix not in (".csv", ".tsv", *SHEET_SUFFIXES):
            from synapse_detect.io.marks import imod

            if suffix in (".mod", ".fid"):
                return [imod.read_model(path, images[0].pixel_size_nm)]
            if imod.is_point_list(path):
                check_size(path, path.stat().st_size, MAX_ANNOTATION_BYTES)
                return [imod.read_point_list(path, images[0].pixel_size_nm)]
        try:
            return [read_table(path)]
        except InputError as error:
            if suffix in ("", *TABLE_SUFFIXES) or "has no header" not in str(error):
                raise
            raise _unread(path) from None


def _unread(path: Path, what: str | None = None) -> InputError:
    known = (name for name, suffixes in UNREAD_FORMATS.items() if path.suffix.lower() in suffixes.split())
    return InputError(
        f"{path}: is {what or next(known, f'a {path.suffix} file')}, from which marks are not read; "
        "export them as a table of z, y and x, or as a mask"
    )


def _from_json(path: Path) -> list[Entries]:
    content = json.loads(read_limited(path, MAX_ANNOTATION_BYTES))
    if isinstance(content, dict) and "layers" in content:
        from synapse_detect.io.marks.neuroglancer import read_state

        return read_state(str(path), content)
    if isinstance(content, dict) and "connectors" in content:  # CATMAID's answer to a query
        table = pd.DataFrame([row[:4] for row in content["connectors"]], columns=["connector_id", *"xyz"])
        return [replace(read_table(table), source=str(path))]
    raise _unread(path, "JSON that is neither a Neuroglancer state nor CATMAID's connectors")


def is_mask(source: Any) -> bool:
    """Whether marks are given as a stack of masks, and not as annotations within an image's format."""
    if not isinstance(source, str | os.PathLike):
        return is_array(source) and source.ndim == 3
    path = located(source)
    if is_plain_folder(path):
        return any(map(is_mask, list_folder(path, IMAGE_SUFFIXES)[:1]))
    with reading(path, "marks"):
        return is_image(path) and _annotations_within(path) is None


def _annotations_within(path: Path) -> Entries | None:
    """A TIFF's overlay, Neuroglancer's precomputed annotations, or CREMI's."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        from synapse_detect.io.marks.imagej_rois import read_rois, rois_in_tiff

        if contents := rois_in_tiff(path):
            return read_rois(str(path), contents)
    if (path / "info").is_file():
        info = json.loads(read_limited(path / "info", MAX_ANNOTATION_BYTES))
        if "annotation_type" in info:
            from synapse_detect.io.marks.neuroglancer import read_precomputed

            return read_precomputed(path, info)
    if _is_whole_hdf5(path):
        from synapse_detect.io.marks import cremi

        if cremi.has_dataset(path, "annotations/locations"):
            return cremi.read_annotations(path)
    return None


def _is_whole_hdf5(path: Path) -> bool:
    return format_by_name(path) is HDF5 and split_dataset(path)[1] is None


def _from_image(
    path: Path, images: Sequence[Image], is_an_image: bool, options: MarkOptions
) -> list[Entries]:
    if entries := _annotations_within(path):
        return [entries]
    if _is_whole_hdf5(path):
        from synapse_detect.io.marks import cremi

        if cremi.has_dataset(path, cremi.CLEFTS):
            path, is_an_image = path / cremi.CLEFTS, False
    if is_an_image:
        return []
    from synapse_detect.io.marks.masks import read_mask

    return [read_mask(path, images[0].options.mask_axes, options)]

"""Which pages of a TIFF make up the image, and along which axes."""

import logging
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from xml.etree.ElementTree import Element

import tifffile
from defusedxml import ElementTree

from synapse_detect.errors import InputError
from synapse_detect.io.files import damaged
from synapse_detect.io.images.reader import Source
from synapse_detect.io.images.tiff_vendors import SIS_TAG
from synapse_detect.io.limits import MAX_LAYERS

MIN_PREVIEW_REDUCTION = 3.9  # in area: half the side, rounded up


@dataclass(frozen=True)
class TiffLayout:
    """The pages in row-major order over `axes`. Of contiguous pages, only the first may be listed."""

    pages: list[tifffile.TiffPage | tifffile.TiffFrame]
    axes: str
    shape: tuple[int, ...]
    levels: list[tifffile.TiffPage]  # the first page of each resolution level, finest first
    ome_pixels: Element | None


@contextmanager
def open_tiff(path: Path) -> Iterator[tifffile.TiffFile]:
    """Open `path` alone, without the other files of an OME set and without tifffile's log lines."""
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    tifffile.logger().addFilter(is_from_another_thread)
    try:
        with tifffile.TiffFile(path, _multifile=False) as tiff:
            yield tiff
    finally:
        tifffile.logger().removeFilter(is_from_another_thread)


def read_layout(source: Source, tiff: tifffile.TiffFile) -> TiffLayout:
    """Find the image. tifffile reads what it can of a cut-off file, so check for that."""
    path, series_index = source.path, source.series
    _check_page_chain(path, tiff)
    ome_images = _ome_pixels(path, tiff)
    if ome_images and _continues_in_other_files(ome_images[0]):
        return _part_of_ome_set(source, tiff, ome_images[0])
    all_series = list(tiff.series)
    kinds = {"imagej": tiff.is_imagej, "ome": bool(ome_images), "shaped": tiff.is_shaped}
    if any(kinds.values()) and not kinds.get(all_series[0].kind):
        raise damaged(path, "its pages do not match its description")

    candidates = _without_previews(all_series)
    if series_index is None and len(candidates) > 1 and not ome_images and _are_layers(candidates):
        pages = [page for series in candidates for page in series.pages if page is not None]
        return _unnamed_stack(source, sorted(pages, key=lambda page: page.treeindex))
    series = source.pick_series(candidates)
    return _series_layout(source, series, ome_images[all_series.index(series)] if ome_images else None)


def _check_page_chain(path: Path, tiff: tifffile.TiffFile) -> None:
    if not len(tiff.pages) or (last_link := tiff.pages.next_page_offset) is None:
        raise damaged(path, "has no readable page")
    tiff.filehandle.seek(last_link)
    if struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))[0]:
        raise damaged(path, f"the pages break off after page {len(tiff.pages)}")


def _ome_pixels(path: Path, tiff: tifffile.TiffFile) -> list[Element]:
    """Parsed before tifffile does it, which neither refuses entities nor bounds the number of planes."""
    if not tiff.ome_metadata:
        return []
    images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
    planes = sum(prod(int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT") for pixels in images)
    if planes > MAX_LAYERS:
        raise damaged(path, f"claims {planes:,} planes, above the limit of {MAX_LAYERS:,}")
    return images


def _continues_in_other_files(pixels: Element) -> bool:
    return len({uuid.text for uuid in pixels.iterfind("{*}TiffData/{*}UUID")}) > 1


def _part_of_ome_set(source: Source, tiff: tifffile.TiffFile, pixels: Element) -> TiffLayout:
    if any(int(pixels.get(f"Size{axis}", 1)) > 1 for axis in "CT") and len(tiff.pages) > 1:
        raise InputError(
            f"{source.path}: is part of an OME-TIFF set with channels or time points; save it as one file"
        )
    return _unnamed_stack(source, list(tiff.pages), pixels)


def _without_previews(all_series: list[tifffile.TiffPageSeries]) -> list[tifffile.TiffPageSeries]:
    # Olympus puts a picture of the screen first, at the image's size.
    all_series = [series for series in all_series if SIS_TAG in series.keyframe.tags] or all_series
    areas_px = [series.keyframe.imagelength * series.keyframe.imagewidth for series in all_series]
    grey_px = max(area_px * ("S" not in one.axes) for one, area_px in zip(all_series, areas_px, strict=True))
    return [
        series
        for series, area_px in zip(all_series, areas_px, strict=True)
        if area_px == max(areas_px)
        or not (series.keyframe.is_reduced or area_px * MIN_PREVIEW_REDUCTION <= max(areas_px))
        if "S" not in series.axes or area_px > grey_px  # A picture in colour beside a grey image shows it.
    ]


def _are_layers(all_series: list[tifffile.TiffPageSeries]) -> bool:
    """Whether these are like pages that were appended one by one, each of which tifffile lists alone."""
    forms = {(series.keyframe.shape, series.dtype, series.keyframe.photometric) for series in all_series}
    return len(forms) == 1 and all(
        series.kind == "generic" or series.size == series.keyframe.size for series in all_series
    )


def _unnamed_stack(source: Source, pages: list, ome_pixels: Element | None = None) -> TiffLayout:
    """Pages that tifffile does not join. Each lists its own coarser levels."""
    levels = [pages[0].keyframe, *(pages[0].pages or ())]
    if level := source.pick_level(range(len(levels))):
        pages = [page.pages[level - 1] for page in pages]
    return TiffLayout(pages, "Q", (len(pages),), levels, ome_pixels)


def _series_layout(source: Source, finest: tifffile.TiffPageSeries, ome_pixels: Element | None) -> TiffLayout:
    series = source.pick_level(finest.levels)
    keyframe = series.keyframe
    page_count = series.size // keyframe.size
    # The series' trailing axes are those within a page; either side may leave out axes of length 1.
    outer = [(axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if size > 1]
    outer = outer[: len(outer) - sum(size > 1 for size in keyframe.shape)]
    shape = tuple(size for _, size in outer)
    is_contiguous = series.dataoffset is not None
    pages = [series[0]] if is_contiguous else list(series)
    present = [page for page in pages if page is not None]
    if prod(shape) != page_count or (len(present) != page_count and not is_contiguous):
        raise damaged(source.path, f"has {len(present)} pages, but its description lists {page_count}")
    axes = "".join(axis for axis, _ in outer).replace("I", "Q")
    return TiffLayout(present, axes, shape, [level.keyframe for level in finest.levels], ome_pixels)

"""The areas of `--within` and `--exclude`, from masks, ImageJ ROIs, napari shapes and tables of regions."""

from synapse_detect.io.areas.sources import with_areas

__all__ = ["with_areas"]

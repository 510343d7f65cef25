"""Limits on what a file may claim, far above real use. docs/formats.md lists them."""

MAX_SIDE_PX = 2**22
MAX_LAYERS = 2**20
MAX_DECODED_BLOCK_BYTES = (
    2**30
)  # a strip, tile, chunk, PNG, JPEG or gzip, which a codec can only decode whole
MAX_HEADER_BYTES = 2**26
MAX_MASK_LAYER_PX = 2**28
MAX_TABLE_BYTES = 2**31
MAX_ANNOTATION_BYTES = 2**27
MAX_ROI_BYTES = 2**26  # of one file, or of a zip's members together
MAX_ROIS = 200_000

PLAUSIBLE_PIXEL_SIZE_NM = (0.1, 100.0)
PLAUSIBLE_SECTION_THICKNESS_NM = (0.1, 500.0)

"""What the tables of marks, areas and studies have in common."""

SHEET_SUFFIXES = (".xlsx", ".xlsm", ".ods")
# Fiji saves text as .xls. A .txt file may be anything.
SURE_TABLE_SUFFIXES = (".csv", ".tsv", ".xls", *SHEET_SUFFIXES)
TABLE_SUFFIXES = (".txt", *SURE_TABLE_SUFFIXES)
IMAGE_KEYS = ("image", "file", "filename", "file name", "file_name", "image name", "image_name")

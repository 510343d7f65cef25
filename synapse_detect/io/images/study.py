"""Which animal and group each image belongs to, from a table or from folders."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import Address, located
from synapse_detect.io.files import natural_key, valid_text
from synapse_detect.io.images.formats import is_plain_folder, list_images
from synapse_detect.io.options import ImageOptions
from synapse_detect.io.table_names import IMAGE_KEYS, TABLE_SUFFIXES

ALL_GROUPS = "all"
FILE_KEYS = (*IMAGE_KEYS, "path")
# Words in a header that say that the column holds the animal or the group, under another name.
LIKELY_NAMES = {
    "animal": ("animal", "mouse", "rat", "fly", "subject", "specimen", "individual", "patient", "donor"),
    "group": ("group", "genotype", "condition", "treatment", "cohort", "diagnosis"),
}
SCALE_KEYS = ("pixel_size_nm", "section_thickness_nm")


class Member(NamedTuple):
    """An image file or a folder of them."""

    path: Path
    options: ImageOptions
    group: str
    animal: str


def study_members(source: Path, options: ImageOptions) -> list[Member]:
    """Empty unless `source` is a study table, or a folder whose images all lie in subfolders."""
    if is_plain_folder(source):
        members = [] if list_images(source) else _from_tree(source, options)
    else:
        members = _from_table(source, options) if source.suffix.lower() in TABLE_SUFFIXES else []
    if any(member.group.casefold() == ALL_GROUPS for member in members):
        raise InputError(
            f"{source}: has a group named {ALL_GROUPS!r}, which stands for all groups; rename it"
        )
    return members


def _from_tree(root: Path, options: ImageOptions) -> list[Member]:
    members = []
    for folder in _image_folders(root):
        group, *below = map(valid_text, folder.relative_to(root).parts)
        if not below:
            raise InputError(
                f"{folder}: may be a group or an animal; put its images into GROUP/ANIMAL/ folders, "
                "list them in a study table, or give this folder itself"
            )
        members.append(Member(folder, options, group, below[0]))
    return members


def _image_folders(folder: Path) -> Iterator[Path]:
    if (folder / ".lock").exists() or (folder / "run.json").exists():
        return  # Results hold pictures too.
    if list_images(folder):
        yield folder
        return
    for below in sorted(folder.iterdir(), key=natural_key):
        if is_plain_folder(below) and not below.name.startswith((".", "__MACOSX")):
            yield from _image_folders(below)


def _from_table(path: Path, options: ImageOptions) -> list[Member]:
    from synapse_detect.io.marks.cells import read_cells
    from synapse_detect.io.marks.columns import Columns

    cells, separator = read_cells(
        path,
        lambda keys: len(keys) > 1 and bool(keys & set(FILE_KEYS)) and not {"y", "x"} <= keys,
        "is no study table; start it with image,animal,group",
    )
    columns = Columns(str(path), cells.rename(columns=lambda name: name.replace(" ", "_")), separator)
    for key, name in itertools.product(columns.keys, LIKELY_NAMES.keys() - set(columns.keys)):
        if set(re.findall("[a-z]+", key)) & set(LIKELY_NAMES[name]):
            raise InputError(
                f"{path}: has a column {key!r} but none named {name}; rename it, or add that column"
            )
    if not set(columns.keys) & {"animal", "group", *SCALE_KEYS} or cells.empty:
        raise InputError(
            f"{path}: lists no image with an animal or a group; start it with image,animal,group"
        )
    for key in columns.keys:
        if key not in SCALE_KEYS and ("pixel" in key or "thickness" in key):
            raise InputError(f"{path}: has a column {key!r}; name it {' or '.join(SCALE_KEYS)}")
    texts = {"image": columns.texts(*FILE_KEYS)} | {key: columns.texts(key) for key in ("group", "animal")}
    for key, column in texts.items():
        if (column == "").any() and (key == "image" or (column != "").any()):
            raise InputError(f"{path}: line {(column == '').idxmax()}: has no {key}; fill it in")
    groups, animals = (
        texts[key].groupby(texts[key].str.casefold()).transform("first") for key in ("group", "animal")
    )
    scales = columns.numbers(**{key: key for key in SCALE_KEYS})
    members: dict[Path, Member] = {}
    for line, name in texts["image"].items():
        given = {key: float(scales[key][line]) for key in SCALE_KEYS if not math.isnan(scales[key][line])}
        try:
            own = replace(options, **given)  # type: ignore[arg-type]
        except InputError as error:
            raise InputError(f"{path}: line {line}: {error}") from None
        named = located(name.replace("\\", "/"))
        member = Member(
            named if isinstance(named, Address) else path.parent / named, own, groups[line], animals[line]
        )
        if members.setdefault(member.path, member) != member:
            raise InputError(f"{path}: line {line}: lists {name} again with other facts; keep one of the two")
    return list(members.values())

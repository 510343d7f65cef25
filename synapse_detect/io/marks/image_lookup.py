"""Finds the image that a name in a file of marks, or the name of that file, stands for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from synapse_detect.errors import InputError, some_of
from synapse_detect.io.files import list_folder, valid_text
from synapse_detect.io.images import Image
from synapse_detect.io.images.formats import IMAGE_SUFFIXES

_MARK_WORDS = (
    "masks?|labels?|rois?|roiset|points|marks|synapses|results|seg|napari|imagej|cellcounter"
    "|shapes|regions?|within|exclude|connectors|annotations"
)
_MARK_WORDS_AT_ENDS = rf"^(?:(?:{_MARK_WORDS})[-_. ])+|(?:[-_. ](?:{_MARK_WORDS}))+$"
_IMAGE_SUFFIX = rf"(?:\.ome)?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})$"


@dataclass(frozen=True)
class Target:
    """An image, or one file of a stack."""

    image_number: int
    first_layer: int
    layer_count: int
    name: str
    folders: tuple[str, ...] = ()


class ImageFinder:
    """Exact names first; then without regard to letter case, the folders in front, or the suffix."""

    def __init__(self, images: Sequence[Image]) -> None:
        self._exact: dict[str, Target] = {}
        self._by_file_name: dict[str, list[Target]] = defaultdict(list)
        self._by_stem: dict[str, list[Target]] = defaultdict(list)
        for number, image in enumerate(images):
            if len(image.volumes) > 1:
                self._add(Target(number, 0, image.shape[0], image.name), image.name)
            for volume, name, first in zip(
                image.volumes, image.volume_names, image.first_layers, strict=True
            ):
                full_name = str(volume.path or name)
                self._add(Target(number, first, volume.shape[0], name, _parts(full_name)[:-1]), full_name)
        self.only_image = Target(0, 0, images[0].shape[0], images[0].name) if len(images) == 1 else None

    def _add(self, target: Target, full_name: str) -> None:
        self._exact[target.name] = target
        self._by_file_name[_parts(full_name)[-1]].append(target)
        self._by_stem[_stem(_parts(full_name)[-1])].append(target)

    def find_all(self, source: str, names: Sequence[str]) -> dict[str, Target]:
        """The target of each name in one file of marks."""
        found: dict[str, Target] = {}
        first_names: dict[Target, str] = {}
        for name in names:
            target = self._exact.get(name) or self._find(source, name)
            if target is None:
                raise InputError(
                    f"{source}: names the image {name[:200]!r}, which is not among those given "
                    f"({self.examples()}); give that image too, or correct the name"
                )
            other = first_names.setdefault(target, name)
            folder_pairs = zip(_parts(name)[-2::-1], _parts(other)[-2::-1], strict=False)
            if any(one != two for one, two in folder_pairs):
                raise InputError(
                    f"{source}: names both {other!r} and {name!r}, but only {target.name} was given; "
                    "give both images, or delete the marks of one"
                )
            found[name] = target
        return found

    def find_by_file(self, path: Path) -> Target | None:
        """The image that a file such as `layer3_mask.png` or `layer3.tif.napari.csv` is named after."""
        stem = unquote(path.stem)
        bare = re.sub(_MARK_WORDS_AT_ENDS, "", _stem(unquote(path.name)), flags=re.IGNORECASE)
        for name in (path.name, stem, re.sub(_MARK_WORDS_AT_ENDS, "", stem, flags=re.IGNORECASE), bare):
            is_path = "/" in name
            if target := self._find(str(path), name if is_path else f"{path.absolute().parent}/{name}"):
                return target
        return None

    def examples(self) -> str:
        """A few of the names, for messages."""
        return some_of(list(self._exact))

    def named_files(self, folder: Path, suffixes: tuple[str, ...], image_paths: set[Path]) -> list[Path]:
        """Those that are named after an image. Beside the images, such files are the microscope's notes."""
        if any(path.parent == folder.resolve() for path in image_paths):
            return []
        return [path for path in list_folder(folder, suffixes) if self.find_by_file(path)]

    def _find(self, source: str, name: str) -> Target | None:
        *folders, file_name = _parts(name)
        targets = self._by_file_name.get(file_name) or self._by_stem.get(_stem(file_name), [])
        for level, folder in enumerate(reversed(folders), start=1):
            targets = [t for t in targets if t.folders[-level:][:1] == (folder,)] or targets
        if len(targets) > 1:
            raise InputError(
                f"{source}: {file_name!r} may be {targets[0].name} or {targets[1].name}; "
                "name the image in full, with its folder"
            )
        return targets[0] if targets else None


def _parts(name: str) -> tuple[str, ...]:
    # macOS stores the accents in file names apart from their letters.
    plain = unicodedata.normalize("NFC", valid_text(name)).casefold()
    return tuple(part.strip() for part in re.split(r"[/\\]", plain))


def _stem(file_name: str) -> str:
    return re.sub(_IMAGE_SUFFIX, "", file_name, flags=re.IGNORECASE)

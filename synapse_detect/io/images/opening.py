"""Turns the files, folders and arrays that a user gives into images, with names that tell them apart."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from synapse_detect.errors import InputError
from synapse_detect.io.addresses import located
from synapse_detect.io.arrays import is_array
from synapse_detect.io.files import natural_key, valid_text
from synapse_detect.io.images.formats import FORMAT_NAMES, is_plain_folder, list_images
from synapse_detect.io.images.image import Image
from synapse_detect.io.images.study import Member, study_members
from synapse_detect.io.images.volume import ArrayVolume, FileVolume, StoredVolume, absolute
from synapse_detect.io.options import DEFAULT_IMAGE_OPTIONS, ImageOptions


def open_images(
    sources: Any,
    options: ImageOptions = DEFAULT_IMAGE_OPTIONS,
    on_error: Callable[[InputError], object] | None = None,
) -> list[Image]:
    """Open images by their headers.

    Args:
        sources: A file, folder, address, array, tensor or Image; a sequence of these; or a mapping from
            names to arrays. A study table or a tree of group/animal/ folders stands for its images.
            Other arrays are named by their position: "0", "1" and so on.
        options: What the files do not say. An Image keeps the options that it was opened with.
        on_error: Called for each bad image, which is then skipped; by default the error is raised.
            One bad layer fails its whole stack, because leaving it out would shift the others.
    """
    images: list[Image] = []
    failed: list[Path] = []
    for name, members, in_study in _groups(sources, options):
        try:
            images.append(_open(name, members, in_study.options if in_study else options))
            if in_study:
                images[-1].group, images[-1].animal = in_study.group, in_study.animal
        except InputError as error:
            if on_error is None:
                raise
            on_error(error)
            failed += [absolute(member) for member in members if isinstance(member, Path)]
    return _with_unique_names(images, failed)


def _groups(sources: Any, options: ImageOptions) -> list[tuple[str, list[Any], Member | None]]:
    """The members of each image, under the name that it gets if it is an array; and its place in a study."""
    if isinstance(sources, Mapping):
        named = [(str(name), source) for name, source in sources.items()]
    else:
        is_one = (
            isinstance(sources, str | os.PathLike) or is_array(sources) or not isinstance(sources, Iterable)
        )
        named = [(str(number), source) for number, source in enumerate([sources] if is_one else sources)]
    if not named:
        raise InputError("no images were given; give a file, a folder or an array")

    groups: list[tuple[str, list[Any], Member | None]] = []
    loose_files: dict[tuple[Any, ...], tuple[list[Path], Member | None]] = {}
    seen: dict[Path, tuple[Any, ...]] = {}
    for name, source in named:
        if not isinstance(source, str | os.PathLike):
            groups.append((name, [source], None))
            continue
        for member in study_members(located(source), options) or (None,):
            given, facts = (member.path, member[1:]) if member else (located(source), ())
            is_folder = is_plain_folder(given)
            listed = (list_images(given, tell=True) if is_folder else []) or [given]
            paths = [path for path in listed if absolute(path) not in seen]
            for path in listed:
                if seen.setdefault(absolute(path), facts) != facts:
                    raise InputError(f"{source}: gives {path} again with other facts; give it only once")
            if not options.stack:
                groups += [(name, [path], member) for path in paths]
            elif is_folder:
                groups += [(name, paths, member)] if paths else []
            elif paths:
                loose_files.setdefault((facts, member and given.parent), ([], member))[0].extend(paths)
    # A shell's wildcard puts 10 before 2.
    return groups + [("", sorted(paths, key=natural_key), member) for paths, member in loose_files.values()]


def _open(name: str, members: list[Any], options: ImageOptions) -> Image:
    if isinstance(members[0], Image):
        members[0].forget_chunks()
        return members[0]
    return Image(name, [_volume(name, member, options) for member in members], options)


def _volume(name: str, member: Any, options: ImageOptions) -> StoredVolume:
    volume: StoredVolume
    if is_array(member):
        volume = ArrayVolume(name, member, options)
    elif not isinstance(member, Path):
        raise InputError(f"image {name}: is a {type(member).__name__}; give a path, an array or a tensor")
    elif is_plain_folder(member):
        raise InputError(f"{member}: holds no {FORMAT_NAMES} image; give a folder that does")
    else:
        volume = FileVolume(member, options)
    volume.check_is_grey()
    return volume


def _with_unique_names(images: Sequence[Image], other_paths: Sequence[Path]) -> list[Image]:
    """Name each image, and each file of a stack, by the end of its path.

    `other_paths` are files that failed to open: mending one must not rename the others.
    """
    chains = [_chains(image) for image in images]
    taken = [chain for group in chains for chain in group] + [path.parts[1:] for path in other_paths]
    names = iter(_shortest_endings(taken))
    renamed = []
    for image, group in zip(images, chains, strict=True):
        name, *volume_names = (next(names) for _ in group)
        if (name, tuple(volume_names or [name])) != (image.name, image.volume_names):
            image = copy.copy(image)
            image.name, image.volume_names = name, tuple(volume_names or [name])
        renamed.append(image)
    return renamed


def _chains(image: Image) -> list[tuple[str, ...]]:
    """What the image's name is cut from, then, for a stack, what each file's is."""
    if not image.paths:
        return [(image.name,)]
    if len(image.paths) == 1:
        return [image.paths[0].parts[1:]]
    return [image.paths[0].parent.parts[1:] or ("stack",), *(path.parts[1:] for path in image.paths)]


def _shortest_endings(chains: Sequence[tuple[str, ...]]) -> list[str]:
    ending_counts = Counter(chain[start:] for chain in set(chains) for start in range(len(chain)))
    seen: Counter[str] = Counter()
    names = []
    for chain in chains:
        endings = (chain[-length:] for length in range(1, len(chain)))
        name = "/".join(next((ending for ending in endings if ending_counts[ending] == 1), chain))
        name = valid_text(name)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names

"""Names that tell images apart."""

import copy
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from synapse_detect.io.files import valid_text
from synapse_detect.io.images.image import Image


def with_unique_names(images: Sequence[Image], other_paths: Sequence[PurePath]) -> list[Image]:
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

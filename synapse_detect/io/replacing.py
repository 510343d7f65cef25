"""Replace a folder's outputs only when all new ones are complete, and never lose what a user put there."""

import hashlib
import itertools
import json
import logging
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from synapse_detect.errors import some_of
from synapse_detect.io.files import PathLike, atomic_path

CHECKSUMS = ".written.json"
Checksums = Mapping[str, str | None]
"""For each name within a folder, the SHA-256 that its file was written with, or None if that is unknown."""


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(folder: PathLike, names: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder whose files move into `folder` if the block succeeds.

    `names` go even if nothing replaces them. The first of them is the first to go and the last to come.
    """
    folder = Path(folder)
    staging = folder / f".partial-{uuid.uuid4().hex[:12]}"
    staging.mkdir(parents=True)
    try:
        yield staging
        staged = dict.fromkeys([*names, *files_within(staging)])
        new = {name: sha256(staging / name) for name in staged if (staging / name).exists()}
        known = _read_checksums(folder / CHECKSUMS)
    except BaseException:
        shutil.rmtree(staging)
        raise
    swap_in(folder, staging, new, {name: known.get(name) for name in staged})
    shutil.rmtree(staging)
    with atomic_path(folder / CHECKSUMS) as temporary:
        temporary.write_text(json.dumps(known | new, indent=2))


def files_within(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]


def _read_checksums(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        return {}


def swap_in(folder: Path, staging: Path, new: Checksums, old: Checksums) -> None:
    """Clear `folder` of `old`, then move `new` in from `staging`. After a failure, the same call goes on.

    Only a file that is as we wrote it is deleted. Others move to a folder kept-N.
    """
    waiting = [name for name in new if (staging / name).exists()]
    shelf = next(path for n in itertools.count(1) if not (path := folder / f"kept-{n}").exists())
    kept = []
    for name in [*waiting, *(name for name in old if name not in new)]:
        file = folder / name
        if not file.is_file():
            continue
        is_edited_export = name not in new and old[name] and file.parent != folder
        if not file.stat().st_size or sha256(file) in (old.get(name), new.get(name)):
            file.unlink()
        elif not is_edited_export:  # That is in nothing's way, while a table would pass for a new one.
            _move(file, shelf / name)
            kept.append(name)
    if kept:
        logging.getLogger(__name__).warning(
            "Moved the earlier %s to %s, so that no work is lost.", some_of(kept), shelf
        )
    for name in reversed(waiting):
        _move(staging / name, folder / name)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)

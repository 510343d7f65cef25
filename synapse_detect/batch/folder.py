"""The folder of a run: one run at a time, and results that appear only when all are complete."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from synapse_detect.errors import InputError
from synapse_detect.io.files import atomic_path, check_output

RECORD = "run.json"
NOTICE = "UNFINISHED.txt"
NOTICE_TEXT = "This run of synapse-detect has not finished. If it has stopped, run the same command again.\n"


class RunFolder:
    """Results are written to `staging`, then moved into place, the record last.

    Attributes:
        earlier: The record of the run whose results the folder holds, or None.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / ".scores.sqlite"
        self.staging = path / ".unfinished"
        if (self.staging / RECORD).exists():  # stopped while moving complete results
            self._move_into_place()
        shutil.rmtree(self.staging, ignore_errors=True)
        self.earlier = _read_record(path / RECORD)

    def is_finished(self) -> bool:
        files = self._earlier_files()
        return bool(files) and all(file.exists() for file in files) and not (self.path / NOTICE).exists()

    def _earlier_files(self) -> list[Path]:
        names = [] if self.earlier is None else [*self.earlier["files"], RECORD]
        return [self.path / name for name in names if not Path(name).anchor and ".." not in Path(name).parts]

    def begin(self, names: Iterable[str], inputs: Collection[Path], overwrite: bool) -> None:
        """Remove the earlier results, unless those or the files to come would cost an input or other work."""
        earlier_files = self._earlier_files()
        sources = {path.resolve() for path in inputs}
        replaceable = dict.fromkeys([self.path / name for name in (*names, RECORD)], overwrite)
        for file, may_go in (replaceable | dict.fromkeys(earlier_files, True)).items():
            check_output(file, {file.resolve()} & sources, may_go)
        (self.path / NOTICE).write_text(NOTICE_TEXT)
        # The record goes last: until then it tells which files are ours.
        for file in sorted([*replaceable, *earlier_files], key=lambda file: file.name == RECORD):
            file.unlink(missing_ok=True)
        self.staging.mkdir()

    def finish(self, record: dict[str, Any]) -> None:
        with atomic_path(self.staging / RECORD) as temporary:
            temporary.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        self._move_into_place()

    def _move_into_place(self) -> None:
        for name in reversed(json.loads((self.staging / RECORD).read_bytes())["files"]):
            if (self.staging / name).exists():
                os.renames(self.staging / name, self.path / name)
        (self.path / NOTICE).unlink(missing_ok=True)
        (self.staging / RECORD).replace(self.path / RECORD)
        shutil.rmtree(self.staging)


def _read_record(path: Path) -> dict[str, Any] | None:
    """None unless `detect` wrote it; any other file of that name is someone's own."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return record if isinstance(record, dict) and record.get("command") == "detect" else None


@contextmanager
def locked_folder(path: Path) -> Iterator[RunFolder]:
    """The system releases the lock however the process ends."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path}: is a file; give a folder for the results")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{path}: another run is writing here; wait, or choose another folder") from None
    with lock:
        yield RunFolder(path)

"""The folder of a run: one run at a time, and results that change only when all new ones are complete."""

import json
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from synapse_detect.errors import InputError, some_of
from synapse_detect.io.files import atomic_path, check_output
from synapse_detect.io.replacing import sha256, swap_in
from synapse_detect.io.run_record import RECORD, RunRecord, read_record

JOURNAL = ".scores.sqlite"
NOTICE = "UNFINISHED.txt"
NOTICE_TEXT = (
    "This run of synapse-detect has not finished. If it has stopped, run the same command again.\n"
    "Any results here are those of an earlier run.\n"
)
PROBE_BYTES = 4096


class RunFolder:
    """Results are written to `staging`, then moved into place, the record last.

    Attributes:
        earlier: The record of the run whose results the folder holds, or None.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / JOURNAL
        self.staging = path / ".unfinished"
        if record := read_record(self.staging / RECORD):  # stopped while moving complete results
            self._move_into_place(record)
        shutil.rmtree(self.staging, ignore_errors=True)
        self.earlier = read_record(path / RECORD)
        self.is_finished = self.earlier is not None and not (path / NOTICE).exists()

    def keep_if_finished(self) -> bool:
        """Let the earlier results stand, with any edits, unless a file is missing, emptied or cut off."""
        written = self.earlier.written if self.earlier else {}
        if not written or not all((self.path / name).is_file() for name in written):
            return False
        changed = [name for name, checksum in written.items() if sha256(self.path / name) != checksum]
        if any(_is_cut_off(self.path / name) for name in changed):
            return False
        if changed:
            logging.getLogger(__name__).warning(
                "Warning: %s: %s changed after the run; --overwrite writes the results again.",
                self.path,
                some_of(changed),
            )
        (self.path / NOTICE).unlink(missing_ok=True)
        return True

    def begin(self, names: Iterable[str], inputs: Collection[Path], overwrite: bool) -> None:
        """Refuse if the results would replace an input or, without `overwrite`, a file of unknown origin."""
        if self.earlier is None and (self.path / RECORD).is_file() and not overwrite:
            raise InputError(
                f"{self.path / RECORD}: is damaged, or is not from detect; "
                "choose another folder or pass --overwrite"
            )
        sources = {path.resolve() for path in inputs}
        ours = dict.fromkeys(self.earlier.written if self.earlier else (), True)
        for name, may_go in (dict.fromkeys(names, overwrite) | ours | {RECORD: True}).items():
            check_output(self.path / name, {(self.path / name).resolve()} & sources, may_go)
        (self.path / NOTICE).write_text(NOTICE_TEXT)
        self.staging.mkdir()

    def finish(self, record: dict[str, Any]) -> None:
        record = record | {"sha256": {name: sha256(self.staging / name) for name in record["files"]}}
        with atomic_path(self.staging / RECORD) as temporary:
            temporary.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        self._move_into_place(RunRecord(**record))

    def _move_into_place(self, record: RunRecord) -> None:
        # No record may stand beside files of two runs, but the earlier one still tells which are ours.
        retired = self.staging / "earlier.json"
        if read_record(self.path / RECORD):
            (self.path / RECORD).replace(retired)
        earlier = read_record(retired)
        old = earlier.written if earlier else {}
        names = {image.name for image in record.inputs}
        if record.failures and earlier and any(image.name not in names for image in earlier.inputs):
            old = dict.fromkeys(old)  # These hold the only results of an image that is now unreadable.
        swap_in(self.path, self.staging, record.written, old | {RECORD: None})
        (self.path / NOTICE).unlink(missing_ok=True)
        (self.staging / RECORD).replace(self.path / RECORD)
        shutil.rmtree(self.staging)


def _is_cut_off(path: Path) -> bool:
    """Whether a changed file is blank, or one of our tables without rows or without the end of a row."""
    with path.open("rb") as file:
        start = file.read(PROBE_BYTES).strip(b"\0 \r\n")
        if not start.startswith(b"image,"):
            return not start
        file.seek(-1, os.SEEK_END)
        return b"\n" not in start or file.read() != b"\n"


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

"""The scored blocks of a run, kept on disk so that no finished work is done twice."""

import errno
import hashlib
import sqlite3
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from synapse_detect import __version__
from synapse_detect.detection.candidates import CANDIDATE, ScoredBlock
from synapse_detect.detector import Detector
from synapse_detect.errors import InputError
from synapse_detect.geometry.blocks import Block, Span, Tile
from synapse_detect.io.images import Image

COMMIT_EVERY_S = 0.25
ORIGINS_Z = -1
# The exclusive mode needs no shared memory, so the log works on network file systems too.
SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
"""
SCHEMA_VERSION = 3
# Work under another schema is that of another version, which is never reused.
SCHEMA = f"""
BEGIN;
DROP TABLE IF EXISTS blocks;
CREATE TABLE blocks (
    work TEXT, z INTEGER, top INTEGER, left INTEGER, spans BLOB,
    tissue_um2 REAL, is_inverted INTEGER, absent_share REAL, coverage BLOB, candidates BLOB,
    PRIMARY KEY (work, z, top, left)
);
DROP TABLE IF EXISTS places;
CREATE TABLE places (work TEXT, z INTEGER, rows BLOB, PRIMARY KEY (work, z));
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


def work_keys(detector: Detector, images: Sequence[Image]) -> list[str]:
    """For each image, a hash of all that its scores depend on. The threshold and tile size are not."""
    # Nothing tells whether the code of a swapped stage has changed, so its work is never reused.
    own_code = uuid.uuid4().hex if detector.model.stages.swapped() else None
    method = (__version__, CANDIDATE.descr, detector.fingerprint, own_code)
    facts = (
        repr((method, image.fingerprint, list(map(str, image.paths)), image.area and image.area.fingerprint))
        for image in images
    )
    return [hashlib.sha256(text.encode()).hexdigest()[:32] for text in facts]


class Journal:
    def __init__(self, database: sqlite3.Connection, keys: Sequence[str]) -> None:
        self._database, self._keys = database, keys
        self._committed_s = time.monotonic()

    def _place(self, block: Block) -> tuple[str, int, int, int]:
        return self._keys[block.image], block.z, block.rows.core_start, block.columns.core_start

    def holds(self, tile: Tile) -> bool:
        query = "SELECT 1 FROM blocks WHERE (work, z, top, left) = (?, ?, ?, ?)"
        return all(self._database.execute(query, self._place(block)).fetchone() for block in tile)

    def add(self, blocks: Iterable[ScoredBlock]) -> None:
        rows = (
            (
                *self._place(scored.block),
                np.array(scored.block[2:], np.int64).tobytes(),
                scored.tissue_um2,
                scored.is_inverted,
                scored.absent_share,
                scored.coverage,
                scored.candidates.tobytes(),
            )
            for scored in blocks
        )
        self._database.executemany("INSERT OR IGNORE INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        if time.monotonic() - self._committed_s > COMMIT_EVERY_S:
            self.commit()

    def commit(self) -> None:
        self._database.commit()
        self._committed_s = time.monotonic()

    def read(self, image: int) -> Iterator[ScoredBlock]:
        """The candidates and the area of one image's blocks, layer by layer."""
        query = "SELECT z, spans, tissue_um2, candidates FROM blocks WHERE work = ? ORDER BY z, top, left"
        for z, spans, tissue_um2, candidates in self._database.execute(query, [self._keys[image]]):
            yield ScoredBlock(_block(image, z, spans), np.frombuffer(candidates, CANDIDATE), tissue_um2)

    def coverages(self, image: int) -> dict[Block, bytes | None]:
        query = "SELECT z, spans, coverage FROM blocks WHERE work = ?"
        rows = self._database.execute(query, [self._keys[image]])
        return {_block(image, z, spans): coverage for z, spans, coverage in rows}

    def add_places(self, image: int, z: int, rows: np.ndarray) -> None:
        """For audits: a layer's rows of z, y, x, score and probability.

        At `ORIGINS_Z`, the z, y, x and class of the model's examples from a file of the same name.
        """
        row = self._keys[image], z, rows.astype(np.float64).tobytes()
        self._database.execute("INSERT OR REPLACE INTO places VALUES (?, ?, ?)", row)

    def places(self, image: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The (n, 5) rows of all layers and the (m, 4) of the examples; None if none were added."""
        query = "SELECT rows FROM places WHERE work = ? ORDER BY z"
        parts = [part for (part,) in self._database.execute(query, [self._keys[image]])]
        if not parts:
            return None
        return np.frombuffer(b"".join(parts[1:])).reshape(-1, 5), np.frombuffer(parts[0]).reshape(-1, 4)

    def candidate_count(self, image: int) -> int:
        query = "SELECT sum(length(candidates)) FROM blocks WHERE work = ?"
        return self._database.execute(query, [self._keys[image]]).fetchone()[0] // CANDIDATE.itemsize

    def shares(self, image: int) -> dict[str, float | None]:
        """That of the tissue which was inverted, and that of the image which its store lacks."""
        columns = "sum(tissue_um2 * is_inverted) / sum(tissue_um2), avg(absent_share)"
        query = f"SELECT {columns} FROM blocks WHERE work = ?"
        inverted, absent = self._database.execute(query, [self._keys[image]]).fetchone()
        return {"inverted_share": inverted, "absent_share": absent}

    def coverage(self, block: Block) -> bytes | None:
        query = "SELECT coverage FROM blocks WHERE (work, z, top, left) = (?, ?, ?, ?)"
        return self._database.execute(query, self._place(block)).fetchone()[0]

    def forget(self, image: int) -> None:
        self._database.execute("DELETE FROM blocks WHERE work = ?", [self._keys[image]])

    def drop_other_work(self) -> None:
        stored = {key for (key,) in self._database.execute("SELECT DISTINCT work FROM blocks")}
        for table in ("blocks", "places"):
            self._database.executemany(f"DELETE FROM {table} WHERE work = ?", zip(stored - set(self._keys)))


def _block(image: int, z: int, spans: bytes) -> Block:
    rows, columns = np.frombuffer(spans, np.int64).reshape(2, -1).tolist()
    return Block(image, z, Span(*rows), Span(*columns))


@contextmanager
def open_journal(path: Path, keys: Sequence[str]) -> Iterator[Journal]:
    """Whatever ends the block, the work that was added is kept."""
    try:
        with closing(sqlite3.connect(path)) as database:
            database.executescript(SETTINGS)
            if database.execute("PRAGMA user_version").fetchone() != (SCHEMA_VERSION,):
                database.executescript(SCHEMA)
            try:
                yield Journal(database, keys)
            finally:
                database.commit()
    except sqlite3.OperationalError as error:
        raise OSError(errno.EIO, str(error), str(path)) from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path}: is damaged ({error}); delete it and run again") from error

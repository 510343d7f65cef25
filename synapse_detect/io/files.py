"""Safe handling of files: atomic writes, no accidental overwriting, one-line read errors."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

from synapse_detect.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

# A spreadsheet would run a formula, and a reader would strip a space. Apostrophes that a name already has are
# escaped too, so that unescaping is exact.
_NEEDS_ESCAPE = r"'*[=+\-@\s]"
MAX_NAME_BYTES = 240  # file systems allow 255, and a suffix follows
_UNSAFE_IN_FILE_NAMES = r'^\.|[\x00-\x1f/\\:*?"<>|%]'


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden sibling of `path`, with its suffix, that replaces it if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())  # else a power cut can leave an empty file under the final name
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_output(path: PathLike, inputs: Iterable[PathLike], overwrite: bool) -> None:
    """Refuse to write over an input, in a bad place, or over any other file without `overwrite`."""
    path = Path(path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{path}: {folder} is not a folder that can be written to; choose another output")
    if not path.exists():
        return
    if any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path}: is an input of this command; choose another output")
    if path.is_dir():
        raise InputError(f"{path}: is a folder; give the name of a file")
    if not overwrite:
        raise InputError(f"{path}: already exists; choose another output or pass --overwrite")


def write_table(frame: "pd.DataFrame", path_or_open_file: PathLike | IO[str], header: bool = True) -> None:
    """Write CSV in which no text runs as a spreadsheet formula. A path is written atomically."""
    if isinstance(path_or_open_file, str | os.PathLike):
        with atomic_path(path_or_open_file) as path, path.open("w", encoding="utf-8", newline="") as file:
            write_table(frame, file, header)
        return
    escaped = frame.copy(deep=False)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        cells = {cell: _escape_cell(cell) for cell in frame[name].unique()}
        escaped[name] = frame[name].map(cells)
    escaped.to_csv(path_or_open_file, header=header, index=False, lineterminator="\n")


def _escape_cell(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return valid_text(f"'{cell}" if re.match(_NEEDS_ESCAPE, cell) else cell)


def read_written_table(path: Path, text_columns: Iterable[str], **options: Any) -> "pd.DataFrame":
    """What `write_table` wrote. Only an empty cell is missing: a group may be named NA."""
    import pandas as pd

    converters = dict.fromkeys(text_columns, unescape_cell)
    return pd.read_csv(path, converters=converters, keep_default_na=False, na_values=[""], **options)


def unescape_cell(cell: str) -> str:
    """Undo the escaping of `write_table`."""
    return cell[1:] if re.match(f"'{_NEEDS_ESCAPE}", cell) else cell


def valid_text(name: str) -> str:
    """Spell the bytes of a file name that are not UTF-8 as %E9 and so on, so that it can be written."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", name)


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """Report any failure to parse `path` as one line. Parsers and codecs raise errors of every type."""
    try:
        yield
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"{path}: reading it needs the Python module {error.name}; install it") from error
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror or 'not found'}; check the path") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise damaged(path, f"not readable as {kind} ({cause})") from error


def damaged(path: PathLike, cause: str) -> InputError:
    """The error for a file that only a fresh copy can mend."""
    return InputError(f"{path}: {cause}; it may be cut off or damaged, so copy or export it again")


def check_size(path: PathLike, size_bytes: int, limit_bytes: int) -> None:
    """Refuse content that would be too large to parse in memory."""
    if size_bytes > limit_bytes:
        raise InputError(
            f"{path}: holds {size_bytes >> 20:,} MiB, above the limit of {limit_bytes >> 20:,} MiB; split it"
        )


def natural_key(path: PathLike) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    pieces = re.split(r"(\d+)", str(path).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], str(path)


def list_folder(folder: Path, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
    """The visible entries of `folder` that have one of the lower-case `suffixes`, in natural order."""
    with reading(folder, "a folder"):
        visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    return sorted((path for path in visible if path.name.lower().endswith(suffixes)), key=natural_key)


def safe_file_name(image_name: str) -> str:
    """`image_name` as one visible file name on any system; different names stay different."""
    name = re.sub(
        _UNSAFE_IN_FILE_NAMES, lambda match: quote(match[0], safe="").replace(".", "%2E"), image_name
    ).encode()
    if len(name) > MAX_NAME_BYTES:
        name = name[: MAX_NAME_BYTES - 16] + hashlib.sha256(name).hexdigest()[:16].encode()
    return name.decode(errors="ignore")


def readable_path(image_name: str) -> str:
    """`image_name` with its folders kept as folders."""
    return "/".join(safe_file_name(part) or "%" for part in image_name.split("/"))


def read_limited(path: Path, limit_bytes: int) -> bytes:
    check_size(path, path.stat().st_size, limit_bytes)
    return path.read_bytes()

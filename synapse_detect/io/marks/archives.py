"""Zip files: ImageJ's RoiSet.zip, and those of webKnossos and KNOSSOS with an NML inside."""

import zipfile
from pathlib import Path, PurePosixPath

from synapse_detect.errors import InputError
from synapse_detect.io.files import check_size
from synapse_detect.io.limits import MAX_ROIS

_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile unpacks the others without a cap


def read_members(path: Path, suffix: str | tuple[str, ...], limit_bytes: int) -> list[bytes]:
    """The content of each visible member that has `suffix`."""
    with zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if member.filename.lower().endswith(suffix)
            and not PurePosixPath(member.filename).name.startswith(".")
        ]
        if len(members) > MAX_ROIS:
            raise InputError(
                f"{path}: holds {len(members):,} files, above the limit of {MAX_ROIS:,}; split it"
            )
        if any(member.compress_type not in _BOUNDED_METHODS for member in members):
            raise InputError(f"{path}: is not compressed with Deflate; unpack it and give the files")
        check_size(path, sum(member.file_size for member in members), limit_bytes)
        contents = []
        for member in members:
            with archive.open(member) as file:
                contents.append(file.read(member.file_size + 1))  # read() would inflate a false size in full
        return contents

"""Volumes on a server. An address is a `Path`, so that it is named, listed and recorded as files are."""

import os
import re
from pathlib import Path
from typing import Any, Self

from synapse_detect.errors import InputError

# `Path` merges the two slashes. Neuroglancer writes the format before or after the address.
_ADDRESS = re.compile(r"(?:(?:precomputed|n5|zarr[23]?):/+)?(https?|s3|gs):/+([^|]+)(?:\|.*)?", re.IGNORECASE)


class Address(Path):
    """Nothing on this machine has such a path."""

    def __str__(self) -> str:
        return super().__str__().replace("\\", "/").replace(":/", "://", 1)

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self, **_: Any) -> bool:
        return False

    is_dir = is_file = exists


def located(source: str | os.PathLike[str]) -> Path:
    """A path, or an `Address` for one that starts with http, https, s3 or gs."""
    if not (match := _ADDRESS.fullmatch(os.fspath(source).replace("\\", "/"))):
        return Path(source)
    scheme, rest = match[1].lower(), match[2]
    if "?" in rest or "@" in rest.partition("/")[0]:
        host = re.split("[/?]", rest.partition("?")[0].rpartition("@")[2])[0]
        raise InputError(
            f"{scheme}://{host}: the address holds a password or a query, which the results would record; "
            "give it without, or as s3:// or gs:// with that service's credentials"
        )
    return Address(f"{scheme}:/{rest}")

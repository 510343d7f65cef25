"""A place for the caches of libraries where the home folder is read-only, as on many clusters."""

import functools
import tempfile
from pathlib import Path


def writable_cache(usual: str) -> str:
    """`usual` if files can be made there, else a private folder that lasts as long as the process."""
    try:
        Path(usual).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=usual).close()
    except OSError:
        return _stand_in(usual).name
    return usual


@functools.cache
def _stand_in(usual: str) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="synapse-detect-")

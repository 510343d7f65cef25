"""The one exception that stands for a problem the user can fix."""

from collections.abc import Sequence


class InputError(ValueError):
    """Bad input. The message is one line that gives the file, the cause and the fix."""


def some_of(names: Sequence[str], shown: int = 3) -> str:
    """A list for a message."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more

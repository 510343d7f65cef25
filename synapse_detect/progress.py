"""How long work tells its caller how far it is."""

from collections.abc import Callable

Progress = Callable[[str, float, float], None]
"""Called with what is being done, how much is done and the total. An exception from it cancels the work."""


def silent(task: str, done: float, total: float) -> None:
    """The progress that nobody watches."""

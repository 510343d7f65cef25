"""The one exception that stands for a problem the user can fix."""


class InputError(ValueError):
    """Bad input. The message is one line that gives the file, the cause and the fix."""

"""The error that commands print without a traceback."""


class DaodError(Exception):
    """A run cannot go on, for a reason that its user can mend. The message names the file and the cause."""

"""The errors that arcring reports as one message, with no traceback."""


class ArcringError(Exception):
    """A failure whose message says all that the user needs, such as a full disk."""

    exit_status = 1


class UserError(ArcringError):
    """A flag, file or checkpoint that cannot be used. The message names the place, the cause and the remedy."""

    exit_status = 2

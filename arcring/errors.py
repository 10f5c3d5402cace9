"""The errors that arcring reports as one message, with no traceback."""

import errno
from collections.abc import Callable

_WRONG_PATH_ERRORS = (
    *(errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP),
)


class ArcringError(Exception):
    """A failure whose message says all that the user needs, such as a full disk."""

    exit_status = 1

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...], dict[str, object]]:
        """Ranks send each other errors. By default unpickling would pass the message to a subclass's constructor."""
        return _restore, (type(self), *self.args), vars(self)


class UserError(ArcringError):
    """A flag, file or checkpoint that cannot be used. The message names the place, the cause and the remedy."""

    exit_status = 2


def _restore(kind: type[ArcringError], *args: object) -> ArcringError:
    return kind.__new__(kind, *args)


def is_wrong_path(error: OSError) -> bool:
    """Whether the path that the user gave is at fault, and not the disk."""
    return error.errno in (errno.ENOENT, *_WRONG_PATH_ERRORS)


def describe_os_error(error: OSError) -> ArcringError:
    """A missing file is not blamed on the user here, since it may have vanished during the job."""
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if error.errno in _WRONG_PATH_ERRORS:
        return UserError(f"{cause}. Choose another path.")
    return ArcringError(f"{cause}. Fix that and run the same command again.")

"""The one rule for the files that commands write for their users.

An output that is one of the command's inputs is refused. Any other file at its path becomes a numbered backup, NAME.N,
unless it has the same content or is the same work's unfinished file. A backup is never deleted or restored.
A link is written through. A device or a pipe is written to, and never replaced.
"""

import errno
import filecmp
import logging
import os
import re
import select
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from arcring.errors import ArcringError, UserError, is_wrong_path
from arcring.files import last_number, require_writable, sync_path, temporary

logger = logging.getLogger(__name__)

SECONDS_FOR_A_READER = 10.0

Content = str | bytes | Callable[[Path], object]
"""A function writes a large file at the temporary path that it is given."""


def check_output(
    flag: str, path: Path, inputs: Iterable[Path] = (), is_read: Callable[[Path], bool] = lambda path: False
) -> None:
    """Refuse, before the work is done, a path that cannot be written or that the command reads.

    The `inputs` need not exist. `is_read` recognises inputs that cannot be listed, such as a source's task files.
    """
    with _naming(path):
        if path.is_dir():
            raise UserError(f"{flag} {path} is a folder. Name a file.")
        if any(is_same_path(path, each) for each in inputs) or is_read(path):
            raise UserError(
                f"{flag} {path} would overwrite an input of this command, or be read as one. Name another file."
            )
        if is_stream(path):
            _open_stream(path)  # It stays open, because closing a pipe tells its reader that the data has ended.
        else:
            folder = next(filter(Path.exists, _target(path).parents))
            if not folder.is_dir():
                raise UserError(f"cannot write {path}, since {folder} is a file. Choose another path for {flag}.")
            require_writable(folder, flag)


def write_outputs(files: Mapping[Path, Content | None], unfinished: Container[Path] = ()) -> None:
    """Write files that belong together, so that their backups share one number. A content of None writes no new file.

    The files at the paths in `unfinished` are earlier drafts of the same work, so they get no backup.
    Nothing is moved until all new files are on the disk, so a kill or a full disk loses nothing.
    """
    with ExitStack() as stack:
        new: dict[Path, Path | None] = {}
        for path, content in files.items():
            with _naming(path):
                new[path] = None if content is None else stack.enter_context(_staged(path, content))
        number = 1 + max((_last_backup(_target(path)) for path in files if not is_stream(path)), default=0)
        for path, staged in new.items():
            with _naming(path):
                if not is_stream(path):
                    _replace(path, staged, None if path in unfinished else number)
                elif staged is not None:
                    _send(path, staged.read_bytes())


def back_up_folder(folder: Path) -> None:
    """Make room for an output that is a whole folder."""
    backup = folder.rename(folder.with_name(f"{folder.name}.{1 + _last_backup(folder)}"))
    logger.warning("The earlier %s is now %s", folder, backup)


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe or the command's own standard output. These can be written only once."""
    return (path.exists() and not path.is_file() and not path.is_dir()) or _own_descriptor(path) is not None


def is_same_path(first: Path, second: Path) -> bool:
    """Whether both name one file by any link, or will once it exists."""
    with suppress(OSError):
        return first.samefile(second)
    return _target(first) == _target(second)


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises a RuntimeError for a loop of links.


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Report an error of the system under the output's path. By itself it names a temporary file, or no file."""
    try:
        yield
    except OSError as error:
        if is_wrong_path(error):
            raise UserError(f"cannot write {path}: {error.strerror}. Choose another path.") from None
        raise ArcringError(f"cannot write {path}: {error.strerror}. Fix that and run the same command again.") from None


@contextmanager
def _staged(path: Path, content: Content) -> Iterator[Path]:
    staged = temporary(Path(tempfile.gettempdir(), path.name) if is_stream(path) else _target(path))
    staged.parent.mkdir(parents=True, exist_ok=True)
    try:
        if callable(content):
            content(staged)
        else:
            staged.write_bytes(content.encode() if isinstance(content, str) else content)
        sync_path(staged)
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _last_backup(path: Path) -> int:
    return last_number(path.parent, rf"{re.escape(path.name)}\.([0-9]+)") if path.parent.is_dir() else 0


def _replace(path: Path, staged: Path | None, backup_number: int | None) -> None:
    target = _target(path)
    if target.is_file() and backup_number and not (staged and filecmp.cmp(target, staged, shallow=False)):
        named = target if path.is_symlink() else path
        backup = named.with_name(f"{named.name}.{backup_number}")
        try:
            os.link(target, backup)  # Unlike a rename, this leaves no moment without a file at the path.
        except FileExistsError:
            raise
        except OSError:  # Not every file system has hard links.
            target.rename(backup)
        logger.warning("The earlier %s is now %s", path, backup)
    if staged is not None:
        staged.replace(target)
        sync_path(target.parent)
    elif target.is_file():
        target.unlink()


def _own_descriptor(path: Path) -> int | None:
    """1 or 2 if the path is the standard output or error. After `> file`, /dev/stdout looks like a regular file."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _open_stream(path: Path) -> int:
    if (descriptor := _own_descriptor(path)) is not None:
        return os.dup(descriptor)
    if not (path.is_fifo() or path.is_char_device()):
        raise UserError(f"{path} is a disk or a socket. Name a file.")
    try:
        return os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise UserError(f"nothing reads from {path}. Start its reader first, or name a file.") from None
        raise


def _send(path: Path, content: bytes) -> None:
    descriptor, rest = _open_stream(path), memoryview(content)
    try:
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT)
        while rest:
            if not poll.poll(1000 * SECONDS_FOR_A_READER):
                raise ArcringError(f"nothing has read from {path} for {SECONDS_FOR_A_READER:g} seconds. Name a file.")
            rest = rest[os.write(descriptor, rest[: select.PIPE_BUF]) :]  # A pipe that is ready takes this much.
    finally:
        os.close(descriptor)

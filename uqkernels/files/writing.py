"""The one writer of whole files. A write that fails or is killed leaves the earlier file as it was."""

import contextlib
import errno
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make an OSError name `path`. A full disk's names no file, and others would name a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def real_path(path: str | os.PathLike[str]) -> Path:
    """The file that `path` leads to. Replacing that one keeps any symbolic link to it."""
    return Path(os.path.realpath(path))


def prepare_successor(successor: Path, target: Path) -> None:
    """Create the file that will replace `target`, with its permissions from the start, and its owner if we may."""
    if not target.exists():
        successor.touch()
        return
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
    successor.touch(mode=0o600)
    with contextlib.suppress(OSError):
        os.chown(successor, target.stat().st_uid, target.stat().st_gid)
    shutil.copymode(target, successor)


def write_file(path: str | os.PathLike[str], content: bytes | str) -> None:
    """Write a file whole or not at all. Text is written as UTF-8."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    with naming(path):
        if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout, which must not be replaced
            Path(path).write_bytes(data)
            return
        target = real_path(path)
        partial = target.with_name(f".uqkernels.{os.getpid()}.{threading.get_ident()}")
        try:
            prepare_successor(partial, target)
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

"""Steps that make a change on disk survive a crash."""

from __future__ import annotations

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from anyshard._errors import require


def as_path(value: Any, setting: str) -> Path:
    require(isinstance(value, str | os.PathLike) and str(value) != "", setting, "a path", value)
    require(not re.match(r"\w\w+://", str(value)), setting, "a local or mounted path", value)
    return Path(value).expanduser()


@contextmanager
def locked(folder: Path, *, reading: bool = False) -> Iterator[None]:
    """Take turns with other processes, where the file system has locks. Readers share a turn."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH if reading else fcntl.LOCK_EX)
            # Closing is not enough if a loader's worker has been forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def write_durably(path: Path, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make the creation or renaming of its entries durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)

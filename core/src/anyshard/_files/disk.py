"""Steps that make a change on disk survive a crash."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import Any

from anyshard._kernel.config import require


def as_path(value: Any, setting: str) -> Path:
    require(isinstance(value, str | os.PathLike) and str(value) != "", setting, "a path", value)
    return Path(value).expanduser()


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

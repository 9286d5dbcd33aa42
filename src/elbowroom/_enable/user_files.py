"""Changes files that the user owns, so that they keep their links, modes and owners, and lose nothing."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

FOLDER_MARK = ".made-by-elbowroom-enable"  # an empty file, by which a folder is known even with no manifest


def make_parents(path: Path) -> None:
    """Create and mark the folders above `path` that are missing."""
    for folder in [each for each in reversed(path.parents) if not os.path.lexists(each)]:
        folder.mkdir(exist_ok=True)
        (folder / FOLDER_MARK).touch()


def remove_parents(paths: Iterable[Path]) -> None:
    """Undo `make_parents`. A folder that has others' files by now only loses its mark."""
    for folder in sorted({each for path in paths for each in path.parents}, reverse=True):
        with contextlib.suppress(OSError):
            (folder / FOLDER_MARK).unlink()
            folder.rmdir()


def read(path: Path) -> bytes | None:
    """Return the contents, or None if there is no such file."""
    if not os.path.lexists(path):
        return None
    if not path.is_file():
        raise OSError(errno.EINVAL, "it is not a file, or is a link that leads nowhere", str(path))
    return path.read_bytes()


def is_writable(path: Path) -> bool:
    """Return whether the file may be changed or created. A read-only mode counts for root too."""
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    return os.access(nearest, os.W_OK) and bool(nearest.stat().st_mode & 0o222)


def write(path: Path, data: bytes) -> None:
    """Create the file, or change the one that it leads to."""
    target = Path(os.path.realpath(path))
    found = target.stat() if target.exists() else None
    if found and found.st_nlink > 1:
        return _overwrite(target, data)
    draft = target.with_name(f".elbowroom-{os.urandom(8).hex()}")
    try:
        with open(
            os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if found else 0o644), "wb"
        ) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if found:
            os.chown(draft, found.st_uid, found.st_gid)
            shutil.copystat(target, draft)
            os.utime(draft)
        draft.replace(target)
    except OSError as error:
        # A read-only folder, another's file, or one that is mounted by itself, as in a container.
        if not found or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY):
            raise
        _overwrite(target, data)
    finally:
        if os.path.lexists(draft):
            draft.unlink()


def _overwrite(path: Path, data: bytes) -> None:
    """Change a file in place. It grows first, so that a full disk is found before anything is changed."""
    with open(path, "r+b") as file:
        size = os.fstat(file.fileno()).st_size
        try:
            if len(data) > size:
                os.posix_fallocate(file.fileno(), size, len(data) - size)
        except OSError:
            file.truncate(size)
            raise
        file.write(data)
        file.truncate()

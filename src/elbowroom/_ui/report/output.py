"""Writes a report to a file, and never over anything but an earlier report."""

from __future__ import annotations

import os
import re
import stat

from elbowroom._base.errors import UserError
from elbowroom._base.suggestions import shown

# How `page.html` has begun in every release.
_REPORT = re.compile(rb'\s*<!doctype html>\n<html lang="en">\n<head>\n(?:<meta [^\n]*\n)*<title>Elbowroom: ')
_HEAD_BYTES = 1024


def is_stdout(path: str) -> bool:
    """Return whether the path names our stdout, as /dev/stdout does. Opening it anew would undo a `>>`."""
    try:
        return path == "-" or os.path.samestat(os.stat(path), os.fstat(1))
    except OSError:
        return False


def write(path: str, page: bytes) -> None:
    """Write over a report, an empty file or a device, or make a file that only its owner can read."""
    try:
        if _holds_other_data(path):
            raise UserError(
                f"{shown(path)} exists and is not a report; remove it, or name another with --output"
            )
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(page)
    except OSError as error:
        raise UserError(f"cannot write {shown(path)}: {error.strerror}; name another with --output") from None


def _holds_other_data(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(mode):  # a pipe or a terminal holds nothing, and must not be read
        return stat.S_ISBLK(mode)
    with open(path, "rb") as file:
        return bool(head := file.read(_HEAD_BYTES)) and not _REPORT.match(head)

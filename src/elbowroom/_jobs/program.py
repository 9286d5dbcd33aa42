"""Finds and executes a program as a shell would, with a shell's exit statuses."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from elbowroom._base.errors import NOT_EXECUTABLE, NOT_FOUND, UserError
from elbowroom._base.suggestions import shown

_MOST_SCRIPT_BYTES = 1 << 16
_MOST_WORDS = 16


def which(name: str, environ: Mapping[str, str]) -> str | None:
    """Return the first executable file of that name on PATH or, failing that, the first file."""
    if "/" in name:
        return name if os.path.exists(name) else None
    paths = [os.path.join(folder or ".", name) for folder in os.get_exec_path(environ)]
    found = [path for path in paths if os.path.isfile(path)]
    return next((path for path in found if os.access(path, os.X_OK)), next(iter(found), None))


def locate(name: str, environ: Mapping[str, str]) -> str:
    path = which(name, environ)
    if path is None:
        raise UserError(f"{shown(name)}: command not found; {_advice(name)}", NOT_FOUND)
    if os.path.isdir(path):
        raise UserError(f"{shown(name)} is a directory; name a program", NOT_EXECUTABLE)
    if not os.access(path, os.X_OK):
        raise UserError(
            f"{shown(name)} is not executable; use chmod +x, or name its interpreter", NOT_EXECUTABLE
        )
    if os.path.isfile(path) and _lacks_its_interpreter(_first_line(path)):
        raise _missing_interpreter(path)
    return path


def _lacks_its_interpreter(line: bytes) -> bool:
    """Return whether a #! line names a missing program. The kernel takes a CR for part of the last word."""
    if not (match := re.fullmatch(rb"#![ \t]*(/[^ \t\n\0]+)[ \t]*(.*)\n", line)):
        return False
    interpreter, argument = match.groups()
    is_looked_up = interpreter.endswith(b"/env") and re.fullmatch(rb"[\w.]+\r", argument)
    return bool(is_looked_up) or not os.path.exists(interpreter)


def _missing_interpreter(path: str) -> UserError:
    line = os.fsdecode(_first_line(path))
    interpreter = shown(line[2:].strip(" \n")) if line.startswith("#!") else "its loader"
    fix = "convert its line endings from CRLF" if line.endswith("\r\n") else "install that, or mend the file"
    return UserError(f"{shown(path)} needs {interpreter}, which is missing; {fix}", NOT_FOUND)


def _advice(name: str) -> str:
    if re.match(r"[A-Za-z_]\w*=", name):
        return "put variables before `elbowroom`, or `env` before them"
    if re.search(r"\s", name):
        return "leave out the quotes round the command, or give it to `bash -c`"
    if "/" not in name and os.path.isfile(name):
        return "write ./ before it, or name its interpreter"
    return "check the path" if "/" in name else "check its spelling, and PATH"


def execute(path: str, argv: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    try:
        try:
            os.execve(path, list(argv), environ)
        except OSError as error:
            if error.errno != errno.ENOEXEC or b"\0" in _first_line(path):
                raise
            os.execve("/bin/sh", ["sh", path, *argv[1:]], environ)  # a script with no #! line
    except FileNotFoundError:
        if not os.path.exists(path):
            raise UserError(f"{shown(path)} has gone since the job was queued", NOT_FOUND) from None
        raise _missing_interpreter(path) from None
    except OSError as error:
        raise UserError(f"cannot execute {shown(path)}: {error.strerror}", NOT_EXECUTABLE) from None


def texts(argv: Sequence[str]) -> list[str]:
    """Return a command's text, and that of each small file that it names, which may be a script."""
    found = [" ".join(argv)]
    for word in re.split(r"[\s;&|()'\"]+", found[0])[:_MOST_WORDS]:
        with contextlib.suppress(OSError):
            if os.path.isfile(word) and os.path.getsize(word) <= _MOST_SCRIPT_BYTES:
                with open(word, errors="replace") as script:
                    found.append(script.read(_MOST_SCRIPT_BYTES))
    return found


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(256)
    except OSError:
        return b""

"""Which start-up files get a line, and how it is added to their text and taken out again. No file is written.

Every line of ours ends in a mark, by which it is found again wherever the user has moved it.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from elbowroom._enable import scripts
from elbowroom._platform import activation

MARK = "# added by `elbowroom enable`"
_WITH_NEWLINE = ", with the newline before it"  # where the file's last line had none, or was continued
_WITH_FILE = ", with this file"  # so that this is known even if the manifest is lost
_READS_XSESSIONRC = "/etc/X11/Xsession.d/40x11-common_xsessionrc"
_OURS = re.compile(
    rf"^[^\n]*{re.escape(MARK)}(?:({_WITH_NEWLINE})|({_WITH_FILE}))?\r?(?:\n|\Z)".encode(), re.M
)


class Dotfile(NamedTuple):
    path: Path
    last: str  # a line for its end, which comes after whatever the user does to LD_LIBRARY_PATH
    first: str = ""  # a line for its beginning
    is_wanted: bool = True  # otherwise it is listed only to be cleaned


def candidates(environ: Mapping[str, str]) -> list[Dotfile]:
    """Return every file that `enable` could change."""
    home, base = activation.home(environ), activation.folder(environ)
    config = activation.xdg_folder(environ, "XDG_CONFIG_HOME", ".config")
    zsh, fish = Path(environ.get("ZDOTDIR") or home).absolute(), config / "fish"
    sh_script, x_script, fish_script = (
        _from_home(base / name, home) for name in (scripts.SH, scripts.XSESSION, scripts.FISH)
    )
    line, x_line = (f"if [ -r {script} ]; then . {script}; fi" for script in (sh_script, x_script))
    fish_line = f"if test -r {fish_script}; source {fish_script}; end"

    def has(program: str, *paths: Path) -> bool:
        return any(map(os.path.lexists, paths)) or bool(shutil.which(program, path=environ.get("PATH")))

    def if_there(path: Path, text: str) -> Dotfile:  # to create one would hide another, or a first-run menu
        return Dotfile(path, text, is_wanted=os.path.lexists(path))

    return [
        Dotfile(home / ".profile", line),
        if_there(home / ".bash_profile", line),
        if_there(home / ".bash_login", line),
        # Most return early for a command over ssh, which is how VS Code starts its server.
        Dotfile(home / ".bashrc", line, first=f"case $- in *i*) ;; *) {line} ;; esac"),
        Dotfile(zsh / ".zshenv", line, is_wanted=has("zsh", zsh / ".zshenv", zsh / ".zshrc")),
        if_there(zsh / ".zprofile", line),
        if_there(zsh / ".zshrc", line),
        if_there(zsh / ".zlogin", line),
        Dotfile(fish / "conf.d/elbowroom.fish", fish_line, is_wanted=has("fish", fish)),
        if_there(fish / "config.fish", fish_line),
        Dotfile(home / ".xsessionrc", x_line, is_wanted=os.path.exists(_READS_XSESSIONRC)),
    ]


def _from_home(path: Path, home: Path) -> str:
    """Return a word for sh and fish. Where it can, it says $HOME, since dotfiles travel."""
    if path.is_relative_to(home) and re.fullmatch(r"[\w./-]+", inner := str(path.relative_to(home))):
        return f'"$HOME/{inner}"'
    return shlex.quote(str(path))


def added(text: bytes | None, dotfile: Dotfile) -> bytes:
    """Return the text with our lines, which stay where they are if it has them already. None is no file."""
    first, last = (os.fsencode(f"{line} {MARK}") if line else b"" for line in (dotfile.first, dotfile.last))
    if text is None:
        text, last = b"", last + _WITH_FILE.encode()
    if all(line in text for line in (first, last)):
        return text
    text = removed(text)
    would_join = bool(text) and (not text.endswith(b"\n") or text.endswith(b"\\\n"))
    ending = b"\n" + last + _WITH_NEWLINE.encode() if would_join else last
    return (first and first + b"\n") + text + ending + b"\n"


def is_created(text: bytes) -> bool:
    """Return whether our lines say that the file was made for them."""
    return any(each[2] for each in _OURS.finditer(text))


def removed(text: bytes) -> bytes:
    """Return the text without our lines."""
    ends_with_newline_of_ours = any(each[1] and each.end() == len(text) for each in _OURS.finditer(text))
    text = _OURS.sub(b"", text)
    return text.removesuffix(b"\n") if ends_with_newline_of_ours else text

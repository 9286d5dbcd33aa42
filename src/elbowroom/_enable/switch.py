"""Turns it on and off. Each function yields a sentence for each change that it makes."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from elbowroom._base.errors import UserError
from elbowroom._cuda import simulator
from elbowroom._enable import dotfiles, folder, manifest, scripts, servers, user_files
from elbowroom._enable.dotfiles import Dotfile
from elbowroom._platform import activation, native, paths


def enable(environ: Mapping[str, str]) -> Iterator[str]:
    base = activation.folder(environ)
    wanted = [each for each in dotfiles.candidates(environ) if each.is_wanted]
    with _refusing("enable"):
        _refuse_read_only([each for each in wanted if _lacks_lines(each)])
        is_new = not base.exists()
        known = folder.fill(environ)
        if is_new:
            yield f"created {base}/"

        def put(path: Path, before: bytes | None, after: bytes) -> Iterator[str]:
            # Recorded first, so that `disable` can undo an `enable` that was cut short.
            known.changed += {str(path)} - {*known.changed}
            known.created += [str(path)] if before is None else []
            known.save(base)
            if after != before:
                user_files.make_parents(path)
                user_files.write(path, after)
                yield f"{'created' if before is None else 'changed'} {_named(path)}"

        for dotfile in wanted:
            text = user_files.read(dotfile.path)
            yield from put(dotfile.path, text, dotfiles.added(text, dotfile))
        has_systemd = shutil.which("systemctl", path=environ.get("PATH"))
        for path, text in _for_systemd(environ).items() if has_systemd else ():
            if (before := user_files.read(path)) != text and not user_files.is_writable(path):
                yield f"left out systemd's user units, since {path} cannot be written"
                break
            yield from put(path, before, text)
    yield from servers.update(environ, lambda theirs: scripts.activating(base, theirs))


def disable(environ: Mapping[str, str]) -> Iterator[str]:
    """Undo all that can be undone, and then raise if anything is left."""
    base = activation.folder(environ)
    known, stuck = manifest.read(base), []
    usual = [*(each.path for each in dotfiles.candidates(environ)), *_for_systemd(environ)]
    files = dict.fromkeys([*map(Path, known.changed), *usual])
    for path in files:
        try:
            yield from _clean(path, was_created=str(path) in known.created)
        except OSError as error:
            stuck.append(f"{_named(path)} ({error.strerror})")
    yield from servers.update(environ, scripts.deactivating)
    with _refusing("disable"):
        if base.exists():
            shutil.rmtree(base)
            yield f"removed {base}/"
    user_files.remove_parents([base, *files])
    if stuck:
        raise UserError(
            f"it is off, but {', '.join(stuck)} could not be changed; delete the lines that are marked"
            f' "{dotfiles.MARK}" yourself, or leave them, since they now do nothing'
        )


def for_one_shell(environ: Mapping[str, str], simulated_gpus: Sequence[int]) -> scripts.Changes:
    """Return the variables that turn it on in a shell with that environment. No start-up file is changed."""
    if native.JOB_VARIABLE in environ:
        return {}
    changes: dict[str, str] = {}
    with _refusing("enable"):
        folder.fill(environ)
    if simulated_gpus:
        (places := paths.find(environ, simulated_gpus)).create()
        changes = simulator.environment(simulated_gpus, Path(places.runtime))
        changes["LD_LIBRARY_PATH"] = environ.get("LD_LIBRARY_PATH", "")
        native.prepend(changes, "LD_LIBRARY_PATH", str(simulator.libraries()))
    result = changes | scripts.activating(activation.folder(environ), {**environ, **changes})
    if not scripts.links_in({**environ, **result}):
        raise UserError(
            "this machine has no CUDA driver; see `elbowroom doctor`, or set ELBOWROOM_SIMULATE=8G"
        )
    return result


def _for_systemd(environ: Mapping[str, str]) -> dict[Path, bytes]:
    units = activation.xdg_folder(environ, "XDG_CONFIG_HOME", ".config") / "systemd/user"
    texts = scripts.for_systemd(activation.folder(environ))
    return {units / name: os.fsencode(text) for name, text in texts.items()}


def _lacks_lines(dotfile: Dotfile) -> bool:
    text = user_files.read(dotfile.path) or b""
    return dotfiles.added(text, dotfile) != text


def _refuse_read_only(wanted: list[Dotfile]) -> None:
    fixes = [
        f"{_named(each.path)}"
        + (f" must begin with `{each.first} {dotfiles.MARK}` and" if each.first else " must")
        + f" end with `{each.last} {dotfiles.MARK}`"
        for each in wanted
        if not user_files.is_writable(each.path)
    ]
    if fixes:
        raise UserError(
            "a start-up file is read-only, so nothing has been changed. Make it writable, or add our line"
            f" where it is managed, and run `elbowroom enable` again: {'; '.join(fixes)}"
        )


def _clean(path: Path, *, was_created: bool) -> Iterator[str]:
    if not path.is_file():
        return
    text = path.read_bytes()
    rest = b"" if text.startswith(scripts.WHOLLY_OURS.encode()) else dotfiles.removed(text)
    if rest == text:
        return
    if not user_files.is_writable(path):
        raise PermissionError(0, "it is read-only")
    is_ours = was_created or dotfiles.is_created(text) or "elbowroom" in path.name
    if not rest and is_ours and not path.is_symlink():
        path.unlink()
        yield f"removed {path}"
    else:
        user_files.write(path, rest)
        yield f"restored {_named(path)}"


def _named(path: Path) -> str:
    return f"{path} (a link to {os.path.realpath(path)})" if path.is_symlink() else str(path)


@contextlib.contextmanager
def _refusing(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = error.filename2 or error.filename or "a file"
        raise UserError(
            f"cannot change {what}: {error.strerror}; mend that, and run `elbowroom {verb}` again"
        ) from None

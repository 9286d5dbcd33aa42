"""Loads settings from flags, then variables, then the user's file, then the machine's."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._base.suggestions import field_name, nearest, shown, suggestion
from elbowroom._base.units import parse_duration, parse_gpus, parse_size
from elbowroom._config.options import TABLE, Options, RawValues, Syntax, check, flag, parse, with_values

MACHINE_FILE = "/etc/elbowroom/config.toml"
_MAX_FILE_BYTES = 1 << 20
_PREFIX = "ELBOWROOM_"
_OTHER_VARIABLES = ("ELBOWROOM_HOME", "ELBOWROOM_NO_TRACING", "ELBOWROOM_WERROR")  # the last is the build's
_TYPO_LIKENESS = 0.75


class Settings(NamedTuple):
    options: Options
    capacity_bytes: int | None
    simulated_gpus: tuple[int, ...]
    origins: Mapping[str, str]  # where each value was written, by field name
    keep_seconds: float = 30 * 86400.0  # for which an ended job is kept, unless it has a time of its own

    def origins_of(self, options: Iterable[str], overridden: Collection[str] = ()) -> str:
        """Return what to add to an error about those options: where each was set, unless by its flag."""
        return "".join(
            f" ({flag(name)} comes from {self.origins[name]})"
            for name in options
            if name not in overridden and self.origins.get(name, flag(name)) != flag(name)
        )


def _parse_capacity(text: str) -> int:
    size = parse_size(text)
    if size.fraction:
        raise UserError(f"{shown(text)} is a share, not a GPU's size; write it like 24G")
    return size.bytes


def _parse_keep(text: str) -> float:
    if text.strip().lower() == "never":
        raise UserError("'never' could mean never keep, or never remove; give a time, like 3650d")
    if (seconds := parse_duration(text, of_days=True)) < 1:
        raise UserError(
            f"{shown(text)} would remove a job before anyone could see how it ended; give a time, like 7d"
        )
    return seconds


# The governor's own settings, which have no flags, each with its field of `Settings`.
_OF_THE_GOVERNOR = {
    "capacity": ("capacity_bytes", Syntax("SIZE", _parse_capacity)),
    "simulate": ("simulated_gpus", Syntax("GPUS", parse_gpus, is_list=True)),
    "keep": ("keep_seconds", Syntax("TIME", _parse_keep)),
}
_SYNTAX = {name: option.syntax for name, option in TABLE.items()}
_SYNTAX |= {name: syntax for name, (_, syntax) in _OF_THE_GOVERNOR.items()}
VARIABLES = {name: _PREFIX + name.upper() for name in _SYNTAX}
DEFAULTS = Settings(Options(), None, (), {})


def load(flags: RawValues, environ: Mapping[str, str], names: Collection[str] = VARIABLES) -> Settings:
    """Combine every source, and check the result. `flags` holds only those given, by field name.

    Of the files and variables, only the settings in `names` are read.
    """
    settings = DEFAULTS
    for path in (MACHINE_FILE, _user_file(environ)):
        settings = _with_file(settings, path, names)
    variables = {name: value for name in names if (value := environ.get(VARIABLES[name], "")).strip()}
    kept_seconds = settings.keep_seconds
    settings = _with(settings, variables, VARIABLES.__getitem__)
    # A governor gets the settings of whichever command starts it, and applies this one to every other's jobs.
    settings = settings._replace(keep_seconds=max(kept_seconds, settings.keep_seconds))
    settings = _with(settings, flags, flag)
    try:
        check(settings.options)
    except UserError as error:
        raise UserError(f"{error}{settings.origins_of(error.options)}") from None
    return settings


def for_governor(environ: Mapping[str, str]) -> Settings:
    """Return the settings that a governor is started with, however bad the options of jobs are."""
    return load({}, environ, _OF_THE_GOVERNOR)


def for_guard(environ: Mapping[str, str]) -> Settings:
    """Return the settings or, after a bad one, only which GPUs are meant. The governor names the bad one."""
    for names in (VARIABLES, ["simulate"]):
        with contextlib.suppress(UserError):
            return load({}, environ, names)
    simulate = environ.get(VARIABLES["simulate"], "").strip()  # a file cannot be read
    return _with(DEFAULTS, {"simulate": simulate} if simulate else {}, VARIABLES.__getitem__)


def own_keep_seconds(environ: Mapping[str, str]) -> float | None:
    """Return how long the jobs that are submitted from that environment are kept, if it says."""
    text = environ.get(VARIABLES["keep"], "")
    return _parse_keep(text) if text.strip() else None


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """Return the ELBOWROOM_ variables that are not settings. A probable typo for a setting is refused."""
    known = (*VARIABLES.values(), *_OTHER_VARIABLES)
    found = [key for key, value in environ.items() if key.startswith(_PREFIX) and key not in known and value]
    names = [key.removeprefix(_PREFIX) for key in known]
    for key in found:
        if meant := nearest(key.removeprefix(_PREFIX).upper(), names, _TYPO_LIKENESS):
            raise UserError(f"{shown(key)} is not a setting; did you mean {_PREFIX}{meant}?")
    return found


def _with(settings: Settings, values: RawValues, origin: Callable[[str], str]) -> Settings:
    """Return `settings` with one source's values parsed over them."""
    changes: dict[str, Any] = {
        field: parse(syntax, values[name], origin(name))
        for name, (field, syntax) in _OF_THE_GOVERNOR.items()
        if name in values
    }
    of_jobs = {name: value for name, value in values.items() if name in TABLE}
    origins = {**settings.origins, **{name: origin(name) for name in of_jobs}}
    return settings._replace(
        options=with_values(settings.options, of_jobs, origin), origins=origins, **changes
    )


def _user_file(environ: Mapping[str, str]) -> str:
    if home := environ.get("ELBOWROOM_HOME"):
        return os.path.join(os.path.expanduser(home), "config.toml")
    from platformdirs import user_config_dir

    return os.path.join(user_config_dir("elbowroom"), "config.toml")


def _with_file(settings: Settings, path: str, names: Collection[str]) -> Settings:
    keys: dict[str, str] = {}
    values: dict[str, str] = {}
    for key, value in _read_toml(path).items():
        name = field_name(key)
        if isinstance(value, dict):
            raise UserError(f"{path}: {shown(key)} is a table; write settings at the top, with no [heading]")
        if name not in VARIABLES:
            raise UserError(f"{path}: {shown(key)} is not a setting; {suggestion(name, VARIABLES)}")
        if name in keys:
            raise UserError(f"{path}: {shown(keys[name])} and {shown(key)} are the same setting; keep one")
        keys[name] = key
        if name not in names:
            continue
        if isinstance(value, list) and not _SYNTAX[name].is_list:
            raise UserError(f"{path}: {key}: {shown(value)} is a list; give one value")
        values[name] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return _with(settings, values, lambda name: f"{path}: {keys[name]}")


def _read_toml(path: str) -> dict[str, object]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        # Under `sudo -u` and in containers, HOME often names a directory that we may not even enter.
        if not os.path.lexists(path):
            return {}
        raise UserError(
            f"cannot read {path}: {error.strerror}; make it a readable file, or remove it"
        ) from None
    if len(data) > _MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MiB, so it cannot be settings; replace or remove it")

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(
            io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
        )
    except (ValueError, RecursionError) as error:
        raise UserError(
            f'{path} is not valid TOML: {error}; write each setting like max-wait = "10m"'
        ) from None

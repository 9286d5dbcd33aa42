"""Tells a script from a list of jobs: in a script, a line depends on the shell that ran those above it.

docs/job-files.md states the rules.
"""

import os
import re
import shlex
from collections.abc import Collection
from typing import NamedTuple

from elbowroom._base.suggestions import shown
from elbowroom._config.shell import commands, shell_state
from elbowroom._config.shell.shell_state import Change, Command
from elbowroom._config.shell.syntax import Scanner

# Neither of these is the work for which a `cd` before it was written.
_PRINTING = (
    ": [ [[ cat date die echo env false grep head hostname ls nvidia-smi printenv printf pwd sleep tail test "
    "true type wc which"
)
_PREPARING = "chmod cp curl git ln mkdir module mv pip pip3 rm rsync tar tee unzip wait wget"
_DELETING = "rm rmdir mv"
_ON_FILES = f"{_DELETING} chmod cp find git gzip ln mkdir rsync tar unzip"
_SET_FOR_EVERY_LINE = re.compile(
    r"BASH\w*|CUDA_VISIBLE_DEVICES|E?UID|HOSTNAME|PIPESTATUS|PPID|PWD|RANDOM|SECONDS|NF"
)
_ASKING = re.compile(r"\S+ (?:--version|-V)|conda (?!run).*")
_SCHEDULER_DIRECTIVE = re.compile(r"#(?:SBATCH|PBS|BSUB|\$)\s+-")
_ARITHMETIC_ASSIGNMENT = re.compile(r"\(\(\s*(\w+)\s*=(?!=)")
_COLLECTS_PIDS = re.compile(r"\w+(?:\[.*\])?\+?=(?:\$!|\((?:\$!)?\))")
_REACHED_BY_NAME = ("variable", "function")  # such changes matter only to a line that names them
_DESCENT = Change("directory", "down")  # what a later `cd ..` or `cd -` would come back from


class _Origin(NamedTuple):
    """The command that made a change, and its line."""

    number: int
    text: str

    def __str__(self) -> str:
        return f"{shown(self.text)} on line {self.number}"


class Dependencies:
    """Follows a file's lines, and says which would run differently in a shell of its own."""

    def __init__(self, environment: Collection[str]) -> None:
        self.shell = "bash"  # the command that runs the file as its #! line asks
        self._environment = environment
        self._has_shebang = False
        self._for_all: _Origin | None = None  # a change that only later lines can have been meant to use
        self._to_repeat: set[Change] = set()  # changes that each later line has to make for itself
        self._made: dict[Change, _Origin] = {}
        self._foreground: tuple[str, int] | None = None  # the latest program since a `wait`, and its line

    def take_comment(self, number: int, comment: str) -> str | None:
        """Return why a comment makes the file a script, if it does."""
        if _SCHEDULER_DIRECTIVE.match(comment):
            return f"{shown(comment)} has no effect here or under bash: only the cluster's scheduler reads it"
        if number == 1 and (shebang := re.match(r"#!.*?\b(\w*sh)(?!\S)((?:\s+-+\w.*)?)", comment)):
            self._has_shebang = True
            name, options = shebang[1], shebang[2].split()
            self.shell = shlex.join(["bash" if name == "sh" else name, *options])
            if options:
                return f"the options of {shown(comment)} would not reach the lines below"
        return None

    def take_wait(self) -> None:
        self._foreground = None

    def take_refused(self, number: int, text: str) -> None:
        """Note the changes in text that will not run, since the lines below it may still want them."""
        for command in shell_state.parse(text):
            for change in self._changes(command):
                origin = self._made[_subject(change)] = _Origin(number, " ".join(command.words))
                if change.kind not in _REACHED_BY_NAME:
                    self._for_all = origin

    def take_job(self, number: int, line: str) -> str | None:
        """Return why a line cannot be a job of its own, if it cannot."""
        executed = [command for command in shell_state.parse(line) if not command.in_function]
        if _only_sets_up(executed):
            return f"{shown(line)} would not reach the lines below, since each has a shell of its own"
        if origin := self._needed_by(line, executed):
            return f"{origin} would not reach this line, since each has a shell of its own"
        if parameter := self._parameter_of_script(line, executed):
            return f"{parameter} would not be what it is in a script, since each line has its own shell"
        if self._has_shebang and (fault := self._check_order(number, line, executed)):
            return fault
        self._note_changes(number, executed)
        for name in _ARITHMETIC_ASSIGNMENT.findall(line):
            self._made[Change("variable", name)] = _Origin(number, line)
        return None

    def _changes(self, command: Command) -> list[Change]:
        """Return a command's changes. Setting a variable that is in the environment exports it."""
        return [
            Change("export", name) if kind == "variable" and name in self._environment else Change(kind, name)
            for kind, name in shell_state.changes_of(command)
        ]

    def _needed_by(self, line: str, executed: list[Command]) -> _Origin | None:
        """Return an earlier change that the line needs and does not make for itself."""
        if self._for_all or not self._made:
            return self._for_all
        own = {Change("variable", name) for name in shell_state.variables_set(line)}
        used = {Change("variable", name) for name in shell_state.variables_read(line)}
        used.update(Change("function", command.argv[0]) for command in executed if command.argv)
        if _handles_files_here(executed):
            used.add(Change("directory", ""))
        if any(self._is_unset(name) for kind, name in used - own if kind == "variable"):
            used.update(
                subject for subject in self._made if subject.kind == "source" and not _sources(executed)
            )
        for command in executed:
            if _is_work(command):
                break
            for change in shell_state.changes_of(command):
                is_first_cd = change.kind == "directory" and _subject(change) not in own
                if is_first_cd and _goes_up(change):
                    used.add(_DESCENT)
                own.add(_subject(change))
        needed = (self._to_repeat | (used & self._made.keys())) - own
        return min((self._made[subject] for subject in needed), default=None)

    def _is_unset(self, variable: str) -> bool:
        return variable not in self._environment and not _SET_FOR_EVERY_LINE.fullmatch(variable)

    def _parameter_of_script(self, line: str, executed: list[Command]) -> str | None:
        """Return a parameter that the line expands, and that a line above it or the script's name sets."""
        if not re.search(r"\$\{?[?!0B]", line):
            return None
        scanner = Scanner()
        unquoted = "".join(
            piece for kind, piece in scanner.scan(line) if kind != "comment" and "'" not in scanner.open
        )
        if executed and "$?" in " ".join(executed[0].words) and re.match(r"[^(`]*\$\?", unquoted):
            return "$?"
        if "$!" in unquoted and not (re.search(r"(?<![&>])&(?![&>])", unquoted) or _collects_pids(executed)):
            return "$!"
        return "$0" if self._has_shebang and re.search(r"\$\{?(?:0|BASH_SOURCE)", unquoted) else None

    def _check_order(self, number: int, line: str, executed: list[Command]) -> str | None:
        """Return why the line must follow an earlier one, if it must. Runs of one program may overlap."""
        steps = [each for each in executed if not (_only_prints(each) or shell_state.changes_of(each))]
        if not steps:
            return None
        name = f"{commands.short_name(['bash', '-c', line])} {commands.subcommand(line)}".rstrip()
        if self._foreground and self._foreground[0] != name:
            earlier, at = self._foreground
            return (
                f"{name} would start before {earlier} on line {at} has ended, unlike in a script"
                " (a `wait` line between them keeps the order, and a `&` lets them overlap)"
            )
        if not all(command.in_background for command in steps):
            self._foreground = name, number
        return None

    def _note_changes(self, number: int, executed: list[Command]) -> None:
        lasting: list[tuple[Change, int]] = []
        for at, command in enumerate(executed):
            if command.in_subshell:
                continue
            if undone := [each for each in lasting if shell_state.undoes(command, each[0])]:
                lasting.remove(undone[-1])
            else:
                lasting += [(change, at) for change in self._changes(command)]
            if self._has_shebang and command.argv[:1] == ["exec"]:
                lasting.append((Change("exit", "exec"), at))
        last_work = max((at for at, command in enumerate(executed) if _is_work(command)), default=-1)
        last_other = max((at for at, each in enumerate(executed) if not self._changes(each)), default=-1)
        for change, at in lasting:
            command = executed[at]
            origin = _Origin(number, " ".join(command.words))
            if change.kind == "exit":
                is_guard = at > last_work and not command.in_loop and (command.is_conditional or at == 0)
                self._for_all = origin if is_guard or self._has_shebang else self._for_all
                continue
            self._made[_subject(change)] = origin
            if change.kind == "directory" and not _goes_up(change):
                self._made[_DESCENT] = origin
            if change.kind in _REACHED_BY_NAME:
                continue
            if at > last_other:
                self._for_all = origin
            elif at > last_work or self._has_shebang or any(each.in_background for each in executed):
                self._to_repeat.add(_subject(change))


def _subject(change: Change) -> Change:
    """Return what is changed, whatever it is changed to."""
    if change.kind == "directory":
        return Change("directory", "")
    return Change("variable", change.name) if change.kind == "export" else change


def _goes_up(change: Change) -> bool:
    return change.name.split(os.sep)[0] in ("..", "-")


def _sources(executed: list[Command]) -> bool:
    return any(change.kind == "source" for command in executed for change in shell_state.changes_of(command))


def _handles_files_here(executed: list[Command]) -> bool:
    """Return whether a line has no `cd`, and deletes files by relative paths or only handles such files."""
    if any(change.kind == "directory" for each in executed for change in shell_state.changes_of(each)):
        return False
    programs = [each.argv for each in executed if each.argv and not _only_prints(each)]
    names = (_ON_FILES if all(argv[0] in _ON_FILES.split() for argv in programs) else _DELETING).split()
    return any(word[:1] not in "-/~" for name, *words in programs if name in names for word in words)


def _only_prints(command: Command) -> bool:
    return not command.writes_file and " ".join(command.argv[:1]) in _PRINTING.split()


def _is_work(command: Command) -> bool:
    prepares = " ".join(command.argv[:1]) in _PREPARING.split() or _ASKING.fullmatch(" ".join(command.argv))
    return not (prepares or _only_prints(command) or shell_state.changes_of(command))


def _only_sets_up(executed: list[Command]) -> bool:
    """Return whether a line does nothing but change its shell. A file that it sources may do work too."""
    changes = [[] if command.in_subshell else shell_state.changes_of(command) for command in executed]
    kinds = {change.kind for each in changes for change in each}
    return all(changes) and bool(kinds - {"exit"}) and "source" not in kinds and not _collects_pids(executed)


def _collects_pids(executed: list[Command]) -> bool:
    """Return whether a line only keeps pids, as for a `wait` line, which needs none."""
    return all(_COLLECTS_PIDS.fullmatch(word) for command in executed for word in command.words)

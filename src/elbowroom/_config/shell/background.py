"""Handles the `&` and `wait` of lines that were written for a shell script."""

import re

from elbowroom._config.shell.syntax import Scanner, simple_commands, split_assignments

# What people write after a `&` when the line's work is all in the background.
_AFTER_THE_WORK = frozenset({":", "date", "disown", "echo", "printf", "sleep", "true"})
_NOTE_THE_PID = "& _elbowroom_pids+=($!);"
# Bash forgets the status of a command that it has disowned, and a plain `wait` returns none.
_PROLOGUE = "disown() { :; }; "
_EPILOGUE = """
_elbowroom_status=$?
for _elbowroom_pid in ${_elbowroom_pids[*]-}; do wait "$_elbowroom_pid" || _elbowroom_status=$?; done
exit "$_elbowroom_status\""""


def is_wait(command: str) -> bool:
    """Return whether a line is a lone `wait`, which can only mean the lines above it."""
    return command.startswith("wait") and [words[0] for words in simple_commands(command)] == ["wait"]


def awaited(command: str) -> str:
    """Return a line rewritten to wait for its background work, and to fail if that does.

    A line that goes on with other work is left as it is: its background may hold a server that never ends.
    """
    parts = [""]
    scanner = Scanner()
    for kind, piece in scanner.scan(command) if "&" in command else ():
        if (kind, piece) == ("operator", "&") and not scanner.open and not _means_something_else(parts[-1]):
            parts.append("")
        elif kind != "comment":
            parts[-1] += piece
    after = [split_assignments(words)[1] for words in simple_commands(parts[-1])]
    if len(parts) == 1 or not _AFTER_THE_WORK.issuperset(words[0] for words in after if words):
        return command
    # One command is simply run in the foreground, where Ctrl-C reaches it too.
    if len(parts) == 2 and re.fullmatch(r"[\s)}]*", parts[1]):
        return ";".join(parts) if parts[1].strip() else parts[0].rstrip()
    return _PROLOGUE + _NOTE_THE_PID.join(parts) + _EPILOGUE


def _means_something_else(before: str) -> bool:
    """Return whether a `&` after that text is part of a case's `;&`, or of arithmetic."""
    return before.endswith(";") or before.count("((") > before.count("))")

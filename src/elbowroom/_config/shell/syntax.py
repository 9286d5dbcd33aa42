"""Just enough of bash's grammar to see where a command ends and what its words are.

Nothing is expanded or run: `$HOME` and `$(date)` stay in their words as written.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

_JOIN = r"(?P<join>\\\n)"
_EXPANSIONS = r"\$\(|\$\{|`"
_CODE = (
    rf"""{_JOIN}|(?P<escape>\\.)|(?P<open>{_EXPANSIONS}|[<>]\(|\$'|'|")|(?P<space>[ \t]+)"""
    r"|(?P<redirect>&>>?|<<<|[<>]&|>>|<<|>\||<>|[<>])|(?P<operator>&&|\|\||\|&|[;&|()\n])"
)
# What has a meaning inside each kind of opening. Anything else is text.
_SYNTAX = {
    "": _CODE,
    "$(": r"(?P<close>\))|(?P<nest>\()|" + _CODE,
    "${": rf"""{_JOIN}|(?P<escape>\\.)|(?P<close>\}})|(?P<open>{_EXPANSIONS}|")""",
    "`": rf"{_JOIN}|(?P<escape>\\.)|(?P<close>`)",
    '"': rf"""{_JOIN}|(?P<escape>\\[$`"\\])|(?P<close>")|(?P<open>{_EXPANSIONS})""",
    "'": r"(?P<close>')",
    "$'": r"(?P<escape>\\.)|(?P<close>')",
}
_QUOTES = ("'", '"', "$'")
BEFORE_A_COMMAND = frozenset({"!", "{", "time", "if", "then", "elif", "else", "while", "until", "do"})
_KEYWORDS = BEFORE_A_COMMAND - {"time"} | {"}", "fi", "done"}  # `time` has options, so it counts as a wrapper
CLOSERS = {"if": "fi", "case": "esac", "{": "}", "(": ")"}
CLOSERS |= dict.fromkeys(("for", "select", "while", "until"), "done")


@cache
def _pattern(inside: str) -> re.Pattern[str]:
    return re.compile(_SYNTAX[inside] + r"|(?P<text>[\w./=-]+|.)", re.DOTALL)


class Scanner:
    """Cuts a command into pieces, and remembers from one line to the next what is still open."""

    def __init__(self) -> None:
        self.open: list[str] = []
        self._in_word = False

    def scan(self, text: str) -> Iterator[tuple[str, str]]:
        """Yield each piece's kind and source. The kinds are the groups in `_SYNTAX`, `text` and `comment`."""
        at = 0
        while at < len(text):
            inside = self.open[-1] if self.open else ""
            if text[at] == "#" and inside in ("", "$(") and not self._in_word:
                end = text.find("\n", at)
                kind, piece = "comment", text[at:end] if end >= 0 else text[at:]
            else:
                match = _pattern(inside).match(text, at)
                assert match and match.lastgroup
                kind, piece = match.lastgroup, match[0]
            at += len(piece)
            if kind in ("open", "nest"):
                self.open.append("$(" if piece.endswith("(") else piece)
            elif kind == "close":
                self.open.pop()
            if kind != "join":
                self._in_word = kind in ("text", "escape", "close")
            yield kind, piece


def simple_commands(line: str) -> list[list[str]]:
    """Return the words of each command in a line, without quotes, redirections or keywords."""
    commands: list[list[str]] = [[]]
    redirected = False
    for kind, token in tokens(line):
        if kind == "operator":
            commands.append([])
        elif kind == "word" and not redirected and (commands[-1] or token not in _KEYWORDS):
            commands[-1].append(token)
        redirected = kind == "redirect"
    return [words for words in commands if words]


def split_assignments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Separate a command's leading `NAME=value` words from the rest."""
    assignments: dict[str, str] = {}
    for at, word in enumerate(words):
        name, equals, value = word.partition("=")
        if not (equals and name.isidentifier()):
            return assignments, words[at:]
        assignments[name] = value
    return assignments, []


@lru_cache(maxsize=4)  # several things are asked of each line of a batch
def tokens(line: str) -> tuple[tuple[str, str], ...]:
    """Return each `word`, without its quotes, and each `operator` and `redirect`."""
    return tuple(_tokens(line))


def _tokens(line: str) -> Iterator[tuple[str, str]]:
    scanner = Scanner()
    word: list[str] = []
    expansions = 0
    inside = ""
    for kind, piece in scanner.scan(line + "\n"):
        before, inside = inside, scanner.open[-1] if scanner.open else ""
        if kind in ("open", "nest") and inside not in _QUOTES:
            expansions += 1
        if kind in ("join", "comment"):
            continue
        if expansions or kind == "text":
            word.append(piece)
        elif kind in ("escape", "open", "close"):
            word.append(piece[1:] if kind == "escape" else "")
        else:
            is_descriptor = kind == "redirect" and len(word) == 1 and word[0].isdigit()
            if word and not is_descriptor:
                yield "word", "".join(word)
            word = []
            if kind != "space":
                yield kind, piece
        if kind == "close" and before not in _QUOTES:
            expansions -= 1
    if word:
        yield "word", "".join(word).removesuffix("\n")


def variables_read(text: str) -> set[str]:
    """Return the variables that shell text expands, also in quotes, where a nested shell may expand them."""
    names = re.findall(r"\$(?:\{[#!]?)?([A-Za-z_]\w*)", text)
    for arithmetic in re.findall(r"\(\(([^()]*)", text):
        names += re.findall(r"\b[A-Za-z_]\w*", arithmetic)
    return set(names)


def variables_set(text: str) -> set[str]:
    """Return the variables to which shell text gives a value, for itself or for one of its commands."""
    names = re.findall(r"(?<![\w$.{-])([A-Za-z_]\w*)(?:=|\s*=\s*\d+\s*;)", text)
    for listed in re.findall(r"\b(?:for|select|read|mapfile|readarray|unset|printf -v)\s([\w\s-]+)", text):
        names += listed.partition(" in ")[0].split()
    return set(names)

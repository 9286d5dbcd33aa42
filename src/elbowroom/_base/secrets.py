"""Finds secrets, and hides them in text that Elbowroom shows. docs/secrets.md sums up the rules."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from elbowroom._injected.helper import is_named_as_secret, is_secret

HIDDEN = "***"
_SHORTEST_VALUE = 6  # a shorter one is hidden beside its name only: elsewhere it would be found by chance
_JUDGED_CHARACTERS = 200  # of a value, or `A=B=C=...` would take quadratic time
_JOINED_QUOTE = "'\"'\"'"  # a single quote within a word, as `shlex.join` writes it

# Text without any of these has no `_OPTION`, which is slower to look for.
_CLUE = r"(?i)key|token|secret|pass|pwd|cred|auth|cookie|sig"
_OPTION = (
    r"(?i)(?<![\w.$-])(?P<name>[\w.-]{0,60}?"
    r"(?:key|token|secret|pass(?:word|wd|phrase)?|pwd|credentials?|auth(?:orization)?|cookie|sig(?:nature)?))"
    r"""(?P<separator>=|["']?:[ ]?(?:(?:bearer|basic|token)[ ])?|[ \t]+)"""
)
# A lower-case name is a variable's only where a command begins. Elsewhere it is an option's.
_VARIABLE = (
    r"(?<![\w.$/-])(?P<name>[A-Z_][A-Z0-9_]*"
    r"|(?:^|(?<=[;&|] )|(?<=export )|(?<=env )|(?<=-c '))[A-Za-z]\w*)(?P<separator>=)"
)
# Options whose value is a secret whatever it looks like. `--sort-key` and `--pad-token` are not among them.
_SURE_OPTION = (
    r"(?i)(?!-*(?:use|no|with|ask)[_-])(?:-*token|.*(?:password|passwd|passphrase|secret|authorization"
    r"|(?:api|access|secret|private|license|wandb)[_.-]?key"
    r"|(?:api|access|auth|bearer|refresh|session|hf|hub|gh|github)[_.-]?token))"
)
# Each has the secret as its one group. It is compiled only for a text that has one of the clues beside it.
_FORMS = {
    r"""://[^\s/:@'"]*:([^\s/'"]+)@""": "@",
    r"""://(?=[\w-]*\d)([\w-]{16,})@""": "@",
    r"""\bcurl\b[^\n;|]{0,500}? (?:-u ?|--user[ =])['"]?[^\s:'"]*:([^\s'"]+)""": "curl",
    r"""\bsshpass(?: -[^p\s]\S*)* -p ?('[^'\n]+'|"[^"\n]+"|[^\s'";|&]+)""": "sshpass",
    r"""\b(?:mysql|mariadb)[\w-]* (?:[^\n;|&]{0,500}? )?-p('[^'\n]+'|"[^"\n]+"|[^\s'";|&]+)""": "-p",
    r"\bwandb login (?:--\w+ )*([\w-]{16,})": "wandb",
    r"\b(hf_(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|A[KS]IA[A-Z0-9]{16}\b"
    r"|(?:sk|glpat|xox[abprs])-(?=[\w-]{0,40}[A-Za-z0-9]{16})[\w-]{20,}"
    r"|(?<!-)eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+)": "hf_ gh github_pat_ AKIA ASIA sk- glpat- xox .eyJ",
}
_QUOTED = r"""(?:'[^'\n]*'|"(?:\\.|[^"\\\n])*")"""
# A quote that is followed by a space closes the text around the value, and opens nothing.
_SHELL_WORD = (
    rf"""(?:{_QUOTED}|['"][^\n]*)?"""
    rf"""(?:(?!(?<!['"])['"][\s;&|),]|(?<=['"])[,\]}}])(?:{_QUOTED}|\\.|[^\s'"\\&;|()<>]+))*"""
)
_REST_OF_QUOTE = {"'": r"""(?:'"'"'|[^'\n])*""", '"': r'(?:\\.|[^"\\\n])*'}
_REFERENCE = r"""["\\]*(?:`|\$(?:$|\(|\w|\{\w+\}))|\*\*\*"""
_SWITCHES = ("true", "false", "none", "null", "yes", "no", "0", "1")

_pattern = functools.cache(re.compile)  # most commands never need most of them


class Digest(NamedTuple):
    """Enough to recognise a value in a text, for a reader that does not have the value."""

    replacement: str
    start: str  # its first two characters, which make the search quick
    length: int
    salt: str
    checksum: str

    @classmethod
    def of(cls, value: str, replacement: str) -> Digest:
        salt = os.urandom(8).hex()
        return cls(replacement, value[:2], len(value), salt, _checksum(salt, value))

    def find(self, text: str) -> str | None:
        """Return the value, if the text has it."""
        at = -1
        while (at := text.find(self.start, at + 1)) >= 0:
            if _checksum(self.salt, candidate := text[at : at + self.length]) == self.checksum:
                return candidate
        return None


def _checksum(salt: str, value: str) -> str:
    return hashlib.blake2s((salt + value).encode(errors="replace"), digest_size=4).hexdigest()


class Secrets(NamedTuple):
    """What is known of one job's secrets."""

    values: Mapping[str, str]  # what takes the place of each
    digests: tuple[Digest, ...] = ()

    @classmethod
    def of(cls, environ: Mapping[str, str], command: str = "") -> Secrets:
        written = {
            value: found.replacement
            for found in _written_in(command)
            for value in (found.value, *found.value.split()[:1])  # the rest may be a quoted command
            if len(value) >= _SHORTEST_VALUE
        }
        return cls(written | _in_variables(tuple(environ.items())))

    def hide(self, text: str) -> str:
        """Return the text without the known values, or whatever is written in it as a secret.

        Call it before the text is cut or wrapped, since a part of a value is not recognised.
        """
        values = {value: each.replacement for each in self.digests if (value := each.find(text))}
        values.update(self.values)
        spans = [(found.start, found.end, HIDDEN) for found in _written_in(text)]
        for value, replacement in values.items():
            at = -len(value)
            while (at := text.find(value, at + len(value))) >= 0:
                spans.append((at, at + len(value), replacement))
        pieces, done = [], 0
        for start, end, replacement in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= done:
                pieces += [text[done:start], replacement]
            done = max(done, end)
        return "".join(pieces) + text[done:]


NO_SECRETS = Secrets({})


def hide(text: str) -> str:
    """Return a command or a message without its own secrets, or those of this process's environment."""
    return Secrets.of(os.environ, text).hide(text)


def marked_in(command: str) -> set[str]:
    """Return the values that a command marks as secrets, even those too short to be found elsewhere."""
    return {found.value for found in _written_in(command)}


@functools.lru_cache(maxsize=1)  # it is the same for each line of a batch
def _in_variables(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return each line of a secret value and each password in it, also as `shlex.join` writes them."""
    return {
        form: f"${name}"
        for name, value in variables
        if is_secret(name, value) and not name.startswith("BASH_FUNC_")
        for part in (*value.splitlines(), *(found.value for found in _written_in(value)))
        if len(part.strip()) >= _SHORTEST_VALUE
        for form in (part, part.replace("'", _JOINED_QUOTE))
    }


class _Written(NamedTuple):
    """A secret that the text around it marks as one."""

    start: int
    end: int
    value: str  # without its quotes
    replacement: str = HIDDEN  # for where it appears again


def _written_in(text: str) -> Iterator[_Written]:
    for form, clues in _FORMS.items():
        for match in _pattern(form).finditer(text) if any(map(text.__contains__, clues.split())) else ():
            if not _pattern(_REFERENCE).match(match[1]):
                yield _Written(*match.span(1), match[1].strip("'\""))
    if _pattern(_CLUE).search(text):
        yield from _after_names(_OPTION, _is_secret_option, text)
    if "=" in text:
        yield from _after_names(_VARIABLE, _is_secret_assignment, text)


def _after_names(pattern: str, judge: Callable[[re.Match[str], str], bool], text: str) -> Iterator[_Written]:
    """Yield the value after each name that the pattern finds, if `judge` takes it for a secret."""
    at = 0
    while name := _pattern(pattern).search(text, at):
        at = name.end()
        value = _word_after(name, _JUDGED_CHARACTERS)[1]
        if value and value.partition(" ")[0].lower() not in _SWITCHES and judge(name, value):
            word, value = _word_after(name, len(text))
            at += len(word)
            yield _Written(name.end(), at, value, f"${name['name']}" if pattern == _VARIABLE else HIDDEN)


def _word_after(name: re.Match[str], most: int) -> tuple[str, str]:
    """Return the shell word that follows, as it is written and without its quotes. `$NAME` has no value."""
    before = name.string[max(0, name.start() - 3) : name.start()]
    # In `env 'KEY=a b'` the quote holds one word, and in `sh -c 'KEY=a b'` a whole command.
    is_in_quotes = name["separator"] == "=" and before[-1:] in _REST_OF_QUOTE and before[:2] != "c "
    pattern = _pattern(_REST_OF_QUOTE[before[-1]] if is_in_quotes else _SHELL_WORD)
    match = pattern.match(name.string, name.end(), name.end() + most)
    word = match[0] if match else ""
    is_literal = is_in_quotes and before[-1] == "'" and not word.startswith(HIDDEN)
    if not is_literal and _pattern(_REFERENCE).match(word):
        return word, ""
    return word, word.replace(_JOINED_QUOTE, "'") if is_in_quotes else _unquoted(word)


def _unquoted(word: str) -> str:
    if any(mark in word for mark in "'\"\\"):
        with contextlib.suppress(ValueError):
            word = "".join(shlex.split(word))
    return word.strip("'\"")


def _is_secret_option(name: re.Match[str], value: str) -> bool:
    if name["separator"].isspace() and (name["name"][0] != "-" or value[0] == "-"):
        return False
    is_prose = name["separator"] in (":", ": ") and name["name"].lower() != "authorization"
    if _pattern(_SURE_OPTION).fullmatch(name["name"]) and not is_prose:
        return True
    return bool(_pattern(r"(?=.*\d)(?=.*[A-Za-z])[^/~.\s][^.\s]{7,}").fullmatch(value))


def _is_secret_assignment(name: re.Match[str], value: str) -> bool:
    """Return whether it is one by its name, or looks random. MODEL=meta-llama/Llama-2-7b tells jobs apart."""
    if is_named_as_secret(name["name"], value):
        return True
    runs = _pattern(r"[A-Za-z0-9]{12,}").findall(value.partition(" ")[0])
    return any(4 <= sum(map(str.isdigit, run)) < len(run) for run in runs) and is_secret(name["name"], value)

"""Quotes a user's input in a message, and suggests what a misspelt name may have meant."""

from collections.abc import Collection

from elbowroom._base.secrets import hide

_SHOWN_CHARACTERS = 40


def shown(value: object) -> str:
    """Return a value as it appears in a message: quoted, short, printable and on one line."""
    text = hide(str(value))  # first, since a secret that has been cut is not recognised
    return repr(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def field_name(key: str) -> str:
    """Return the field's name: `Max-Wait` and `--max-wait` both mean `max_wait`."""
    return key.lower().lstrip("-").replace("-", "_")


def nearest(word: str, known: Collection[str], likeness: float = 0.6) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word[:_SHOWN_CHARACTERS], known, n=1, cutoff=likeness)), None)


def suggestion(name: str, known: Collection[str]) -> str:
    """Return what to write instead of a name that is not among the known ones."""
    spellings = [field.replace("_", "-") for field in known]
    meant = nearest(name.replace("_", "-"), spellings)
    return f"did you mean {meant}?" if meant else f"use one of {', '.join(spellings)}"

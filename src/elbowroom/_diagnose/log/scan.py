"""The steps that touch every byte of a log. They use native/scan where that has been built."""

from __future__ import annotations

import ctypes
import functools
import string
from array import array
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int, c_size_t, c_void_p

from elbowroom._base.errors import UserError

# Colour codes end in "m" and erasures in "K". With those letters dropped too, nothing is left of either.
_DROPPED = bytes(set(range(256)) - set(string.ascii_letters.encode())) + b"mMkK"
_LOWER = bytes(0 if byte in _DROPPED else byte for byte in range(256)).lower()
_WORTH_A_CALL_BYTES = 1 << 16


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        from elbowroom._platform import native

        library = ctypes.CDLL(str(native.directory() / "libelbowroom-scan.so"))
    except (ImportError, OSError, UserError):
        return None
    library.scan_translate.argtypes = c_char_p, c_size_t, c_char_p, c_void_p
    library.scan_may_hold.argtypes = c_char_p, c_size_t, c_char_p, c_size_t
    library.scan_count.argtypes = c_void_p, c_double, c_int
    library.scan_select.argtypes = c_void_p, c_void_p, c_size_t
    library.scan_translate.restype = library.scan_select.restype = c_size_t
    return library


def letters(text: bytes) -> bytes:
    """Return only the text's letters, in lower case."""
    if len(text) < _WORTH_A_CALL_BYTES or not (library := _library()):
        return text.translate(_LOWER, _DROPPED)
    out = array("B", bytes(len(text)))
    count = library.scan_translate(text, len(text), _LOWER, out.buffer_info()[0])
    return bytes(memoryview(out)[:count])


def may_hold(text: bytes, phrase: bytes) -> bool:
    library = _library()
    return not library or bool(library.scan_may_hold(text, len(text), phrase, len(phrase)))


class Filter:
    """An approximate set of words: `select` keeps all that are in it, and some others."""

    def __init__(self) -> None:
        self._library = library = _library()
        self._slots = ctypes.create_string_buffer(
            c_size_t.in_dll(library, "scan_slots").value if library else 0
        )

    def count(self, word: float, change: int) -> None:
        """Add the word if `change` is 1, and remove it if that is -1."""
        if self._library:
            self._library.scan_count(self._slots, word, change)

    def select(self, words: array[float]) -> Sequence[float]:
        """Return the words that may be in the set. It may overwrite `words`."""
        if not self._library:
            return words
        address, count = words.buffer_info()
        return words[: self._library.scan_select(self._slots, address, count)]

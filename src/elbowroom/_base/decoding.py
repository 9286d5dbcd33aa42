"""Text from bytes as editors save them, in one piece or as they arrive."""

import codecs

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
BYTE_ORDER_MARK = "\ufeff"


class Decoder:
    """Gives the same text however the bytes are cut, with every line ending as a newline.

    Bytes that are not UTF-8 become surrogate escapes, which `os.fsencode` turns back into the same bytes.
    Broken UTF-16 has no such way back, so it becomes NUL, which no reader accepts. Byte order marks are kept.
    """

    def __init__(self) -> None:
        self._head = b""
        self._codec: codecs.IncrementalDecoder | None = None
        self._after_return = False
        self.is_plain = True  # whether the bytes so far are UTF-8 with LF endings and no byte order mark

    def decode(self, data: bytes, final: bool = False) -> str:
        if self._codec is None:
            data = self._head = self._head + data
            if not final and _too_short_to_tell(data):
                return ""
            encoding = _encoding(data)
            self.is_plain = encoding == "utf-8"
            errors = "surrogateescape" if encoding == "utf-8" else "elbowroom.nul"
            self._codec, self._head = codecs.getincrementaldecoder(encoding)(errors), b""
        text = self._codec.decode(data, final)
        if not text:
            return ""
        self.is_plain &= "\r" not in text and not text.startswith(BYTE_ORDER_MARK)
        # A carriage return ends its line at once; the newline that may follow it is dropped when it comes.
        second_half = self._after_return and text.startswith("\n")
        self._after_return = text.endswith("\r")
        return (text[1:] if second_half else text).replace("\r\n", "\n").replace("\r", "\n")


def decode(data: bytes) -> str:
    return Decoder().decode(data, final=True).lstrip(BYTE_ORDER_MARK)


def _too_short_to_tell(head: bytes) -> bool:
    return len(head) < 2 or (len(head) < 4 and (0 in head[:2] or head[0] >= 0xFE))


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero halves of its first two characters. A comment may go on in
    # any alphabet, so there the first is enough.
    for encoding in ("utf-16-le", "utf-16-be"):
        start = head[:4].decode(encoding, "replace")
        if start.startswith("#") or (start and all("\t" <= character <= "~" for character in start)):
            return encoding
    return "utf-8"


def _as_nul(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\0", error.end


codecs.register_error("elbowroom.nul", _as_nul)

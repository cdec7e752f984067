"""Users' text: decoded as their programs saved it, and made safe to show."""

import codecs

# UTF-32 first, as its mark starts with that of UTF-16.
_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def printable(text: str) -> str:
    """Control characters in a name could move a terminal's cursor, so they are spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def quoted(text: str, max_length: int = 40) -> str:
    """A user's text, short and on one line, for a message."""
    return repr(text if len(text) <= max_length else f"{text[:max_length]}...")


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file that starts like this is in one."""
    for mark, encoding in _MARKED_ENCODINGS:
        if start.startswith(mark):
            return encoding
    zeros = [byte == 0 for byte in start[:8]]
    return "utf-16-le" if zeros == [False, True] * 4 else "utf-16-be" if zeros == [True, False] * 4 else None


def with_windows_letters(text: str) -> str:
    """The bytes that UTF-8 decoding with `surrogateescape` could not read, as the letters of Windows-1252."""
    return text.translate({0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or byte for byte in range(128, 256)})


def decode_text(content: bytes) -> str:
    """Raises `UnicodeError` only for broken UTF-16 or UTF-32."""
    if encoding := wide_encoding(content):
        return content.decode(encoding)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return with_windows_letters(content.decode("utf-8-sig", "surrogateescape"))

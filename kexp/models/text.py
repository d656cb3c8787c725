"""Reads text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from kexp.errors import KexpError

MAX_FILE_BYTES = 64 << 20
EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # a blank file, as editors save it


def read_text(path: Path) -> str:
    """With newlines as `\\n`. A file with no byte order mark is UTF-8, or failing that Windows-1252."""
    from bs4 import UnicodeDammit  # slow to import, and most workers read no text

    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)  # a device or a pipe has no size to ask for
    except OSError as error:
        raise KexpError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise KexpError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; give a part of it.")
    if raw in EMPTY:
        return ""
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    if "\0" in text or decoded.contains_replacement_characters or not encoding.startswith(("utf-", "cp1252")):
        raise KexpError(f"{path} is not text in an encoding that kexp can tell. Save it as UTF-8 text or CSV.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_requests(path: Path) -> list[str]:
    requests = [request for line in read_text(path).split("\n") if (request := line.strip())]
    if not requests:
        raise KexpError(f"{path} holds no request. Write one on each line.")
    return requests

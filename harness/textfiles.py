"""Reading a user's text file, however it was saved."""

import codecs
from pathlib import Path

from .errors import HarnessError


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise HarnessError(f"it cannot be read: {error.strerror}") from error
    if len(data) > most_bytes:
        raise HarnessError(f"it is past the limit of {most_bytes >> 20} MB")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data:
        raise HarnessError("it is not a text file; save it as UTF-8 text")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:  # as Excel saves it on Windows
        return data.decode("cp1252", errors="replace")

"""Reading a user's text file, however it was saved."""

from pathlib import Path
from typing import Any

import yaml
from bs4 import UnicodeDammit

from ..model.errors import HarnessError

_ENCODINGS = ["utf-8", "windows-1252"]  # where there is no byte order mark


def read_text(path: Path, max_bytes: int) -> str:
    """Return a file's text. The message of a HarnessError does not name the file; callers do."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise HarnessError(f"it cannot be read: {error.strerror}") from error
    if len(data) > max_bytes:
        raise HarnessError(f"it is past the limit of {max_bytes >> 20} MB")
    text = (data and UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup) or ""
    if "\0" in text:
        raise HarnessError("it is not a text file; save it as UTF-8 text")
    return text


def parse_yaml(text: str) -> Any:
    """Return what a YAML text holds, or raise a HarnessError with the cause on one line."""
    try:
        return yaml.safe_load(text)
    except Exception as error:  # an impossible date or a misplaced tag gives no YAMLError
        raise HarnessError(" ".join(str(error).split())) from error

"""Reading and writing the cells of a cases file: shapes, dims and counts as people type them.

A cases file is a CSV or YAML table of inputs to check. A parser's `what` names the cell in errors.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from ..model.errors import HarnessError

MAX_ELEMENTS = 2**34
MAX_RANK = 8
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def text_of(value: Any) -> str:
    """Return a value from a CSV or YAML file as the text of a cell.

    A list becomes "(8, 64)", and a mapping of named sizes "M=8,N=64". The apostrophe with which a
    spreadsheet marks text is dropped.
    """
    if isinstance(value, list | tuple):
        if len(value) > 64 or any(isinstance(item, list | tuple | dict) for item in value):
            raise HarnessError("a list of numbers is expected here, not a list of lists")
        return f"({', '.join(map(str, value))})"
    if isinstance(value, dict) and all(isinstance(size, str) for size in value.values()):
        return ",".join(f"{name}={size}" for name, size in value.items())
    if isinstance(value, dict):
        raise HarnessError("a number or a list is expected here, not a mapping")
    return "" if value is None else str(value).replace("\N{MINUS SIGN}", "-").strip().lstrip("'")


def joined(numbers: Sequence[int]) -> str:
    """Return the numbers in brackets, which a spreadsheet leaves as text."""
    return f"[{', '.join(map(str, numbers))}]"


def integers(what: str, text: str) -> tuple[int, ...]:
    """Parse `64x64`, `(64, 64)`, `[64, 64]`, `64 64`, `64*64` or `torch.Size([64, 64])`.

    Raise HarnessError where a comma or a space could either part two numbers or group thousands,
    as in `8x4,128` or the shape `4,128`.
    """
    inner = re.sub(r"(?i)^torch\.size", "", text).strip()
    bracketed = inner.startswith(("(", "["))
    inner = inner.strip("()[] \t\N{NO-BREAK SPACE}").removesuffix(",")
    times_sign = r"[xX*\N{MULTIPLICATION SIGN}]"
    if re.search(times_sign, inner):
        without_separators = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", inner)
        # No size starts with 0. So in 4,096x1,128 the first comma must group thousands, and the
        # other is taken to do so too.
        if "," in inner and "," not in without_separators and ",0" not in inner:
            raise HarnessError(
                f"the {what} {text[:60]!r} is ambiguous: "
                f"write {inner.replace(',', 'x')[:60]} or {without_separators[:60]}"
            )
        parts = re.split(rf"\s*{times_sign}\s*", without_separators)
    elif not bracketed and re.fullmatch(r"\d{1,3}([,\s]\d{3})+", inner) and what == "shape":
        sizes = re.split(r"\D", inner)
        raise HarnessError(
            f"the shape {text!r} is ambiguous: write {'x'.join(sizes)} or {''.join(sizes)}"
        )
    else:
        parts = re.split(r"\s*[,;:]\s*|\s+", inner) if inner else []
    if not all(re.fullmatch(r"[+-]?\d{1,18}(\.0{1,2})?", part) for part in parts):
        raise HarnessError(f"the {what} {text[:60]!r} is not a list of whole numbers, as 64x64 is")
    if any(re.match(r"0\d", part) for part in parts):
        raise HarnessError(
            f"the {what} {text[:60]!r} is ambiguous: write it with no thousands marks"
        )
    return tuple(int(part.partition(".")[0]) for part in parts)


def shape_of(text: str) -> tuple[int, ...]:
    """Parse a cell as a shape, refusing one that is empty, negative or too large."""
    if not text:
        raise HarnessError("the shape is empty; a 0-d tensor is written `scalar`")
    shape = () if text.lower() == "scalar" else integers("shape", text)
    if any(size < 0 for size in shape):
        raise HarnessError(f"the shape {text!r} has a negative size")
    if len(shape) > MAX_RANK or math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise HarnessError(
            f"the shape {text[:60]!r} is past the limit of {MAX_RANK} dims and 2^34 elements"
        )
    return shape


def dims_of(text: str, rank: int) -> tuple[int, ...]:
    """Parse one dim, or a list of distinct dims, of a shape of this rank. It may be empty."""
    dims = () if text.lower() in ("", "none", "-", "n/a") else integers("dim", text)
    dim_count = max(rank, 1)
    if not all(-dim_count <= dim < dim_count for dim in dims) or len(
        {d % dim_count for d in dims}
    ) < len(dims):
        raise HarnessError(f"the dim {text} does not fit a shape of {rank} dims")
    return dims


def named_sizes(text: str) -> dict[str, int]:
    """Parse `M=4096,K=64`, with commas, semicolons or spaces between."""
    sizes: dict[str, int] = {}
    first, *rest = re.split(r"([A-Za-z_]\w*)\s*=", text.strip("()[]{} "))
    for name, value in zip(rest[::2], rest[1::2], strict=True):
        value = value.strip(",; \t\N{NO-BREAK SPACE}")
        if not re.fullmatch(r"\d{1,11}|[1-9]\d{0,2}([,_]\d{3}){1,3}", value):
            raise HarnessError(f"the size {name}={value[:30]} is not a whole number of 0 or more")
        if name in sizes:
            raise HarnessError(f"the size {name} comes twice")
        sizes[name] = int(value.replace(",", ""))
    if first.strip() or not sizes:
        raise HarnessError(f"the shape {text[:60]!r} does not name every size, as M=64,N=32 does")
    return sizes


def number(what: str, text: str) -> float:
    """Parse a cell as a finite number of 0 or more, with a decimal point or comma.

    `1,234` and `1.234` are refused, since the mark may group thousands.
    """
    if re.fullmatch(r"[1-9]\d{0,2}[,.]\d{3}", text):
        plain = re.sub(r"\D", "", text)
        raise HarnessError(f"the {what} {text!r} is ambiguous: write {plain}, or a fourth decimal")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise HarnessError(f"the {what} {text[:60]!r} is not a number of 0 or more")
    return value


def number_text(value: float) -> str:
    """Return a number as text, but never with three decimals, which could be read as thousands."""
    text = f"{value:.10g}"
    return text + "0" if len(text.partition(".")[2]) == 3 and "e" not in text else text


def boolean(what: str, text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise HarnessError(f"{what} is true or false, not {text[:60]!r}")
    return _BOOLEANS[text.lower()]

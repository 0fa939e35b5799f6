"""A finding's cause in words that findings in other ops share."""

import re
from collections.abc import Sequence

from ...model.faults import KINDS, Fault, Kind

# What the shrunk case needs, the most telling first.
_BY_NEED = {
    "a strided|a misaligned": "strides or offsets are ignored",
    "an empty": "empty tensors",
    "a 0-d": "0-d tensors",
    "a number for": "a number in place of a tensor",
    "mixed dtypes": "mixed dtypes",
    "float64": "float64",
    "integers|bools": "integers or bools",
    "NaN|[+-]inf|special values": "NaN, infinities or other special values",
    "half precision": "half precision",
    "large magnitudes|values near|values at|equal values|repeated": "large, tiny or equal values",
    r"a (size|row) of at least (\d,|\d{3})": "sizes past a tile",
}


def label_of(fault: Fault, needs: Sequence[str]) -> str:
    if fault.kind in (
        Kind.MASKED_LOAD,
        Kind.STRAY_WRITE,
        Kind.WRONG_DTYPE,
        Kind.WRONG_SHAPE,
        Kind.HANG,
    ):
        return KINDS[fault.kind][1]
    for pattern, label in _BY_NEED.items():
        if any(re.match(pattern, need) for need in needs):
            return (
                f"it refuses {label}".removesuffix(" are ignored")
                if fault.kind == Kind.RAISED
                else label
            )
    return (
        f"it raises {fault.actual.partition(':')[0][:40]}"
        if fault.kind == Kind.RAISED
        else KINDS[fault.kind][1]
    )

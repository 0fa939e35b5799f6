"""A short label for a finding's cause. Findings in different ops are grouped by their labels."""

import re
from collections.abc import Sequence

from ...model.faults import Fault, Kind
from .wording import exception_type

# These kinds say enough of their cause by themselves.
_LABELLED_BY_KIND = (
    Kind.MASKED_LOAD,
    Kind.STRAY_WRITE,
    Kind.WRONG_DTYPE,
    Kind.WRONG_SHAPE,
    Kind.HANG,
)
# The label for each thing that a shrunk case may need, the most telling first.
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
    """Return the label of a fault whose shrunk case has these `needs`."""
    kind = Kind(fault.kind)
    if kind in _LABELLED_BY_KIND:
        return kind.meaning
    for pattern, label in _BY_NEED.items():
        if any(re.match(pattern, need) for need in needs):
            if kind == Kind.RAISED:
                return f"it refuses {label.removesuffix(' are ignored')}"
            return label
    return f"it raises {exception_type(fault)[:40]}" if kind == Kind.RAISED else kind.meaning

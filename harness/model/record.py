"""One line of `records.jsonl`. docs/formats.md describes each field."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from .case import Case
from .faults import Fault, Outcome

ACCURACY, LATENCY, COMPILE = "accuracy", "latency", "compile"
CONFIRMATION = "confirmation"  # the second timing of a case that seemed to have changed
MEASURED, IMPORTED, EMULATED, COMPILED = "measured", "imported", "emulated", "compiled"

# Flags that take a time's speedup away.
DISCREDITING = BEATS_MEMORY, HIDDEN_WORK, CACHED = "beats_memory", "hidden_work", "cached_result"


@dataclass(frozen=True)
class Record:
    measure: str
    impl: str
    op: str
    case_id: str
    evidence: str
    status: str
    case: dict[str, Any] | None = None
    faults: tuple[Fault, ...] = ()
    reason: str = ""
    flags: tuple[str, ...] = ()
    dispatches: tuple[str, ...] = ()
    error_ratio: float | None = None
    max_abs_error: float | None = None
    aten_error_ratio: float | None = None

    method: str = ""
    time_us: float | None = None
    time_low_us: float | None = None
    time_high_us: float | None = None
    host_us: float | None = None
    host_low_us: float | None = None
    host_high_us: float | None = None
    aten_time_us: float | None = None
    aten_time_low_us: float | None = None
    aten_time_high_us: float | None = None
    aten_host_us: float | None = None
    speedup: float | None = None
    bytes_moved: int | None = None
    gbps: float | None = None
    copy_gbps: float | None = None
    share_of_copy: float | None = None
    samples_us: tuple[float, ...] = ()
    aten_samples_us: tuple[float, ...] = ()
    dropped: int | None = None
    count: float | None = None  # calls a step, from a cases file

    kernel: str = ""
    architecture: str = ""
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    buffer_bytes: int | None = None

    @property
    def dtype(self) -> str:
        return (self.case or {}).get("dtype", "")

    @classmethod
    def of(
        cls, measure: str, impl: str, case: Case, evidence: str, outcome: Outcome, **figures: Any
    ) -> "Record":
        verdict = {
            field.name: getattr(outcome, field.name) for field in dataclasses.fields(outcome)
        }
        return cls(
            measure, impl, case.op, case.id, evidence, case=case.to_json(), **verdict, **figures
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Record":
        fields = {name: data[name] for name in _NAMES if name in data}
        fields |= {name: tuple(value) for name, value in fields.items() if type(value) is list}
        return cls(**{**fields, "faults": tuple(Fault(**f) for f in data.get("faults", ()))})

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {
            name: _plain(value) for name, value in fields.items() if value not in (None, "", ())
        }


_NAMES = [field.name for field in dataclasses.fields(Record)]
NUMBERS = frozenset(
    f.name for f in dataclasses.fields(Record) if f.type in (float | None, int | None)
)
_TYPES: dict[str, Any] = {
    **{field.name: str for field in dataclasses.fields(Record) if field.type is str},
    **dict.fromkeys(NUMBERS, (int, float)),
    **dict.fromkeys(("faults", "flags", "dispatches", "samples_us", "aten_samples_us"), list),
    "case": dict,
}
_REQUIRED = frozenset(_NAMES[:6])


def checked(data: Any) -> dict[str, Any]:
    """A stored line's object, with its infinities as numbers; ValueError if it is damaged."""
    if type(data) is not dict or not data.keys() >= _REQUIRED:
        raise ValueError("no record")
    for name, value in data.items():
        if not isinstance(value, _TYPES.get(name, object)):
            if value != "inf" or name not in NUMBERS:
                raise ValueError(f"{name} is {value!r}")
            data[name] = math.inf
    texts = [
        data.get("case", {}).get("dtype", ""),
        *data.get("flags", ()),
        *data.get("dispatches", ()),
    ]
    for fault in data.get("faults", ()):
        texts += [fault.get("kind"), fault.get("came")] if type(fault) is dict else [None]
    if not all(type(text) is str for text in texts):
        raise ValueError("a text is none")
    return data


def _plain(value: Any) -> Any:
    """Five digits of a figure, and "inf" for the infinity that JSON lacks."""
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else "inf"
    return value

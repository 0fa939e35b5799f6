"""One line of `records.jsonl`. docs/formats.md describes each field."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from .case import Case
from .faults import JUDGED, Fault, Flag, Obstacle, Outcome, Status, TextEnum


class Measure(TextEnum):
    """What a record measures."""

    ACCURACY = "accuracy"
    LATENCY = "latency"
    COMPILE = "compile"
    CONFIRMATION = "confirmation"  # the second timing of a case that seemed to have changed


class Evidence(TextEnum):
    """Where a record comes from."""

    MEASURED = "measured"  # a real device
    EMULATED = "emulated"  # Triton's interpreter, under a vendor's limits
    COMPILED = "compiled"  # a vendor's compiler; nothing ran
    IMPORTED = "imported"  # another tool's results


# A time with one of these flags cannot be trusted, and gets no speedup.
DISCREDITING = (Flag.BEATS_MEMORY, Flag.HIDDEN_WORK, Flag.CACHED)

CHANGING = ("changing_host_us", "aten_changing_host_us", "first_call_us", "builds")

Seen = Mapping[str, Any]  # a record, as it is stored


def dtype_of(record: Seen) -> str:
    return record.get("case", {}).get("dtype", "")


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    measure: Measure
    impl: str
    op: str
    case_id: str
    evidence: Evidence
    status: Status
    case: dict[str, Any] | None = None
    faults: tuple[Fault, ...] = ()
    reason: str = ""
    obstacle: Obstacle | None = None
    own_kernel: bool | None = None
    flags: tuple[Flag, ...] = ()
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
    flops: int | None = None
    tflops: float | None = None
    share_of_roofline: float | None = None
    samples_us: tuple[float, ...] = ()
    aten_samples_us: tuple[float, ...] = ()
    dropped: int | None = None
    count: float | None = None  # calls a step, from a cases file
    # On changing shapes, in the first timed case of each op.
    first_call_us: float | None = None
    changing_host_us: float | None = None
    aten_changing_host_us: float | None = None
    builds: int | None = None

    kernel: str = ""
    architecture: str = ""
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    buffer_bytes: int | None = None
    programs_per_core: float | None = None

    @property
    def dtype(self) -> str:
        return (self.case or {}).get("dtype", "")

    @property
    def compared_values(self) -> bool:
        return self.status in JUDGED and not {Flag.BOTH_RAISE, Flag.EMPTY} & set(self.flags)

    @classmethod
    def of(
        cls, measure: str, impl: str, case: Case, evidence: str, outcome: Outcome, **figures: Any
    ) -> "Record":
        flags = (*outcome.flags, *figures.get("flags", ()))
        fields = {**vars(outcome), **figures, "flags": flags}
        return cls(
            Measure(measure),
            impl,
            case.op,
            case.id,
            Evidence(evidence),
            case=case.to_json(),
            **fields,
        )

    def to_json(self) -> dict[str, Any]:
        fields = msgspec.to_builtins(self).items()
        return {name: _plain(value) for name, value in fields if value not in ((), [])}


NAMES = Record.__struct_fields__
NUMBERS = frozenset(
    f.name for f in msgspec.structs.fields(Record) if f.type in (float | None, int | None)
)


def validated(data: Any) -> dict[str, Any]:
    """A stored line's object, with its infinities as numbers; ValueError if it is damaged."""
    if type(data) is dict and (None in (values := data.values()) or "inf" in values):
        data = {
            name: math.inf if value == "inf" and name in NUMBERS else value
            for name, value in data.items()
            if value is not None
        }
    msgspec.convert(msgspec.convert(data, Record).dtype, str)
    return data


def _plain(value: Any) -> Any:
    """Five digits of a figure, and "inf" for the infinity that JSON lacks."""
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else "inf"
    return value

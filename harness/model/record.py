"""One line of `records.jsonl`. docs/reference/formats.md describes each field."""

import json
import math
from collections.abc import Collection
from typing import Any

import msgspec

from .case import GRADIENT, Case
from .faults import (
    JUDGED,
    KINDS,
    NOTHING_COMPARED,
    ConfigUse,
    Fault,
    FaultClass,
    Flag,
    Kind,
    Obstacle,
    Outcome,
    Status,
    TextEnum,
)
from .kernels import LaunchedKernel, SpeedLimit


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

# The fields that are measured while the shape changes from one call to the next.
CHANGING = ("changing_host_us", "aten_changing_host_us", "first_call_us", "builds")

# With one of these faults, or a crash, the call gave no result to compare.
_NO_RESULT = {Kind.WRONG_SHAPE, Kind.WRONG_EXCEPTION, Kind.NO_EXCEPTION} | {
    kind for kind in Kind if kind.fault_class is FaultClass.CRASH
}


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """The result of one case of one implementation, by one measure.

    The fields come in three blocks: the case and its `Outcome`, the timings, and what a compiler
    reports. For example:

        Record.of(Measure.LATENCY, "mine", case, Evidence.MEASURED, outcome, time_us=12.5)
    """

    measure: Measure
    impl: str
    op: str
    case_id: str
    evidence: Evidence
    status: Status
    # As `Case.to_json` gives it. An imported record may have only a dtype.
    case: dict[str, Any] | None = None
    faults: tuple[Fault, ...] = ()
    reason: str = ""
    obstacle: Obstacle | None = None  # what kept the case from being judged
    own_kernel: bool | None = None  # whether the call ran a kernel other than PyTorch's
    flags: tuple[Flag, ...] = ()
    dispatches: tuple[str, ...] = ()  # the aten ops that the implementation computed with
    configs: tuple[ConfigUse, ...] = ()
    digest: str = ""  # a hash of the results' bits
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
    dropped: int | None = None  # samples that were discarded
    count: float | None = None  # how often a model makes this call in one step, from a cases file
    # On changing shapes, in the first timed case of each op.
    first_call_us: float | None = None
    changing_host_us: float | None = None
    aten_changing_host_us: float | None = None
    builds: int | None = None  # kernels that were compiled, or read from a compile cache
    # What explains a time on a GPU.
    kernels: tuple[LaunchedKernel, ...] = ()
    launches: int | None = None
    extra_bytes: int | None = None
    aten_extra_bytes: int | None = None
    limit: SpeedLimit | None = None
    limit_evidence: str = ""
    graph_time_us: float | None = None
    aten_graph_time_us: float | None = None
    graph_note: str = ""  # why a small case has no time in a CUDA graph
    profile_note: str = ""  # why the record has none of the fields that explain a time

    # What a compiler reports.
    kernel: str = ""
    architecture: str = ""
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    buffer_bytes: int | None = None  # on Ascend, the on-chip memory that one program takes
    programs_per_core: float | None = None

    @property
    def dtype(self) -> str:
        return (self.case or {}).get("dtype", "")

    @property
    def is_gradient(self) -> bool:
        return (self.case or {}).get("scenario") == GRADIENT

    @property
    def invariant(self) -> str:
        return (self.case or {}).get("invariant", "")

    @property
    def compared_values(self) -> bool:
        """Whether any value of the call's result was compared with the reference's."""
        return (
            self.status in JUDGED
            and not self.invariant
            and NOTHING_COMPARED.isdisjoint(self.flags)
            and _NO_RESULT.isdisjoint(fault.kind for fault in self.faults)
        )

    @property
    def failures(self) -> tuple[Fault, ...]:
        """The faults, or none if the case passes or is unsupported. Those have only remarks."""
        return () if self.status in (Status.PASS, Status.UNSUPPORTED) else self.faults

    def to_case(self) -> Case:
        """Return the case. A record of an op that is not provided has none."""
        assert self.case is not None
        return Case.from_json(self.case)

    def fault_classes(self, include_known: bool = True) -> set[FaultClass]:
        """Return the classes of its failures, with or without those listed as known failures."""
        return {KINDS[f.kind][0] for f in self.failures if include_known or not f.known}

    def gates(self, fail_on: Collection[str]) -> bool:
        """Return whether the record makes the command fail.

        It does if it has a fault whose class is in `fail_on`, unless the user has listed that fault
        as a known failure.
        """
        if self.status != Status.FAULT:
            return False
        return not self.fault_classes(include_known=False).isdisjoint(fail_on)

    @classmethod
    def of(
        cls,
        measure: str,
        impl: str,
        case: Case,
        evidence: str,
        outcome: Outcome,
        **measurements: Any,
    ) -> "Record":
        """Return the record of an outcome. `measurements` are further fields, such as `time_us`."""
        flags = tuple(map(Flag, (*outcome.flags, *measurements.get("flags", ()))))
        fields = {**vars(outcome), **measurements, "flags": flags, "case": case.to_json()}
        return cls(Measure(measure), impl, case.op, case.id, Evidence(evidence), **fields)

    def replace(self, **changes: Any) -> "Record":
        return msgspec.structs.replace(self, **changes)

    def to_line(self) -> bytes:
        """Return the record as it is stored, with its newline."""
        fields = msgspec.to_builtins(self).items()
        stored = {name: _rounded(value) for name, value in fields if value not in ((), [])}
        return (json.dumps(stored, separators=(",", ":")) + "\n").encode()

    @staticmethod
    def from_line(line: bytes) -> "Record":
        """Return the record that a stored line holds. Raises ValueError if the line is damaged."""
        try:
            record = _DECODER.decode(line)
        except ValueError:  # a sound line fails too if it has "inf", a null or a lone surrogate
            record = _decode_leniently(line)
        if not isinstance(record.dtype, str):
            raise ValueError("the case's dtype is not a string")
        return record


FIELDS = Record.__struct_fields__
NUMERIC_FIELDS = frozenset(
    f.name for f in msgspec.structs.fields(Record) if f.type in (float | None, int | None)
)
_DECODER = msgspec.json.Decoder(Record)


def _decode_leniently(line: bytes) -> Record:
    """Decode a line that msgspec refuses: "inf" becomes infinity, and nulls are left out."""
    stored = json.loads(line)
    if isinstance(stored, dict):
        stored = {
            name: math.inf if value == "inf" and name in NUMERIC_FIELDS else value
            for name, value in stored.items()
            if value is not None
        }
    return msgspec.convert(stored, Record)


def _rounded(value: Any) -> Any:
    """Return a value for JSON: floats get five digits, or become "inf" if they are not finite."""
    if isinstance(value, tuple | list):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else "inf"
    return value

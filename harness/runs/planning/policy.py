"""How the user's declarations, known failures and scaled bounds change a verdict.

The *declarations* (`Support`) say which inputs an implementation takes for an op. The *bound* is
the largest error that an element may have. Determinism and batch invariance are required only if
the spec or the declarations *promise* them.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...judging.oracles.oracle import Tolerance
from ...judging.spec import Spec
from ...model.case import PROMISES, Case
from ...model.errors import HarnessError
from ...model.faults import JUDGED, KINDS, Fault, FaultClass, Flag, Kind, Outcome, Status
from ...model.record import Record
from ...model.settings import Settings
from ...project.config import dtype_named, one_of
from . import known_failures
from .supports import Support

# The kinds of fault in which the call ends with an exception, and not with a wrong result.
_REFUSALS = {Kind.RAISED, Kind.WRONG_EXCEPTION, Kind.LAUNCH_LIMIT}


@dataclass(frozen=True)
class KnownFailure:
    """A fault that the user has listed, so that it no longer makes the command fail."""

    op: str
    kind: str
    reason: str
    dtype: str = ""  # any, if empty

    def covers(self, op: str, dtype: str) -> bool:
        return self.op == op and self.dtype in ("", dtype)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.op, self.kind, self.dtype))) + f" ({self.reason})"


class Policy:
    """The user's settings that change a verdict, checked against the ops that exist."""

    def __init__(self, settings: Settings, ops: Collection[str]) -> None:
        self._fail_on, self._exits_first = settings.fail_on, settings.exitfirst
        self._has_users_cases = settings.has_users_cases
        file = settings.known_failures_file
        listed = (*settings.known_failures, *(known_failures.read(Path(file)) if file else ()))
        self.known = [_known_failure(entry, ops) for entry in listed]
        self.scales: dict[tuple[str, str], float] = {}  # the factor on the bound, by op and dtype
        for op, by_dtype in settings.bound_scale.items():
            if not isinstance(by_dtype, Mapping):
                raise HarnessError(f"bound-scale.{op} must name a dtype, as in {op}.float16 = 2")
            for dtype, scale in by_dtype.items():
                if type(scale) not in (int, float) or not 0 < scale < math.inf:
                    raise HarnessError(f"bound-scale.{op}.{dtype} must be above 0, not {scale!r}")
                self.scales[one_of("op, in bound-scale,", op, ops), dtype_named(dtype)] = scale
        for op, name in settings.names.items():
            one_of("op, in names,", op, ops)
            if not isinstance(name, str):
                raise HarnessError(f"names.{op} must be a function's name, not {name!r}")

    def tolerance(self, support: Support, case: Case) -> Tolerance:
        """Return what the settings and the declarations allow in judging this case."""
        return Tolerance(
            self.scales.get((case.op, case.dtype), 1.0),
            support.precision,
            overwrites=support.overwrites,
            masked_lanes_are_zero=support.masked_lanes_are_zero,
            # Only the test of an invariant, which picks batch sizes itself, needs these.
            sizes=tuple(
                (name, tuple(values)) for name, values in support.sizes.items() if case.invariant
            ),
        )

    def notes(self) -> list[str]:
        return [
            f"The bound of {op} in {dtype} is scaled by {scale:g} in the user's settings."
            for (op, dtype), scale in self.scales.items()
        ]

    def known_as(self, op: str, dtype: str, kind: str) -> KnownFailure | None:
        """Return the entry that lists this fault as known, if there is one."""
        return next((k for k in self.known if k.kind == kind and k.covers(op, dtype)), None)

    def apply(self, spec: Spec, support: Support, case: Case, outcome: Outcome) -> Outcome:
        """Return the outcome as the user's settings change it.

        A failure on input outside the declarations becomes "unsupported", and a listed fault is
        marked as known. Breaking an invariant that was not promised is no failure. An imprecise
        result is one only if `--fail-on` includes `precision`.
        """
        if case.invariant in PROMISES:
            outcome = _as_promised(outcome, is_promised(spec, support, case.invariant))
        if outcome.fault(Kind.IMPRECISE) and FaultClass.PRECISION in self._fail_on:
            outcome = dataclasses.replace(outcome, status=Status.FAULT)
        if outcome.status != Status.FAULT:
            return outcome
        if declaration := support.excludes(spec, case):
            refused = {fault.kind for fault in outcome.faults} <= _REFUSALS
            ending = "refused" if refused else "wrong with no exception"
            return Outcome(
                Status.UNSUPPORTED, reason=f"{ending}, outside the declared {declaration}"
            )
        known = [self.known_as(case.op, case.dtype, fault.kind) for fault in outcome.faults]
        pairs = zip(outcome.faults, known, strict=True)
        marked = tuple(fault.replace(known=bool(entry)) for fault, entry in pairs)
        outcome = dataclasses.replace(outcome, faults=marked)
        if all(known):
            reasons = "; ".join(entry.reason for entry in known if entry)
            return dataclasses.replace(outcome, status=Status.KNOWN_FAILURE, reason=reasons)
        return outcome

    def gates(self, case: Case, fault: Fault) -> bool:
        """Return whether a fault in this case makes the command fail.

        An `excused` fault does not. It is an exception on input that the op did not have to take.
        """
        is_known = self.known_as(case.op, case.dtype, fault.kind)
        return fault.kind.fault_class in self._fail_on and not (is_known or fault.excused)

    def now_passing(self, records: Iterable[Record]) -> list[KnownFailure]:
        """Return the known failures whose cases were judged and no longer show them.

        There are none after a run of only a few cases, which may lack those that fail.
        """
        judged = collections.defaultdict(list)
        for record in (record for record in records if record.status in JUDGED):
            if self._has_users_cases or (self._exits_first and record.gates(self._fail_on)):
                return []
            judged[record.op].append(record)
        fixed = []
        for entry in self.known:
            covered = [
                record for record in judged[entry.op] if entry.covers(record.op, record.dtype)
            ]
            was_tested = any(known_failures.could_show(r, entry.kind) for r in covered)
            if was_tested and not any(f.kind == entry.kind for r in covered for f in r.faults):
                fixed.append(entry)
        return fixed


def is_promised(spec: Spec, support: Support, invariant: str) -> bool:
    """Return whether the op's spec or the implementation declares that the invariant holds."""
    return PROMISES.get(invariant) in (*spec.invariants, *support.invariants)


def _as_promised(outcome: Outcome, is_promised: bool) -> Outcome:
    """Return the outcome of a test of determinism or batch invariance.

    If the invariant is promised, the outcome is only flagged as such. Otherwise its fault becomes a
    pass with the flag `DOES_NOT_HOLD`.
    """
    if is_promised:
        return dataclasses.replace(outcome, flags=(*outcome.flags, Flag.PROMISED))
    if fault := outcome.fault(Kind.NONDETERMINISTIC) or outcome.fault(Kind.BATCH_VARIANT):
        source_line = next((p.source for p in fault.where or () if p.certain), "")
        cause = fault.launch or fault.config or source_line  # a launch or autotune config, as text
        reason = f"{fault.actual} ({cause})" if cause else fault.actual
        return Outcome(Status.PASS, reason=reason, flags=(Flag.DOES_NOT_HOLD,))
    return outcome


def _known_failure(entry: Mapping[str, Any], ops: Collection[str]) -> KnownFailure:
    """Parse one entry of the known failures, or raise HarnessError."""
    for key in entry:
        one_of("key, in known-failures,", key, ("op", "kind", "dtype", "reason"))
    if missing := [key for key in ("op", "kind", "reason") if not entry.get(key)]:
        raise HarnessError(f"the known failure {dict(entry)} needs a {missing[0]}")
    op = one_of("op, in known-failures,", entry["op"], ops)
    dtype = dtype_named(entry["dtype"]) if "dtype" in entry else ""
    return KnownFailure(
        op, one_of("kind of fault", entry["kind"], KINDS), str(entry["reason"]), dtype
    )

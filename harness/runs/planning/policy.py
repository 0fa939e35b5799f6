"""What the user has declared: supported inputs, known failures, and scaled bounds."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...judging.oracles.oracle import PRECISIONS, Tolerance
from ...judging.spec import Spec
from ...model.case import FLOATS, LAYOUTS, WINDOWS, Case
from ...model.errors import HarnessError
from ...model.faults import JUDGED, KINDS, Kind, Outcome, Status
from ...model.record import Record
from ...model.settings import Settings
from ...project.config import dtype_named, one_of
from . import known_failures

_REFUSALS = {Kind.RAISED, Kind.WRONG_EXCEPTION, Kind.LAUNCH_LIMIT}
_MAX_WORK = 2**27  # two sizes that are made equal can square a long case


@dataclass(frozen=True)
class Support:
    """The inputs that an implementation declares that it takes for one op. None means any.

    For example, `Support(dtypes=("float16",), sizes={"D": [64, 128]})`.
    """

    dtypes: tuple[str, ...] | None = None
    dims: tuple[int, ...] | None = None
    ranks: tuple[int, ...] | None = None
    layouts: tuple[str, ...] | None = None
    min_length: int = 0
    max_length: float = math.inf
    sizes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    equal_sizes: tuple[tuple[str, ...], ...] = ()
    precision: tuple[str, ...] = ()

    def excludes(self, spec: Spec, case: Case) -> str:
        """Return the name of a declaration that the case falls outside, or an empty string."""
        tensors, sizes = spec.inputs.call(case).tensors, case.sizes
        rank = len(tensors[0].shape if tensors else case.shape)
        allowed = {dim % rank for dim in self.dims or () if -rank <= dim < rank}
        dim = spec.inputs.selected_dims(case)
        in_range = isinstance(dim, int) and -rank <= dim < rank
        dim_fits = dim is None or (in_range and dim % rank in allowed)
        layouts = {*case.layouts, *(tensor.layout for tensor in tensors)}
        outside = {
            "dtypes": self.dtypes is not None and not case.dtypes <= set(self.dtypes),
            "dims": self.dims is not None and not dim_fits,
            "ranks": self.ranks is not None and rank not in self.ranks,
            "layouts": self.layouts is not None and not layouts <= set(self.layouts),
            "lengths": not self.min_length <= spec.inputs.row_length(case) <= self.max_length,
            "sizes": any(sizes[n] not in taken for n, taken in self.sizes.items() if n in sizes),
            "equal sizes": any(
                len({sizes[n] for n in names if n in sizes}) > 1 for names in self.equal_sizes
            ),
        }
        return next((name for name, is_outside in outside.items() if is_outside), "")

    def nearest_inside(self, spec: Spec, case: Case) -> Case | None:
        """Return the case with a declared dtype and declared sizes, or None if it has them."""
        inputs, moved = spec.inputs, case
        if self.dtypes is not None and case.dtype in FLOATS and case.dtype not in self.dtypes:
            floats = (dtype for dtype in inputs.dtypes if dtype in FLOATS and dtype in self.dtypes)
            moved = moved.replace(dtype=next(floats, case.dtype))
        sizes = case.sizes
        for names in self.equal_sizes:
            present = [name for name in names if name in sizes]
            sizes |= dict.fromkeys(present, max((sizes[name] for name in present), default=0))
        for name, taken in self.sizes.items():
            if name in sizes and taken:
                sizes[name] = min((abs(size - sizes[name]), size) for size in taken)[1]
        moved = inputs.with_sizes(moved, sizes) if sizes != case.sizes else moved
        if moved == case or not inputs.is_valid(moved) or self.excludes(spec, moved):
            return None
        return moved if inputs.work(moved) <= max(inputs.work(case), _MAX_WORK) else None


def parse_supports(declared: Any, ops: Collection[str]) -> dict[str, Support]:
    """Parse `{op: {field: value}}`. The entry under "*" holds for every op."""
    if not isinstance(declared, Mapping) or not all(
        isinstance(v, Mapping) for v in declared.values()
    ):
        raise HarnessError(f"supports must map op names to tables, not {declared!r}")
    for op in declared:
        try:
            one_of("op", op, [*ops, "*"])
        except HarnessError as error:
            raise HarnessError(f"in supports, {error} (an op of your own needs --spec)") from error
    return {op: _support({**declared.get("*", {}), **declared.get(op, {})}) for op in ops}


def _support(table: Mapping[str, Any]) -> Support:
    """Parse the declarations for one op, or raise HarnessError."""
    fields: dict[str, Any] = {}
    for key, value in table.items():
        known = [field.name for field in dataclasses.fields(Support)]
        name = one_of("key, in supports,", str(key).replace("-", "_"), known)
        items = list(value) if isinstance(value, list | tuple | set) else [value]
        if name == "dtypes":
            fields[name] = tuple(map(dtype_named, items))
        elif name == "precision":
            fields[name] = tuple(one_of("precision", item, PRECISIONS) for item in items)
        elif name in ("sizes", "equal_sizes"):
            kind = dict[str, list[int]] if name == "sizes" else tuple[tuple[str, ...], ...]
            listed = (
                {n: list(v) if isinstance(v, range) else v for n, v in value.items()}
                if isinstance(value, Mapping)
                else value
            )
            try:
                fields[name] = msgspec.convert(listed, kind)
            except msgspec.ValidationError as error:
                form = '{"D": [64, 128]}' if name == "sizes" else '[["L", "S"]]'
                raise HarnessError(f"in supports, {key} is as in {form}, not {value!r}") from error
        elif name == "layouts":
            fields[name] = tuple(one_of("layout", item, (*LAYOUTS, WINDOWS)) for item in items)
        elif all(type(item) is int for item in (items if name in ("dims", "ranks") else [value])):
            fields[name] = tuple(items) if name in ("dims", "ranks") else value
        else:
            raise HarnessError(f"in supports, {key} takes whole numbers, not {value!r}")
    return Support(**fields)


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
        self._fail_on = settings.fail_on
        file = settings.known_failures_file
        listed = (*settings.known_failures, *(known_failures.read(Path(file)) if file else ()))
        self.known = [_known_failure(entry, ops) for entry in listed]
        self.scales: dict[tuple[str, str], float] = {}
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
        return Tolerance(self.scales.get((case.op, case.dtype), 1.0), support.precision)

    def notes(self) -> list[str]:
        return [
            f"The bound of {op} in {dtype} is scaled by {scale:g} in the user's settings."
            for (op, dtype), scale in self.scales.items()
        ]

    def known_as(self, op: str, dtype: str, kind: str) -> KnownFailure | None:
        """Return the entry that lists this fault as known, if there is one."""
        return next((k for k in self.known if k.kind == kind and k.covers(op, dtype)), None)

    def apply(self, spec: Spec, support: Support, case: Case, outcome: Outcome) -> Outcome:
        """Return the outcome with declared refusals and known failures marked as such."""
        if outcome.status != Status.FAULT:
            return outcome
        refused = {fault.kind for fault in outcome.faults} <= _REFUSALS
        if refused and (declaration := support.excludes(spec, case)):
            return Outcome(
                Status.UNSUPPORTED, reason=f"refused, outside the declared {declaration}"
            )
        known = [self.known_as(case.op, case.dtype, fault.kind) for fault in outcome.faults]
        pairs = zip(outcome.faults, known, strict=True)
        marked = tuple(fault.replace(known=bool(entry)) for fault, entry in pairs)
        outcome = dataclasses.replace(outcome, faults=marked)
        if all(known):
            reasons = "; ".join(entry.reason for entry in known if entry)
            return dataclasses.replace(outcome, status=Status.KNOWN_FAILURE, reason=reasons)
        return outcome

    def gates(self, op: str, dtype: str, kind: str) -> bool:
        """Return whether such a fault makes the command fail."""
        return KINDS[kind][0] in self._fail_on and not self.known_as(op, dtype, kind)

    def now_passing(self, records: Iterable[Record]) -> list[KnownFailure]:
        """Return the known failures whose cases were judged and no longer show them."""
        judged = collections.defaultdict(list)
        for record in (record for record in records if record.status in JUDGED):
            judged[record.op].append(record)
        fixed = []
        for entry in self.known:
            covered = [
                record for record in judged[entry.op] if entry.covers(record.op, record.dtype)
            ]
            if covered and not any(f.kind == entry.kind for r in covered for f in r.faults):
                fixed.append(entry)
        return fixed


def _known_failure(entry: Mapping[str, Any], ops: Collection[str]) -> KnownFailure:
    for key in entry:
        one_of("key, in known-failures,", key, ("op", "kind", "dtype", "reason"))
    if missing := [key for key in ("op", "kind", "reason") if not entry.get(key)]:
        raise HarnessError(f"the known failure {dict(entry)} needs a {missing[0]}")
    op = one_of("op, in known-failures,", entry["op"], ops)
    dtype = dtype_named(entry["dtype"]) if "dtype" in entry else ""
    return KnownFailure(
        op, one_of("kind of fault", entry["kind"], KINDS), str(entry["reason"]), dtype
    )

"""The inputs that an implementation declares that it takes, and the cases that follow from that.

The *declarations* come from `SUPPORTS` in its module, or from `[tool.harness.supports]`.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ...judging.spec import Spec
from ...model.case import FLOATS, LAYOUTS, WINDOWS, Case
from ...model.errors import HarnessError
from ...model.faults import PRECISIONS
from ...project.config import dtype_named, one_of, promises_named

# The most terms that the reference may compute for a case that was moved inside the declarations.
# Making two sizes equal can add very many.
_MAX_WORK = 2**27
_CASES_OUTSIDE = 2  # the cases that are kept outside each declaration of each op


@dataclass(frozen=True)
class Support:
    """The inputs that an implementation declares that it takes for one op. None means any.

    For example, `Support(dtypes=("float16",), sizes={"D": [64, 128]})`.
    """

    dtypes: tuple[str, ...] | None = None
    dims: tuple[int, ...] | None = None  # the values of the op's `dim` argument
    ranks: tuple[int, ...] | None = None  # of the first tensor
    layouts: tuple[str, ...] | None = None
    min_length: int = 0  # of a row, the elements that the op reduces over
    max_length: float = math.inf
    # The values that each named size may have.
    sizes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    equal_sizes: tuple[tuple[str, ...], ...] = ()  # the names of sizes that must be equal
    non_empty: bool = False
    precision: tuple[str, ...] = ()  # lower precisions that it computes in, such as "tf32"
    overwrites: tuple[str, ...] = ()  # the arguments that it may overwrite
    masked_lanes_are_zero: bool = False  # it relies on a masked load with no `other` giving 0
    invariants: tuple[str, ...] = ()  # the properties that it promises, such as determinism

    @functools.cached_property
    def limits_inputs(self) -> bool:
        """Whether anything besides invariants is declared."""
        return dataclasses.replace(self, invariants=()) != Support()

    def equalized(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Return the sizes, with those that must be equal all set to the largest among them."""
        equal = dict(sizes)
        for names in self.equal_sizes:
            present = [name for name in names if name in equal]
            equal |= dict.fromkeys(present, max((equal[name] for name in present), default=0))
        return equal

    def excludes(self, spec: Spec, case: Case) -> str:
        """Return the name of a declaration that the case falls outside, or an empty string."""
        if not self.limits_inputs:
            return ""
        tensors, sizes = spec.inputs.call(case).tensors, case.sizes
        rank = len(tensors[0].shape if tensors else case.shape)
        allowed = {dim % rank for dim in self.dims or () if -rank <= dim < rank}
        dim = spec.inputs.selected_dims(case)
        in_range = isinstance(dim, int) and -rank <= dim < rank
        dim_fits = dim is None or (in_range and dim % rank in allowed)
        layouts = {*case.layouts, *(tensor.layout for tensor in tensors)}
        outside = {
            "non-empty input": self.non_empty and not all(tensor.numel for tensor in tensors),
            "dtypes": self.dtypes is not None and not case.dtypes <= set(self.dtypes),
            "dims": self.dims is not None and not dim_fits,
            "ranks": self.ranks is not None and rank not in self.ranks,
            "layouts": self.layouts is not None and not layouts <= set(self.layouts),
            "lengths": not self.min_length <= spec.inputs.row_length(case) <= self.max_length,
            "sizes": any(
                sizes[n] not in declared_values
                for n, declared_values in self.sizes.items()
                if n in sizes
            ),
            "equal sizes": any(
                len({sizes[n] for n in names if n in sizes}) > 1 for names in self.equal_sizes
            ),
        }
        return next((name for name, is_outside in outside.items() if is_outside), "")

    def nearest_inside(self, spec: Spec, case: Case) -> Case | None:
        """Return the case, changed to the nearest dtype, sizes and layouts that are declared.

        The result is None if that changes nothing, leaves the case invalid or still outside the
        declarations, or makes its reference too slow.
        """
        inputs, moved = spec.inputs, case
        if self.dtypes is not None and case.dtype in FLOATS and case.dtype not in self.dtypes:
            floats = (dtype for dtype in inputs.dtypes if dtype in FLOATS and dtype in self.dtypes)
            moved = moved.replace(dtype=next(floats, case.dtype))
        sizes = self.equalized(case.sizes)
        for name, declared_values in self.sizes.items():
            if name in sizes and declared_values:
                sizes[name] = min((abs(size - sizes[name]), size) for size in declared_values)[1]
        moved = inputs.with_sizes(moved, sizes) if sizes != case.sizes else moved
        if self.layouts and "contiguous" in self.layouts:
            kept = (name if name in self.layouts else "contiguous" for name in moved.layouts)
            moved = moved.replace(layouts=kept)
        if moved == case or not inputs.is_valid(moved) or self.excludes(spec, moved):
            return None
        return moved if inputs.work(moved) <= max(inputs.work(case), _MAX_WORK) else None


def moved_inside_declarations(
    cases: Sequence[Case], supports: Mapping[str, Support], specs: Mapping[str, Spec]
) -> Iterator[Case]:
    """Yield the cases, each moved to the nearest input that the implementation declares.

    Otherwise a kernel for float16 alone, or for two head sizes, would refuse most of its cases.

    Then come a case for each declared size, and a few undeclared inputs, to see how they are
    refused.
    """
    outside: dict[tuple[str, str], list[Case]] = collections.defaultdict(list)
    first_inside: dict[str, Case] = {}
    for case in cases:
        support, spec = supports[case.op], specs[case.op]
        inside: Case | None = case
        if declaration := support.excludes(spec, case):
            outside[case.op, declaration].append(case)
            inside = support.nearest_inside(spec, case)
        if inside:
            first_inside.setdefault(case.op, inside)
            yield inside
    for op, case in first_inside.items():
        yield from _at_each_declared_size(case, supports[op], specs[op])
    for its_cases in outside.values():
        yield from its_cases[:_CASES_OUTSIDE]


def _at_each_declared_size(case: Case, support: Support, spec: Spec) -> Iterator[Case]:
    """Yield the case with each declared value of each size, or up to 16 values of a long list.

    The other cases have sizes near the edges of tiles, and so may miss these values.
    """
    for name, values in support.sizes.items():
        for value in values[:: math.ceil(len(values) / 16) or 1] if name in case.sizes else ():
            equal = (other for names in support.equal_sizes if name in names for other in names)
            names = [name, *(other for other in equal if other in case.sizes)]
            sized = spec.inputs.with_sizes(case, dict.fromkeys(names, value))
            if spec.inputs.is_valid(sized) and not support.excludes(spec, sized):
                yield sized


def parse_supports(
    declared: Any, ops: Collection[str], configured: Mapping[str, Any] | None = None
) -> dict[str, Support]:
    """Parse `{op: {key: value}}`. The entry under "*" holds for every op.

    `configured` is a second such table. It overrides `declared` key by key.
    """
    tables = (declared, configured or {})
    for table in tables:
        _require_entries_of_ops(table, ops)

    def entries_of(op: str) -> dict[str, Any]:
        """Return the keys that apply to the op, each with the value that takes precedence."""
        entries = (table.get(name, {}) for name in ("*", op) for table in tables)
        return {key: value for entry in entries for key, value in entry.items()}

    return {op: _support(entries_of(op)) for op in ops}


def _require_entries_of_ops(declared: Any, ops: Collection[str]) -> None:
    """Raise HarnessError unless `declared` maps "*" or names in `ops` to tables."""
    if not isinstance(declared, Mapping) or not all(
        isinstance(v, Mapping) for v in declared.values()
    ):
        raise HarnessError(f"supports must map op names to tables, not {declared!r}")
    for op in declared:
        try:
            one_of("op", op, [*ops, "*"])
        except HarnessError as error:
            raise HarnessError(f"in supports, {error} (an op of your own needs --spec)") from error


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
        elif name == "invariants":
            fields[name] = promises_named(items)
        elif name in ("non_empty", "masked_lanes_are_zero"):
            if type(value) is not bool:
                raise HarnessError(f"in supports, {key} is true or false, not {value!r}")
            fields[name] = value
        elif name == "overwrites":
            if not all(isinstance(item, str) for item in items):
                raise HarnessError(f"in supports, {key} takes arguments' names, not {value!r}")
            fields[name] = tuple(items)
        elif name in ("sizes", "equal_sizes"):
            expected_type = dict[str, list[int]] if name == "sizes" else tuple[tuple[str, ...], ...]
            listed = (
                {n: list(v) if isinstance(v, range) else v for n, v in value.items()}
                if isinstance(value, Mapping)
                else value
            )
            try:
                fields[name] = msgspec.convert(listed, expected_type)
            except msgspec.ValidationError as error:
                example = '{"D": [64, 128]}' if name == "sizes" else '[["L", "S"]]'
                raise HarnessError(
                    f"in supports, {key} is as in {example}, not {value!r}"
                ) from error
        elif name == "layouts":
            fields[name] = tuple(one_of("layout", item, (*LAYOUTS, WINDOWS)) for item in items)
        elif all(type(item) is int for item in (items if name in ("dims", "ranks") else [value])):
            fields[name] = tuple(items) if name in ("dims", "ranks") else value
        else:
            raise HarnessError(f"in supports, {key} takes whole numbers, not {value!r}")
    return Support(**fields)

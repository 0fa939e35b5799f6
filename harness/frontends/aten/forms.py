"""Choosing a few differing examples, or forms, of each overload.

An overload that OpInfo seldom calls borrows examples from its siblings: `add_.Scalar` from
`add.Tensor`, for example.

Siblings are overloads with the same base name. A "feature" is a fact that tells examples apart,
such as a tensor's rank or a flag's value. `works` says whether aten accepts a case.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...model.case import CASE_DTYPE, Case
from . import schemas
from .harvest import features
from .operands import BACKWARD_OF, Operand, operands, parse_operand, stated_op, with_shape

_MAX_FORMS = 8
_MAX_CANDIDATES = 80
_MAX_BORROWED = 24  # from one sibling


def forms_of(
    name: str, examples: Mapping[str, Sequence[Case]], works: Callable[[Case], bool]
) -> list[Case]:
    """Return examples that aten takes: the plainest, and then each that adds a new feature."""
    working: list[Case] = []
    for case in sorted(_candidates(name, examples), key=_plainness)[:_MAX_CANDIDATES]:
        variants = (
            case.replace(dtype=dtype, values=values)
            for dtype in dict.fromkeys(("float32", case.dtype, "int64"))
            for values in ("normal", "unit")
        )
        working += itertools.islice(filter(works, variants), 1)
    forms, seen = working[:1], set().union(*map(features, working[:1]))
    while len(forms) < _MAX_FORMS:
        novel = [case for case in working if features(case) - seen]
        if not novel:
            break
        best = max(novel, key=lambda case: (not _is_empty(case), len(features(case) - seen)))
        forms.append(best)
        seen |= features(best)
    return forms


def _candidates(name: str, examples: Mapping[str, Sequence[Case]]) -> list[Case]:
    """Return the overload's own examples, and those that it borrows."""
    op = schemas.overload(name)
    functional = schemas.name_of(schemas.functional(op))
    if schemas.out_names(op) and functional == name:
        return []  # nothing tells the shape of its `out`
    cases = list(examples.get(name, ()))
    lenders = [functional] if functional != name and functional in examples else []
    if len(cases) < 3:
        lenders += [other for other in schemas.siblings(name) if other not in (name, functional)]
    for lender in lenders:
        for example in sorted(examples.get(lender, ()), key=_plainness)[:_MAX_BORROWED]:
            cases += _borrowed(name, example)
    return list({case.id: case for case in cases}.values())[: 2 * _MAX_CANDIDATES]


def _borrowed(name: str, example: Case) -> Iterator[Case]:
    """Yield a sibling's example as calls of this overload, matched by name and by position."""
    if example.arg(BACKWARD_OF):
        yield example.replace(op=name)
        return
    wanted, offered = (schemas.parameters(schemas.overload(op)) for op in (name, example.op))
    by_position = dict(zip(wanted, offered, strict=False))
    by_name = {key: key if key in offered else by_position.get(key, "") for key in wanted}
    for sources, shape in itertools.product((by_name, by_position), (example.shape, ())):
        tensor, args = str(Operand(CASE_DTYPE, shape)), {}
        fillers = {"Tensor": tensor, "bool": False, "int": 0, "number": 2, "float": 0.5}
        for key, argument in wanted.items():
            kind, value = schemas.kind_of(argument), example.arg(sources.get(key, ""))
            if value is not None and kind != "Generator":
                args[key] = _converted(value, kind, tensor)
            elif not schemas.is_optional(argument):
                args[key] = fillers.get(kind, (0,))
        yield with_shape(example.replace(op=name, args=args))


def _converted(value: Any, kind: str, tensor: str) -> Any:
    """Convert a sibling's argument to the schema type `kind`, such as `Tensor` or `bool`.

    `tensor` is the text, such as `T[4,5]`, that replaces a number where a tensor is needed.
    """
    if kind == "Tensor" and isinstance(value, int | float):
        return tensor
    if kind != "Tensor" and parse_operand(value):
        return 0.5 if kind == "float" else 2
    if kind == "bool":
        return bool(value)
    if kind.startswith("List"):
        return value if isinstance(value, tuple) else (value,)
    return value[0] if isinstance(value, tuple) and value else value


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in operands(case).values()] or [case.shape]


def _is_empty(case: Case) -> bool:
    return any(0 in shape for shape in _shapes(case))


def _plainness(case: Case) -> tuple[Any, ...]:
    """Return a sort key that puts first the examples with ordinary tensors of about two dims."""
    shapes, known = _shapes(case), schemas.parameters(stated_op(case))
    has_number_for_tensor = any(
        name in known and schemas.kind_of(known[name]) == "Tensor" and not parse_operand(value)
        for name, value in case.args
    )
    return (
        _is_empty(case),
        has_number_for_tensor,
        any(tensor.is_data and tensor.dtype != CASE_DTYPE for tensor in operands(case).values()),
        not all(shapes),
        any(1 in shape for shape in shapes),
        abs(len(shapes[0]) - 2.2),
        len(case.args),
    )

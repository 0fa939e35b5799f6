"""Choosing a few differing example calls of each overload.

An overload that OpInfo seldom calls borrows examples from its siblings, which are the overloads
with the same base name: `add_.Scalar` borrows from `add.Tensor`, for example.

`features` gives the facts that tell examples apart, such as a tensor's rank or a flag's value.
`works` says whether aten accepts a case.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...model.case import CASE_DTYPE, Case
from . import schemas
from .harvest import features
from .operands import BACKWARD_OF, Operand, forward_op, operands, parse_operand, with_shape

_MAX_EXAMPLES = 8
_MAX_CANDIDATES = 80
_MAX_BORROWED = 24  # from one sibling


def choose_examples(
    name: str, examples: Mapping[str, Sequence[Case]], works: Callable[[Case], bool]
) -> list[Case]:
    """Return examples that aten takes: the plainest, and then each that adds a new feature."""
    accepted: list[Case] = []
    for case in sorted(_candidates(name, examples), key=_simplest_first)[:_MAX_CANDIDATES]:
        variants = (
            case.replace(dtype=dtype, values=values)
            for dtype in dict.fromkeys(("float32", case.dtype, "int64"))
            # An op that takes probabilities may accept only the second input distribution.
            for values in ("normal", "unit")
        )
        accepted += itertools.islice(filter(works, variants), 1)
    chosen, seen = accepted[:1], set().union(*map(features, accepted[:1]))
    while len(chosen) < _MAX_EXAMPLES:
        novel = [case for case in accepted if features(case) - seen]
        if not novel:
            break
        best = max(novel, key=lambda case: (not _is_empty(case), len(features(case) - seen)))
        chosen.append(best)
        seen |= features(best)
    return chosen


def _candidates(name: str, examples: Mapping[str, Sequence[Case]]) -> list[Case]:
    """Return the overload's own examples, and those that it borrows."""
    op = schemas.overload(name)
    functional = schemas.name_of(schemas.functional(op))
    if schemas.out_names(op) and functional == name:
        return []  # nothing tells the shape of its `out`
    cases = list(examples.get(name, ()))
    # `functional` is the sibling that writes no argument, such as `add` for `add_` and `add.out`.
    lenders = [functional] if functional != name and functional in examples else []
    if len(cases) < 3:
        lenders += [other for other in schemas.siblings(name) if other not in (name, functional)]
    for lender in lenders:
        for example in sorted(examples.get(lender, ()), key=_simplest_first)[:_MAX_BORROWED]:
            cases += _borrowed(name, example)
    return list({case.id: case for case in cases}.values())[: 2 * _MAX_CANDIDATES]


def _borrowed(name: str, example: Case) -> Iterator[Case]:
    """Yield a sibling's example as calls of this overload, some of which aten may refuse.

    The arguments are matched by name, and again by position. A required one that the example lacks
    is made up. A made-up tensor is tried with the example's shape, and with no dims.
    """
    # A backward op's example holds the arguments of its forward op, which need no matching.
    if example.arg(BACKWARD_OF):
        yield example.replace(op=name)
        return
    wanted, offered = (schemas.parameters(schemas.overload(op)) for op in (name, example.op))
    by_position = dict(zip(wanted, offered, strict=False))
    by_name = {key: key if key in offered else by_position.get(key, "") for key in wanted}
    for sources, shape in itertools.product((by_name, by_position), (example.shape, ())):
        tensor_text, args = str(Operand(CASE_DTYPE, shape)), {}
        defaults_by_type = {
            "Tensor": tensor_text,
            "bool": False,
            "int": 0,
            "number": 2,
            "float": 0.5,
        }
        for key, argument in wanted.items():
            schema_type, value = schemas.type_name(argument), example.arg(sources.get(key, ""))
            if value is not None and schema_type != "Generator":
                args[key] = _converted(value, schema_type, tensor_text)
            elif not schemas.is_optional(argument):
                args[key] = defaults_by_type.get(schema_type, (0,))
        yield with_shape(example.replace(op=name, args=args))


def _converted(value: Any, schema_type: str, tensor_text: str) -> Any:
    """Convert a sibling's argument to the schema type `schema_type`, such as `Tensor` or `bool`.

    `tensor_text` is the text, such as `T[4,5]`, that replaces a number where a tensor is needed.
    """
    if schema_type == "Tensor" and isinstance(value, int | float):
        return tensor_text
    if schema_type != "Tensor" and parse_operand(value):
        return 0.5 if schema_type == "float" else 2
    if schema_type == "bool":
        return bool(value)
    if schema_type.startswith("List"):
        return value if isinstance(value, tuple) else (value,)
    return value[0] if isinstance(value, tuple) and value else value


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in operands(case).values()] or [case.shape]


def _is_empty(case: Case) -> bool:
    return any(0 in shape for shape in _shapes(case))


def _simplest_first(case: Case) -> tuple[Any, ...]:
    """Return a sort key that puts first the examples with ordinary tensors of about two dims."""
    shapes, known = _shapes(case), schemas.parameters(forward_op(case))
    has_number_for_tensor = any(
        name in known and schemas.type_name(known[name]) == "Tensor" and not parse_operand(value)
        for name, value in case.args
    )
    return (
        _is_empty(case),
        has_number_for_tensor,
        # A tensor of plain numbers, as opposed to indices or a mask, has a fixed dtype.
        any(tensor.is_data and tensor.dtype != CASE_DTYPE for tensor in operands(case).values()),
        not all(shapes),  # a tensor has no dims
        any(1 in shape for shape in shapes),
        abs(len(shapes[0]) - 2.2),  # two dims come first, then three, then one
        len(case.args),
    )

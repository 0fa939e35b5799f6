"""The forms of an overload's calls: a few examples that differ, its own or its siblings'."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...model.case import FOLLOWS, Case
from . import schemas
from .harvest import features
from .operands import BACKWARD_OF, Operand, operand, operands, with_shape

_MOST_FORMS, _MOST_TRIED = 8, 80
Works = Callable[[Case], bool]


def _converted(value: Any, kind: str, shape: tuple[int, ...]) -> Any:
    if kind == "Tensor" and isinstance(value, int | float):
        return str(Operand(FOLLOWS, shape))
    if kind != "Tensor" and operand(value):
        return 0.5 if kind == "float" else 2
    if kind == "bool":
        return bool(value)
    if kind.startswith("List") and not isinstance(value, tuple):
        return (value,)
    return value[0] if isinstance(value, tuple) and value and not kind.startswith("List") else value


def _borrowed(name: str, example: Case) -> Iterator[Case]:
    """A sibling's example, with its arguments matched by name, and by place."""
    if example.arg(BACKWARD_OF):
        yield example.replace(op=name)
        return
    wanted, theirs = (schemas.parameters(schemas.overload(each)) for each in (name, example.op))
    by_place = dict(zip(wanted, theirs, strict=False))
    for sources in ({own: own if own in theirs else by_place.get(own) for own in wanted}, by_place):
        for shape in (example.shape, ()):
            given = {own: example.arg(source) for own, source in sources.items() if source}
            args = {
                n: _converted(x, schemas.kind_of(wanted[n]), shape)
                for n, x in given.items()
                if x is not None and schemas.kind_of(wanted[n]) != "Generator"
            }
            needed = (n for n, a in wanted.items() if n not in args and not schemas.is_optional(a))
            fillers = {
                "Tensor": str(Operand(FOLLOWS, shape)),
                "bool": False,
                "int": 0,
                "number": 2,
                "float": 0.5,
            }
            args |= {n: fillers.get(schemas.kind_of(wanted[n]), (0,)) for n in needed}
            yield with_shape(example.replace(op=name, args=args))


def _is_typed(case: Case) -> bool:
    """The bindings take a number for some tensors, and a Python kernel is then given the number."""
    known = schemas.parameters(schemas.overload(case.arg(BACKWARD_OF) or case.op))
    return all(
        operand(x) for n, x in case.args if n in known and schemas.kind_of(known[n]) == "Tensor"
    )


def _plainness(case: Case) -> tuple[Any, ...]:
    shapes = [each.shape for each in operands(case).values()] or [case.shape]
    sizes = [size for shape in shapes for size in shape]
    fixed = any(each.dtype != FOLLOWS and each.is_data for each in operands(case).values())
    return (
        0 in sizes,
        not _is_typed(case),
        fixed,
        not all(shapes),
        1 in sizes,
        abs(len(shapes[0]) - 2.2),
        len(case.args),
    )


def forms_of(name: str, examples: Mapping[str, Sequence[Case]], works: Works) -> list[Case]:
    """The plainest first. Each of the others has something that those before it lack."""
    op = schemas.overload(name)
    pure = schemas.name_of(schemas.functional(op))
    if schemas.outs(op) and pure == name:
        return []
    own = list(examples.get(name, ()))
    lenders = [pure] if pure != name and pure in examples else []
    if len(own) < 3:
        lenders += [each for each in schemas.siblings(name) if each not in (name, pure)]
    lent = (
        case
        for each in lenders
        for x in sorted(examples.get(each, ()), key=_plainness)[:24]
        for case in _borrowed(name, x)
    )
    candidates = list({case.id: case for case in (*own, *lent)}.values())[: _MOST_TRIED * 2]
    working = []
    for case in sorted(candidates, key=_plainness)[:_MOST_TRIED]:
        tried = (
            case.replace(dtype=dtype, values=values)
            for dtype in dict.fromkeys(("float32", case.dtype, "int64"))
            for values in ("normal", "unit")
        )
        if found := next(filter(works, tried), None):
            working.append(found)
    forms, seen = working[:1], set().union(*map(features, working[:1]))
    while working and len(forms) < _MOST_FORMS:
        best = max(
            working,
            key=lambda case: (
                len(features(case) - seen) > 0,
                not _plainness(case)[0],
                len(features(case) - seen),
            ),
        )
        if features(best) <= seen:
            break
        forms.append(best)
        seen |= features(best)
    return forms

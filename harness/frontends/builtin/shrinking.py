"""How a case over rows becomes simpler, and the traits that are its own."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...inputs.traits import common_traits
from ...model.case import FLOATS, Case

if TYPE_CHECKING:
    from .calls import RowCalls


def simpler(spec: "RowCalls", case: Case) -> Iterator[Case]:
    yield from (case.with_args(**{name: None}) for name, _ in case.args if name != "dim")
    plain = case.replace(dtype="float32")
    yield plain if case.dtype in FLOATS else plain.replace(values=spec.recipes[0])
    recipes = list(spec.recipes_for(case))
    if case.values in recipes:
        yield from (
            case.replace(values=recipe) for recipe in recipes[: recipes.index(case.values)][:2]
        )

    rank, dim, dims = len(case.shape), case.arg("dim"), spec.dims(case)
    if isinstance(dim, tuple) and dim:
        yield from (case.replace(dim=one) for one in dim)
    if isinstance(dim, int) and -rank <= dim < rank:
        yield case.replace(dim=dim % rank)
        kept = [size for d, size in enumerate(case.shape) if d not in dims]
        yield case.replace(shape=[*kept, case.shape[dim]], dim=rank - 1)
    if dim is None or (isinstance(dim, int) and -rank <= dim < rank):
        for drop in range(rank) if rank > 1 else ():
            smaller = case.replace(shape=case.shape[:drop] + case.shape[drop + 1 :])
            if dim is None:
                yield smaller
            elif drop != dims[0]:
                yield smaller.replace(dim=dims[0] - (drop < dims[0]))


def traits(spec: "RowCalls", case: Case) -> list[str]:
    rank, dim = len(case.shape), case.arg("dim")
    in_range = not isinstance(dim, int) or -max(rank, 1) <= dim < max(rank, 1)
    conditions = {
        "integer or bool input": case.dtype not in FLOATS,
        "a 0-d tensor": not rank,
        "a list of dims": isinstance(dim, tuple),
        "a dim out of range": not in_range,
        "a negative dim": isinstance(dim, int) and dim < 0 and in_range,
        "a dim other than the last": rank > 0 and in_range and rank - 1 not in spec.dims(case),
    }
    return [
        *(f"`{name}=`" for name, _ in case.args if name not in spec.required),
        *common_traits(case, spec.call(case), [case.values]),
        *(trait for trait, holds in conditions.items() if holds),
    ]

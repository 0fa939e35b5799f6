"""The signature of an op over rows at one rank. Its cases hold a plain shape, such as `3x5x7`.

A row is the set of elements that the op reduces over. A `Choice` is an argument with several values
to try.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...inputs.parameters import Choice, TensorParameter
from ...inputs.signature import Signature
from ...inputs.sizes import Dim, Size, Sizes
from ...inputs.traits import ZERO_DIMS
from ...model.case import Case

# The dims of the case's shape that each sort of tensor has.
TENSOR_SHAPES = {"full": slice(None), "last": slice(-1, None), "rows": slice(-1)}


@dataclass(frozen=True)
class RowSignature(Signature):
    """A signature with one size for each dim of the case's shape.

    Attributes:
        along_last_dim: Whether a row is always the last dim. Otherwise an argument selects the dims
            of a row or, if there is no such argument, the whole tensor is one row.
    """

    along_last_dim: bool = False

    @classmethod
    def of_rank(
        cls,
        rank: int,
        op: str,
        tensors: Mapping[str, str],
        choices: Sequence[Choice],
        dtypes: tuple[str, ...],
        plain_values: str,
        along_last_dim: bool,
    ) -> "RowSignature":
        """Return the signature at a rank. `tensors` maps each name to a key of `TENSOR_SHAPES`."""
        # Each outer dim is 4 and the last is 64, also while another size is varied (`small`). Only
        # the last is swept, that is, tried at values around the usual tile sizes.
        sizes = [Size(f"dim {index}", 4, small=4, is_swept=False) for index in range(rank - 1)]
        sizes += [Size(f"dim {rank - 1}", 64, small=64)] if rank else []
        dims = tuple(Dim((size.name,)) for size in sizes)
        parameters = [
            TensorParameter(n, dims[TENSOR_SHAPES[shape_name]]) for n, shape_name in tensors.items()
        ]
        return cls(
            op,
            (*parameters, *choices),
            tuple(sizes),
            dtypes,
            plain_values,
            traits=() if rank else (ZERO_DIMS,),
            along_last_dim=along_last_dim,
        )

    @property
    def first_dims(self) -> Sequence[Dim]:
        """Return the dims to which a shape given by the user refers: all of the case's."""
        return [Dim((size.name,)) for size in self.sizes]

    @property
    def _dim_choice(self) -> Choice | None:
        return next((choice for choice in self.choices if choice.selects_dims), None)

    def sizes_of(self, case: Case) -> dict[str, int]:
        return dict(zip(self.size_named, case.shape, strict=False))

    def write_sizes(self, case: Case, sizes: Sizes) -> Case:
        return case.replace(shape=sizes.values())

    def row_dims(self, case: Case, rank: int) -> Sequence[int]:
        """Return the dims that the op reduces over in this case, counted from the front."""
        if self.along_last_dim or not rank:
            return range(rank)[-1:]
        selected = case.arg(self._dim_choice.name, ()) if self._dim_choice else ()
        dims = (selected,) if isinstance(selected, int) else selected or range(rank)
        return sorted({dim % rank for dim in dims})

    def admits(self, case: Case) -> bool:
        """Return whether the case has a shape with no named sizes, and gives every argument.

        A dtype or a dim that the op must refuse is admitted, so that the refusal is tested.
        """
        has_rows = bool(case.shape) or not self.along_last_dim
        return has_rows and not case.names and self.gives_every_argument(case)

    def extents(self, case: Case) -> dict[str, int]:
        """Return the row length and the row count, each keyed by the phrase that reports it."""
        length = math.prod(case.shape[dim] for dim in self.row_dims(case, len(case.shape)))
        has_rows = self.along_last_dim or self._dim_choice
        phrase = "a row of at least {:,} elements" if has_rows else "at least {:,} elements"
        return {phrase: length, "at least {:,} rows": case.numel // max(length, 1)}

    def without_each_dim(self, case: Case) -> Iterator[Case]:
        """Yield the case with each dim removed in turn, other than the dim that the op reduces."""
        rank, choice = len(case.shape), self._dim_choice
        for dropped in range(rank) if rank > 1 else ():
            smaller = case.replace(shape=case.shape[:dropped] + case.shape[dropped + 1 :])
            if choice is None:
                yield smaller
            elif type(dim := case.arg(choice.name)) is int and -rank <= dim < rank:
                dim %= rank
                if dim != dropped:
                    yield smaller.with_args(**{choice.name: dim - 1 if dropped < dim else dim})

"""The inputs of an op over rows: a signature for each rank, and hand-picked extra cases.

A row is the set of elements that the op reduces over. The plainest choice is the default one, which
a failing case shrinks towards. `case.values` is the name of a case's input distribution.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...inputs.call import Call
from ...inputs.distributions import DISTRIBUTIONS
from ...inputs.op_inputs import OpInputs
from ...inputs.parameters import Choice, TensorParameter
from ...inputs.signature import Signature
from ...inputs.sizes import Sizes
from ...model.case import FLOATS, Case
from ...model.errors import HarnessError
from ...project.config import one_of
from . import table, timed_table
from .signature import RowSignature

_RANKS = (2, 1, 3, 4, 5, 0)  # the first gets most of the generated cases


class RowInputs(OpInputs):
    """The inputs of an op over rows. A subclass sets these attributes.

    Attributes:
        tensors: The name of each tensor argument, with how much of the case's shape it has: `full`
            (all of it), `last` (its last dim) or `rows` (all but its last dim).
        distributions: The input distributions for floats. The first is the plainest, and the second
            is one in which a single dropped element shows.
        along_last_dim: Whether a row is always the last dim.
        overwrites_input: Whether the op fills its tensor without reading it.
    """

    # The hand-picked cases already cover each dtype, and combine sizes with layouts and arguments,
    # so the generator need not.
    gets_many_cases = False
    lists_every_dtype = True
    lists_combinations = True
    tensors: Mapping[str, str] = {"x": "full"}
    distributions: tuple[str, ...] = ("normal",)
    along_last_dim = False
    overwrites_input = False

    def __init__(self, name: str, dtypes: Sequence[str]) -> None:
        self.name, self.dtypes = name, tuple(dtypes)
        self._signature_of_rank = functools.cache(self._make_signature)

    def choices(self, rank: int) -> Sequence[Choice]:
        """Return the op's arguments other than tensors, with their values at this rank."""
        return ()

    @property
    def takes_dim(self) -> bool:
        return any(choice.selects_dims for choice in self.choices(1))

    def _make_signature(self, rank: int) -> RowSignature:
        return RowSignature.of_rank(
            rank,
            self.name,
            self.tensors,
            self.choices(rank),
            self.dtypes,
            self.distributions[0],
            self.along_last_dim,
        )

    @functools.cached_property
    def signatures(self) -> Sequence[Signature]:
        return [self._signature_of_rank(rank) for rank in _RANKS if rank or not self.along_last_dim]

    def signature(self, case: Case) -> Signature:
        return self._signature_of_rank(len(case.shape))

    def arrange(self, case: Case, leaves: list[Any]) -> Call:
        """Return a call with the tensors by position, and each argument that is given by name."""
        count, choices = len(self.tensors), self.signature(case).choices
        named = zip((choice.name for choice in choices), leaves[count:], strict=True)
        return Call.of(leaves[:count], {name: value for name, value in named if value is not None})

    def case(self, shape: Sequence[int], dim: int = -1, dtype: str = "float32") -> Case:
        """Return the plainest case of a shape. `dim` is used if the op takes one."""
        signature = self._signature_of_rank(len(shape))
        selected = {choice.name: dim for choice in signature.choices if choice.selects_dims}
        case = signature.blank_case().replace(shape=shape, dtype=dtype).with_args(**selected)
        return case.replace(values=self.suited_distributions(case)[0])

    def row_dims(self, case: Case) -> tuple[int, ...]:
        """Return the dims of the case's shape that form a row, counted from the front."""
        return tuple(self.signature(case).row_dims(case, len(case.shape)))

    def elements(self, case: Case) -> int:
        return case.numel

    def size_names(self, case: Case) -> list[str]:
        """Return the names of the dims in the order to shrink them, with those of a row last."""
        names, row_dims = list(self.signature(case).size_named), self.row_dims(case)
        return sorted(names, key=lambda name: names.index(name) in row_dims)

    def suited_distributions(self, case: Case) -> Sequence[str]:
        """Return the distributions that suit the case's dtypes, the plainest first."""
        return self.distributions if case.dtype in FLOATS else ("integers",)

    def plain_distributions(self, case: Case) -> Sequence[str]:
        """Return the input distributions that a failing case may shrink to."""
        suited = self.suited_distributions(case)
        return suited[:2] if case.values in suited else ()

    def special_distributions(self, case: Case) -> Sequence[str]:
        """Return the distributions that suit the case, except the first and plainest."""
        return self.suited_distributions(case)[1:]

    def distribution_of(self, case: Case, tensor: TensorParameter) -> str:
        """Return the case's distribution for the first tensor, and "normal" for the others.

        If that distribution is "whole", whose small integers make sums exact, every tensor gets it.
        """
        is_first = tensor.name == next(iter(self.tensors))
        return case.values if is_first or case.values == "whole" else "normal"

    def describe_values(self, case: Case, tensor: TensorParameter) -> str:
        return "" if self.overwrites_input else self.distribution_of(case, tensor)

    def with_dtype(self, case: Case, dtype: str) -> Case:
        """Return the case in another dtype, with another distribution if its own does not suit it.

        A distribution that only a hand-picked case uses is kept from one float dtype to another.
        """
        converted = case.replace(dtype=dtype)
        suited = self.suited_distributions(converted)
        has_unlisted_values = case.values not in self.distributions and case.dtype in FLOATS
        keeps_values = case.values in suited or (has_unlisted_values and dtype in FLOATS)
        return converted if keeps_values else converted.replace(values=suited[0])

    def extra_cases(self) -> Iterator[Case]:
        """Yield the op's hand-picked cases, which add to the generated ones."""
        return table.row_cases(self)

    def extra_gradient_cases(self) -> Iterator[Case]:
        """Yield the op's hand-picked cases for the backward pass."""
        return table.gradient_cases(self)

    def standard_cases(self) -> Iterator[Case]:
        """Yield the cases that every benchmark of this op times."""
        return timed_table.standard_row_cases(self)

    def listed_cases(self) -> Mapping[Case, bool]:
        """Return the hand-picked cases, each with whether `--profile quick` runs it."""
        return {case: table.is_quick(self, case) for case in self.extra_cases()}

    def listed_gradient_cases(self) -> Mapping[Case, bool]:
        return {case: table.is_quick(self, case) for case in self.extra_gradient_cases()}

    def listed_timed_cases(self, seed: int, small: bool) -> Sequence[Case]:
        """Return the cases to time. If `small`, they are cut down for Triton's interpreter."""
        cases = [*self.standard_cases(), *timed_table.seeded_cases(self, seed)]
        return list(map(timed_table.for_the_interpreter, cases)) if small else cases

    def case_of_shape(self, shape: Sizes | Sequence[int] | None, dtype: str) -> Case:
        if not isinstance(shape, Sequence) or not all(type(n) is int and n >= 0 for n in shape):
            raise HarnessError(
                f"{self.name} has no named sizes, and takes a shape such as (4, 33), not {shape!r}"
            )
        return self.case(shape, -1, dtype)

    def with_distribution(self, case: Case, distribution: str) -> Case:
        known = {*DISTRIBUTIONS, *self.distributions}
        return case.replace(values=one_of("input distribution", distribution, known))

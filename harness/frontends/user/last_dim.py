"""The inputs of a user's op whose tensors are described as `full`, `last` or `rows`.

All its tensors follow one shape: `full` has all of that shape, `last` only its last dim (like a
weight), and `rows` all but its last dim. The "values" here are names of input distributions.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...inputs.parameters import Choice
from ...inputs.sizes import Sizes
from ...model.case import HUGE, Case
from ...model.errors import HarnessError
from ...project import cells
from ..rows.inputs import RowInputs
from .inputs import choices_of, value_for_label

_USUAL_VALUES = ("normal", "peak", "spike", "positive", "wide", "ramp", "offset", "nan")
# These are tried at one or two shapes only.
_MORE_VALUES = ("ties", "zero_rows", "tiny", "halves", "negative", "thousands", "whole", "constant")


class LastDimInputs(RowInputs):
    """The inputs of an op that works along the last dim of tensors of any rank."""

    along_last_dim = True

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, str],
        arguments: Mapping[str, Sequence[Any]],
        dtypes: Sequence[str],
        distributions: Sequence[str] | None,
    ) -> None:
        super().__init__(name, dtypes)
        self.tensors, self._arguments = tensors, arguments
        self.distributions = tuple(distributions or _USUAL_VALUES)
        self._more_values = () if distributions else _MORE_VALUES

    def choices(self, rank: int) -> Sequence[Choice]:
        return choices_of(self._arguments)

    def argument(self, case: Case, choice: Choice) -> Any:
        """Return the value to pass for an argument, of which the case holds only a label."""
        return value_for_label(case.arg(choice.name), self._arguments[choice.name])

    def is_valid(self, case: Case) -> bool:
        """Also require a dtype that the op takes, and tensors that fit in memory or need none."""
        fits = case.numel < HUGE or case.tests_overflow
        return super().is_valid(case) and case.dtype in self.dtypes and fits

    def extra_cases(self) -> Iterator[Case]:
        """Yield the hand-picked cases of any op over rows, and more arguments and distributions."""
        yield from super().extra_cases()
        # "spike" has one element that grows with the row's length. The fixed one of "peak" would be
        # lost in the rounding error of so long a sum, so a kernel could drop it unnoticed.
        if "spike" in self.distributions:
            yield from (self.case((1, n)).replace(values="spike") for n in (131072, 2**20 + 1))
        # `choices` takes the tensors' rank, and `case` takes a shape, a dim and a dtype.
        for labels in itertools.product(*(choice.labels for choice in self.choices(2))):
            named = dict(zip(self._arguments, labels, strict=True))
            yield from (self.case((5, 37), -1, dtype).with_args(**named) for dtype in self.dtypes)
        for values, dtype in itertools.product(self._more_values, self.dtypes):
            yield self.case((5, 37), -1, dtype).replace(values=values)
            if values in ("ties", "whole"):
                yield self.case((2, 4097), -1, dtype).replace(values=values)
        if "constant" in self._more_values:  # the errors of a narrow accumulator then add up
            yield from (self.case((2, 4097), -1, d).replace(values="constant") for d in self.dtypes)

    def extra_gradient_cases(self) -> Iterator[Case]:
        yield from super().extra_gradient_cases()
        yield from (self.case(shape) for shape in ((1, 6145), (3, 70001), (1025, 3)))

    def case_of_row(self, shape: Sizes | Sequence[int], dtype: str, row: Mapping[str, str]) -> Case:
        """Return the case for one line of a cases file. `row` has the text of each column."""
        case = self.case_of_shape(shape, dtype)
        if len(cells.dims_of(row.get("dim", ""), len(case.shape))) > 1:
            raise HarnessError(f"{self.name} takes one dim, not {row['dim']}")
        if row.get("out_dtype"):
            raise HarnessError(f"{self.name} takes no out_dtype")
        return case

    def describe(self) -> dict[str, Any]:
        tensors = (f"{name}: {shape}" for name, shape in self.tensors.items())
        return {"signatures": [f"{self.name}({', '.join([*tensors, *map(str, self.choices(1))])})"]}

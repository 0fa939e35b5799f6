"""`log_softmax(x, dim, half_to_float=False)`."""

from collections.abc import Iterator

import torch

from ...inputs.parameters import Choice
from ...model.case import Case
from ..rows import table
from .op import Bound, BuiltInOp
from .rounding import FIXED_ROUNDINGS, accumulator, finite, in_extended_precision
from .softmax_family import DISTRIBUTIONS, extended_log_softmax, sum_of_exps


class LogSoftmax(BuiltInOp):
    name = "log_softmax"
    positional = ("dim", "half_to_float")
    options = (Choice("half_to_float", (None, False, True), is_option=True),)
    distributions = DISTRIBUTIONS

    def reference(self, x: torch.Tensor, dim: int, half_to_float: bool = False) -> torch.Tensor:
        if half_to_float and x.is_cpu:  # the CPU refuses this flag, so imitate CUDA
            return torch._log_softmax(x.float(), dim, False)
        return torch._log_softmax(x, dim, half_to_float)

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        """Return the exact result for some whole rows, and the error allowed in each element.

        The error is that of a fixed number of roundings, plus that of the row's sum of exps. `acc`
        is the `finfo` of the dtype in which a kernel should accumulate.
        """
        x, dims, acc = inputs[0].double(), self.row_dims(case), accumulator(inputs[0].dtype)
        if case.dtype == "float64":
            exact_values = in_extended_precision(lambda x: extended_log_softmax(x, dims), x)
        else:
            exact_values = x.log_softmax(case.arg("dim"))
        fixed_error = FIXED_ROUNDINGS * acc.eps * (1 + finite(exact_values).abs())
        return Bound(
            exact_values, fixed_error + sum_of_exps(x, dims, acc).relative_error + acc.tiny
        )

    def is_valid(self, case: Case) -> bool:
        return super().is_valid(case) and (case.dtype == "float16" or not case.arg("half_to_float"))

    def extra_cases(self) -> Iterator[Case]:
        """Yield the hand-picked cases of any op over rows, and some with `half_to_float`."""
        yield from super().extra_cases()
        yield from (
            case.replace(half_to_float=True) for case in table.kernel_path_cases(self, "float16")
        )
        for shape, dim in (((5, 37), 1), ((0, 4), 1), ((), 0)):
            yield self.case(shape, dim, "float16").replace(half_to_float=True)
        yield self.case((5, 37), 1, "float16").replace(half_to_float=True, values="masked_lowest")

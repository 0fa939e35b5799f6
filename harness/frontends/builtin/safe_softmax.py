"""`safe_softmax(x, dim, dtype=None)`."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from ...inputs.parameters import Choice
from ...model.case import FLOATS, Case
from ..rows import table
from .op import Backward, Bound, BuiltInOp
from .rounding import FIXED_ROUNDINGS, accumulator, finite, in_extended_precision, row_sums
from .softmax_family import DISTRIBUTIONS, extended_log_softmax, sum_of_exps


class SafeSoftmax(BuiltInOp):
    name = "safe_softmax"
    aliases = ("_safe_softmax",)
    dtypes = (*FLOATS, "int64", "bool")
    distributions = DISTRIBUTIONS
    options = (Choice("dtype", (None, None, None, None, *FLOATS), is_option=True),)

    def reference(
        self, x: torch.Tensor, dim: int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return torch.ops.aten._safe_softmax.default(x, dim, dtype)

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        """Return the exact result for some whole rows, and the error allowed in each element."""
        dtype = getattr(torch, case.arg("dtype", case.dtype))
        x, dims, acc = inputs[0].to(dtype).double(), self.row_dims(case), accumulator(dtype)
        if dtype == torch.float64:
            exact_values = in_extended_precision(lambda x: np.exp(extended_log_softmax(x, dims)), x)
        else:
            exact_values = x.softmax(case.arg("dim"))
        exact_values = exact_values.masked_fill(row_sums(inputs[0] != -math.inf, dims) == 0, 0.0)
        exps = sum_of_exps(x, dims, acc)
        # `FIXED_ROUNDINGS` covers the steps whose error does not grow with the row's length, and
        # `exps.relative_error` covers the sum. `finite` turns NaN and infinities into 0.
        relative_error = (
            FIXED_ROUNDINGS * acc.eps * (1 + finite(x - exps.row_max).abs()) + exps.relative_error
        )
        return Bound(exact_values, finite(exact_values) * relative_error + acc.tiny)

    def gradient_slack(self, case: Case, backward: Backward, index: int) -> torch.Tensor:
        """Return the error allowed in the gradient, beyond one ulp.

        `backward` holds the tensors of the reference's backward pass. `index` says which input's
        gradient is meant, and this op has only one.
        """
        terms, x = backward.grad_output * finite(backward.output), backward.inputs[0]
        slack = self.softmax_gradient_slack(case, backward, terms, backward.gradients[0])
        # If the row's maximum is subtracted under autograd, that element also gets the sum of all
        # the row's gradients, which is 0 only in exact arithmetic.
        dims = tuple(self.row_dims(case))
        row_sum_error = FIXED_ROUNDINGS * accumulator(x.dtype).eps * row_sums(terms.abs(), dims)
        return slack + (x == x.amax(dims, keepdim=True)) * row_sum_error

    def extra_cases(self) -> Iterator[Case]:
        """Yield the hand-picked cases of any op over rows, and some with each cast of `dtype=`."""
        yield from super().extra_cases()
        for source in self.dtypes:
            for dtype in FLOATS:
                case = self.case((5, 37), 1, source).with_args(dtype=dtype)
                yield case
                if source in FLOATS and source != dtype:
                    # The cast comes before the arithmetic, but after masked rows are found.
                    yield from (
                        case.replace(values=values) for values in ("offset", "masked_lowest")
                    )
                # "past_half" has integers from 2048 on, which half precision must round.
                if source == "int64":
                    yield case.replace(values="past_half")
        for source, dtype in (("float32", "float16"), ("float16", "float32")):
            yield from (
                case.with_args(dtype=dtype) for case in table.kernel_path_cases(self, source)
            )
        yield self.case((0, 4)).with_args(dtype="float16")

"""`logsumexp(x, dim, keepdim=False)`."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import torch

from ...model.case import FLOATS, INTEGERS, Case
from ..rows import table
from .op import KEEPDIM, Backward, Bound, BuiltInOp
from .rounding import FIXED_ROUNDINGS, accumulator, finite, gradient_error, in_extended_precision
from .softmax_family import DISTRIBUTIONS, sum_of_exps


class LogSumExp(BuiltInOp):
    name = "logsumexp"
    positional = ("dim", "keepdim")
    dtypes = FLOATS + INTEGERS
    # `log_shares` gives rows whose logsumexp is near 0, where a rounding costs many ulps.
    distributions = (*DISTRIBUTIONS, "log_shares")
    options = (KEEPDIM,)
    reduces = takes_several_dims = True

    def reference(
        self, x: torch.Tensor, dim: int | list[int], keepdim: bool = False
    ) -> torch.Tensor:
        return torch.logsumexp(x, dim, keepdim)

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        """Return the exact result for some whole rows, and the error allowed in each element."""
        x, dims, acc = inputs[0].double(), self.row_dims(case), accumulator(inputs[0].dtype)
        exps = sum_of_exps(x, dims, acc)
        if case.dtype == "float64":
            exact_values = in_extended_precision(
                lambda x, row_max: row_max + np.log(np.exp(x - row_max).sum(dims, keepdims=True)),
                x,
                exps.row_max,
            )
        else:
            exact_values = x.logsumexp(dims, keepdim=True) if dims else x
        # This is the error that does not grow with the row's length. `acc` is the `finfo` of the
        # dtype that a kernel accumulates in.
        fixed_error = (
            FIXED_ROUNDINGS * acc.eps * (1 + finite(exact_values).abs())
            + FIXED_ROUNDINGS * acc.eps * exps.row_max.abs()
        )
        return Bound(exact_values, fixed_error + exps.relative_error + acc.tiny)

    def gradient_slack(self, case: Case, backward: Backward, index: int) -> torch.Tensor:
        """Return the error allowed in the gradient, beyond one ulp.

        It covers aten's `grad * exp(x - output)`, which rounds both of its steps. In half
        precision, `exp` also turns the rounding of `output` and of `x - output` into a relative
        error.
        """
        x, dims = backward.inputs[0], self.row_dims(case)
        output = backward.output.reshape([1 if d in dims else n for d, n in enumerate(case.shape)])
        exponents = finite(output).abs() + finite(x - output).abs() if x.itemsize == 2 else 0
        error = gradient_error(x, self.row_dims(case), roundings=1 + exponents / 2)
        return error * finite(backward.gradients[0]).abs()

    def suited_distributions(self, case: Case) -> Sequence[str]:
        return self.distributions if case.dtype in FLOATS else ("integers", "odd")

    def extra_gradient_cases(self) -> Iterator[Case]:
        yield from super().extra_gradient_cases()
        yield self.case((17, 3, 17)).replace(dim=(0, 2))  # long odd rows, which must be copied
        for dim in ((0, 2), (0, 1), (0, 1, 2)):
            yield from (
                self.case((3, 5, 7)).replace(dim=dim, keepdim=keep) for keep in (None, True)
            )

    def extra_cases(self) -> Iterator[Case]:
        """Yield the hand-picked cases of any op over rows, and some with lists of dims."""
        yield from super().extra_cases()
        for case in table.kernel_path_cases(self):
            yield from (case.replace(keepdim=True), case.replace(dim=(case.arg("dim"),)))
        yield self.case((2, 130, 130)).replace(dim=(-1, -2), keepdim=True)
        cube = self.case((3, 5, 7))
        for dim in (1, -1, (0,), (0, 1), (0, 2), (-1, 0), (0, 1, 2), (1, 1), (1, -2), ()):
            yield from (cube.replace(dim=dim, keepdim=keepdim) for keepdim in (None, True))
        for dim in ((0, 2, 3), (3, 0, 1), (1, 3), (1, 2)):
            yield self.case((2, 3, 4, 5)).replace(dim=dim)
        # A mix of negative and positive dims shows a kernel that sorts them before wrapping them.
        for dims in (*combinations(range(4), 2), *combinations(range(4), 3)):
            mixed = tuple(d - 4 * (position == 1) for position, d in enumerate(dims))
            yield self.case((2, 3, 4, 5)).replace(dim=mixed)
        yield from (
            self.case((2, 3, 2, 3, 5)).replace(dim=dim) for dim in ((3, 4), (1, 3), (0, 2, 4))
        )
        for dtype in ("float16", "bfloat16"):
            for shape, along in (((3, 66000), 1), ((4200, 3), 0), ((5, 6, 7), (0, 2))):
                yield self.case(shape, 0, dtype).replace(dim=along, values="log_shares")
        for values in ("masked_rows", "inf", "nan_masked", "far"):
            yield cube.replace(dim=(0, 2), values=values)
        yield cube.replace(dim=(1, 2), layouts=["stepped"])
        yield self.case((300, 2, 300), 0, "float16").replace(dim=(0, 2), values="zeros")
        yield self.case((2, 70000), 1, "float16").replace(values="zeros")
        yield from (self.case(shape).replace(dim=()) for shape in ((), (0, 3)))

"""`logsumexp(x, dim, keepdim=False)`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from ...inputs import random_cases as strategies
from ...model.case import FLOATS, INTEGERS, Case
from . import fixed
from .rounding import C, accumulator, extended, finite, gradient_error
from .row_spec import Backward, Bound, RowSpec
from .softmax_family import DISTRIBUTIONS, sum_of_exps


class LogSumExp(RowSpec):
    name = "logsumexp"
    positional = ("dim", "keepdim")
    dtypes = FLOATS + INTEGERS
    recipes = (*DISTRIBUTIONS, "log_shares")
    reduces = many_dims = True

    def reference(
        self, x: torch.Tensor, dim: int | list[int], keepdim: bool = False
    ) -> torch.Tensor:
        return torch.logsumexp(x, dim, keepdim)

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        x, dims, acc = inputs[0].double(), self.dims(case), accumulator(inputs[0].dtype)
        exps = sum_of_exps(x, dims, acc)
        if case.dtype == "float64":
            ref = extended(
                lambda x, top: top + np.log(np.exp(x - top).sum(dims, keepdims=True)), x, exps.top
            )
        else:
            ref = x.logsumexp(dims, keepdim=True) if dims else x
        own = C * acc.eps * (1 + finite(ref).abs()) + C * acc.eps * exps.top.abs()
        return Bound(ref, own + exps.relative_error + acc.tiny)

    def gradient_slack(self, case: Case, at: Backward, tensor: int) -> torch.Tensor:
        """aten's is `g * exp(x - output)`, where the output and the difference are rounded."""
        x, output = at.inputs[0], at.output.reshape(self.out_shape(case.replace(keepdim=True)))
        exponents = finite(output).abs() + finite(x - output).abs() if x.itemsize == 2 else 0
        error = gradient_error(x, self.dims(case), roundings=1 + exponents / 2)
        return error * finite(at.gradients[0]).abs()

    def recipes_for(self, case: Case) -> Sequence[str]:
        return self.recipes if case.dtype in FLOATS else ("integers", "odd")

    def arguments(self, case: Case) -> st.SearchStrategy[Mapping[str, Any]]:
        one, span = strategies.dims(len(case.shape)), max(len(case.shape), 1)
        many = st.lists(one, min_size=1, max_size=span, unique_by=lambda dim: dim % span)
        keepdim = st.sampled_from([None, False, True])
        return st.fixed_dictionaries({"dim": one | many, "keepdim": keepdim})

    def gradient_cases(self) -> Iterator[Case]:
        yield from super().gradient_cases()
        yield self.case((17, 3, 17)).replace(
            dim=(0, 2)
        )  # long odd rows, in a layout that is copied
        for dim in ((0, 2), (0, 1), (0, 1, 2)):
            yield from (
                self.case((3, 5, 7)).replace(dim=dim, keepdim=keep) for keep in (None, True)
            )

    def fixed_cases(self) -> Iterator[Case]:
        yield from super().fixed_cases()
        for case in fixed.path_cases(self):
            yield from (case.replace(keepdim=True), case.replace(dim=(case.arg("dim"),)))
        yield self.case((2, 130, 130)).replace(dim=(-1, -2), keepdim=True)
        cube = self.case((3, 5, 7))
        for dim in (1, -1, (0,), (0, 1), (0, 2), (-1, 0), (0, 1, 2), (1, 1), (1, -2), ()):
            yield from (cube.replace(dim=dim, keepdim=keepdim) for keepdim in (None, True))
        for dim in ((0, 2, 3), (3, 0, 1), (1, 3), (1, 2)):
            yield self.case((2, 3, 4, 5)).replace(dim=dim)
        # With mixed signs, dims are in another order before they are wrapped than after.
        for dims in (*combinations(range(4), 2), *combinations(range(4), 3)):
            mixed = tuple(d - 4 * (place == 1) for place, d in enumerate(dims))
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

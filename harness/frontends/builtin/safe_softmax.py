"""`safe_softmax(x, dim, dtype=None)`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from ...inputs import random_cases as strategies
from ...model.case import FLOATS, Case
from . import fixed
from .rounding import C, accumulator, extended, finite, total
from .row_spec import Backward, Bound, RowSpec
from .softmax_family import DISTRIBUTIONS, extended_log_softmax, sum_of_exps


class SafeSoftmax(RowSpec):
    name = "safe_softmax"
    aliases = ("_safe_softmax",)
    dtypes = (*FLOATS, "int64", "bool")
    recipes = DISTRIBUTIONS
    casts = True

    def reference(
        self, x: torch.Tensor, dim: int, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        return torch.ops.aten._safe_softmax.default(x, dim, dtype)

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        dtype = getattr(torch, case.arg("dtype", case.dtype))
        x, dims, acc = inputs[0].to(dtype).double(), self.dims(case), accumulator(dtype)
        if dtype == torch.float64:
            ref = extended(lambda x: np.exp(extended_log_softmax(x, dims)), x)
        else:
            ref = x.softmax(case.arg("dim"))
        ref = ref.masked_fill(total(inputs[0] != -math.inf, dims) == 0, 0.0)
        exps = sum_of_exps(x, dims, acc)
        relative = C * acc.eps * (1 + finite(x - exps.top).abs()) + exps.relative_error
        return Bound(ref, finite(ref) * relative + acc.tiny)

    def gradient_slack(self, case: Case, at: Backward, tensor: int) -> torch.Tensor:
        return self.slack_of_difference(case, at, at.weights * finite(at.output), at.gradients[0])

    def arguments(self, case: Case) -> st.SearchStrategy[Mapping[str, Any]]:
        dtype = st.sampled_from([None] * 4 * (case.dtype in FLOATS) + list(FLOATS))
        return st.fixed_dictionaries({"dim": strategies.dims(len(case.shape)), "dtype": dtype})

    def fixed_cases(self) -> Iterator[Case]:
        yield from super().fixed_cases()
        for source in self.dtypes:
            for dtype in FLOATS:
                case = self.case((5, 37), 1, source).with_args(dtype=dtype)
                yield case
                if source in FLOATS and source != dtype:
                    # The cast comes before the arithmetic, but after masked rows are found.
                    yield from (
                        case.replace(values=values) for values in ("offset", "masked_lowest")
                    )
                if source == "int64":
                    yield case.replace(values="past_half")
        for source, dtype in (("float32", "float16"), ("float16", "float32")):
            yield from (case.with_args(dtype=dtype) for case in fixed.path_cases(self, source))
        yield self.case((0, 4)).with_args(dtype="float16")

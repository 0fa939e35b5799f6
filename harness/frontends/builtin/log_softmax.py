"""`log_softmax(x, dim, half_to_float=False)`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from hypothesis import strategies as st

from ...inputs import random_cases as strategies
from ...model.case import Case
from . import fixed
from .rounding import C, accumulator, extended, finite
from .row_spec import Bound, RowSpec
from .softmax_family import DISTRIBUTIONS, extended_log_softmax, sum_of_exps


class LogSoftmax(RowSpec):
    name = "log_softmax"
    positional = ("dim", "half_to_float")
    recipes = DISTRIBUTIONS

    def reference(self, x: torch.Tensor, dim: int, half_to_float: bool = False) -> torch.Tensor:
        if half_to_float and x.is_cpu:  # CUDA's meaning, which the CPU refuses
            return torch._log_softmax(x.float(), dim, False)
        return torch._log_softmax(x, dim, half_to_float)

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        x, dims, acc = inputs[0].double(), self.dims(case), accumulator(inputs[0].dtype)
        if case.dtype == "float64":
            ref = extended(lambda x: extended_log_softmax(x, dims), x)
        else:
            ref = x.log_softmax(case.arg("dim"))
        own = C * acc.eps * (1 + finite(ref).abs())
        return Bound(ref, own + sum_of_exps(x, dims, acc).relative_error + acc.tiny)

    def arguments(self, case: Case) -> st.SearchStrategy[Mapping[str, Any]]:
        widen = st.sampled_from([None, False, True] if case.dtype == "float16" else [None, False])
        dim = strategies.dims(len(case.shape))
        return st.fixed_dictionaries({"dim": dim, "half_to_float": widen})

    def is_valid(self, case: Case) -> bool:
        return case.dtype == "float16" or not case.arg("half_to_float")

    def fixed_cases(self) -> Iterator[Case]:
        yield from super().fixed_cases()
        yield from (case.replace(half_to_float=True) for case in fixed.path_cases(self, "float16"))
        for shape, dim in (((5, 37), 1), ((0, 4), 1), ((), 0)):
            yield self.case(shape, dim, "float16").replace(half_to_float=True)
        yield self.case((5, 37), 1, "float16").replace(half_to_float=True, values="masked_lowest")

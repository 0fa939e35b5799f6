"""`log_softmax_backward(grad_output, output, dim, input_dtype)`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from hypothesis import strategies as st

from ...inputs import random_cases as strategies
from ...inputs.layouts import place
from ...inputs.pieces import whole_rows
from ...model.case import FLOATS, Case
from . import fixed
from .rounding import C, accumulator, extended, finite, sum_error, total
from .row_spec import Bound, RowSpec

# The recipes of the gradient and of the logits. A gradient's mean is not 0, so its sum matters.
_RECIPES = {
    "normal": ("positive", "normal"),
    "peak": ("peak", "zeros"),
    "signed": ("normal", "normal"),
    "balanced": ("balanced", "normal"),
    "one_hot": ("dust", "peak"),
    "wide": ("wide", "wide"),
    "masked": ("positive", "masked"),
    "masked_but_one": ("positive", "masked_but_one"),
    "masked_rows": ("positive", "masked_rows"),
    "inf": ("inf", "normal"),
    "nan": ("nan", "masked"),
}


class LogSoftmaxBackward(RowSpec):
    name = "log_softmax_backward"
    tensors = ("grad_output", "output")
    positional = ("dim", "input_dtype")
    recipes = tuple(_RECIPES)

    def reference(
        self, grad: torch.Tensor, output: torch.Tensor, dim: int, input_dtype: torch.dtype
    ) -> torch.Tensor:
        if grad.is_cpu:  # CUDA's meaning of a narrower input_dtype, which the CPU refuses
            return torch._log_softmax_backward_data(grad, output, dim, grad.dtype).to(input_dtype)
        return torch._log_softmax_backward_data(grad, output, dim, input_dtype)

    def call_args(self, case: Case, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        return super().call_args(
            case.replace(input_dtype=case.arg("input_dtype", case.dtype)), tensors
        )

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        recipes = _RECIPES.get(case.values, (case.values, case.values))
        grad, logits = (self.values(case, i, recipes[i], case.dtype, device) for i in (0, 1))
        if case.dtype not in FLOATS or not case.numel:
            return [grad, logits]
        output, dims = torch.empty_like(logits), self.dims(case)
        for piece in whole_rows(case.shape, dims):
            x = logits[piece].to(torch.float32 if device.type == "npu" else torch.float64)
            # On a coarse grid, the log-sum does not depend on whose exp and log made it.
            log_sum = (x.logsumexp(dims, keepdim=True) if dims else x).mul(2.0**12).ceil()
            output[piece] = x - log_sum * 2.0**-12
        return [grad, place(case.shape, case.layout(1)).fitted(output)]

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        g, y = (tensor.double() for tensor in inputs)
        dims, acc = self.dims(case), accumulator(inputs[0].dtype)
        if case.dtype == "float64":
            ref = extended(lambda g, y: g - np.exp(y) * g.sum(dims, keepdims=True), g, y)
        else:
            ref = torch._log_softmax_backward_data(g, y, case.arg("dim"), torch.float64)
        size, p = finite(g).abs(), finite(y.exp())
        mass = total(size, dims)
        own = C * acc.eps * (size + p * (1 + finite(y).abs()) * mass)
        return Bound(ref, own + p * sum_error(g, dims, acc) + acc.tiny * (1 + mass))

    def arguments(self, case: Case) -> st.SearchStrategy[Mapping[str, Any]]:
        narrow = st.sampled_from([None, None, "float16"] if case.dtype == "float32" else [None])
        dim = strategies.dims(len(case.shape))
        return st.fixed_dictionaries({"dim": dim, "input_dtype": narrow})

    def is_valid(self, case: Case) -> bool:
        return case.dtype == "float32" or not case.arg("input_dtype")

    def fixed_cases(self) -> Iterator[Case]:
        yield from super().fixed_cases()
        for case in (*fixed.path_cases(self), self.case((5, 37), 1), self.case((0, 4), 1)):
            yield case.replace(input_dtype="float16")

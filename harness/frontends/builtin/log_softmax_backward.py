"""`log_softmax_backward(grad_output, output, dim, input_dtype)`."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from ...inputs.layouts import place
from ...inputs.parameters import Choice, TensorParameter
from ...inputs.pieces import whole_rows
from ...model.case import FLOATS, Case
from ..rows import table
from .op import Bound, BuiltInOp
from .rounding import (
    FIXED_ROUNDINGS,
    accumulator,
    finite,
    in_extended_precision,
    row_sums,
    sum_error,
)

# The distribution of the gradient, and that of the logits from which `output` is computed. Most
# gradients have a mean other than 0, so that their sum matters.
_DISTRIBUTIONS = {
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


class LogSoftmaxBackward(BuiltInOp):
    name = "log_softmax_backward"
    # "full" means that the tensor has the whole shape of the case.
    tensors = MappingProxyType({"grad_output": "full", "output": "full"})
    options = (Choice("input_dtype", (None, "float16"), is_option=True),)
    positional = ("dim", "input_dtype")
    distributions = tuple(_DISTRIBUTIONS)

    def reference(
        self, grad: torch.Tensor, output: torch.Tensor, dim: int, input_dtype: torch.dtype
    ) -> torch.Tensor:
        if grad.is_cpu:  # the CPU refuses a narrower input_dtype, so imitate CUDA
            return torch._log_softmax_backward_data(grad, output, dim, grad.dtype).to(input_dtype)
        return torch._log_softmax_backward_data(grad, output, dim, input_dtype)

    def argument(self, case: Case, choice: Choice) -> Any:
        """Return the argument. `input_dtype` is always passed, and is by default the case's."""
        return super().argument(
            case.with_args(input_dtype=case.arg("input_dtype", case.dtype)), choice
        )

    def distribution_of(self, case: Case, tensor: TensorParameter) -> str:
        """Return the distribution that the case gives to `grad_output`, or to the logits."""
        pair = _DISTRIBUTIONS.get(case.values, (case.values, case.values))
        return pair[list(self.tensors).index(tensor.name)]

    def describe_values(self, case: Case, tensor: TensorParameter) -> str:
        return case.values

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """Return a gradient, and an `output` that is a real log_softmax of generated logits."""
        grad, logits = super().make_tensors(case, device)
        if case.dtype not in FLOATS or not case.numel:
            return [grad, logits]
        output, dims = torch.empty_like(logits), self.row_dims(case)
        for piece in whole_rows(case.shape, dims):
            x = logits[piece].to(torch.float32 if device.type == "npu" else torch.float64)
            # Rounding up to a multiple of 2^-12 hides the differences between devices' exp and log.
            log_sum = (x.logsumexp(dims, keepdim=True) if dims else x).mul(2.0**12).ceil()
            output[piece] = x - log_sum * 2.0**-12
        # `fitted` makes the elements equal that share an address in the layout of `output`.
        return [grad, place(case.shape, case.layout(1)).fitted(output)]

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        """Return the exact result for some whole rows, and the error allowed in each element."""
        # `g` is `grad_output`, and `y` is the forward output, which holds log-probabilities.
        g, y = (tensor.double() for tensor in inputs)
        dims, acc = self.row_dims(case), accumulator(inputs[0].dtype)
        if case.dtype == "float64":
            exact_values = in_extended_precision(
                lambda g, y: g - np.exp(y) * g.sum(dims, keepdims=True), g, y
            )
        else:
            exact_values = torch._log_softmax_backward_data(g, y, case.arg("dim"), torch.float64)
        abs_grad, probabilities = finite(g).abs(), finite(y.exp())
        abs_sum = row_sums(abs_grad, dims)
        fixed_error = (
            FIXED_ROUNDINGS * acc.eps * (abs_grad + probabilities * (1 + finite(y).abs()) * abs_sum)
        )
        return Bound(
            exact_values,
            fixed_error + probabilities * sum_error(g, dims, acc) + acc.tiny * (1 + abs_sum),
        )

    def is_valid(self, case: Case) -> bool:
        return super().is_valid(case) and (case.dtype == "float32" or not case.arg("input_dtype"))

    def extra_cases(self) -> Iterator[Case]:
        """Yield the hand-picked cases of any op over rows, and some with `input_dtype`."""
        yield from super().extra_cases()
        for case in (*table.kernel_path_cases(self), self.case((5, 37), 1), self.case((0, 4), 1)):
            yield case.replace(input_dtype="float16")

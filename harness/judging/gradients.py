"""An implementation's gradients against aten's, which autograd works out in float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..cases.case import Case
from ..cases.layouts import lay_out
from ..cases.values import make_values
from ..specs.rounding import C, accumulator, finite
from .bound import allowance, error_ratios
from .calls import Subject, attempt
from .faults import NOT_CHECKED, CaseEndedError, Fault, Outcome, outcome_of


def _forward(
    subject: Subject, function: Callable[..., Any], case: Case, tensors: Sequence[torch.Tensor]
) -> torch.Tensor:
    args, kwargs = subject.spec.call_args(case, [tensor.requires_grad_() for tensor in tensors])
    return function(*args, **kwargs)


def judge_gradient(subject: Subject, case: Case) -> Outcome:
    spec, cpu, device = subject.spec, torch.device("cpu"), subject.adapter.device
    values, dims = spec.inputs(case, cpu), spec.dims(case)
    wide = [tensor.double().clone() for tensor in values]
    reference = _forward(subject, spec.aten, case.but(dtype="float64"), wide)
    weights = make_values("positive", reference.shape, (), values[0].dtype, case.seed, cpu)
    dues = torch.autograd.grad(reference, wide, weights.double())
    tensors = [lay_out(v.to(device), case.layout(i)) for i, v in enumerate(values)]
    try:
        with attempt(subject):
            result = _forward(subject, subject.function, case, tensors)
            if not result.requires_grad:
                return Outcome(NOT_CHECKED, reason="the function is not differentiable")
            gradients = torch.autograd.grad(result, tensors, weights.to(result))
    except CaseEndedError as ended:
        return ended.outcome

    faults, worst = [], 0.0
    for name, gradient, due in zip(spec.tensors, gradients, dues, strict=True):
        if not due.numel():
            continue
        scale = finite(due).abs()
        eps = (C + math.sqrt(spec.length(case))) * accumulator(gradient.dtype).eps
        if not spec.reduces:
            # A difference of two terms, each made from a result that was rounded to the dtype.
            size = finite(reference.detach()).abs()
            terms = weights.double() * (size if spec.gives_probabilities else 1)
            scale = terms + (terms + scale) * (1 + size)
            eps += 2 * torch.finfo(gradient.dtype).eps
        slack = eps * (1 + _spread(values[0], dims)) * scale + torch.finfo(gradient.dtype).tiny
        allowed = allowance(due, slack, gradient.dtype) * subject.bound_scale
        ratios = error_ratios(got := gradient.cpu(), due, allowed).reshape(-1)
        worst = max(worst, ratios.max().item())
        if ratios[at := int(ratios.argmax())] > 1:
            came = f"{got.reshape(-1)[at]:.8g} at element {at} of the gradient of {name}"
            faults.append(Fault("wrong_value", came, f"{due.reshape(-1)[at]:.8g}"))
    return outcome_of(faults, error_ratio=worst)


def _spread(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    """The largest exponent in a row, whose rounding `exp` makes a relative error."""
    size = finite(x.double()).abs()
    return (
        size.amax(tuple(dims), keepdim=True) if dims and x.numel() and x.itemsize > 2 else 0 * size
    )

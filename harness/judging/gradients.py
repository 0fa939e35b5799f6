"""An implementation's gradients against aten's, which autograd works out in float64."""

import dataclasses

import torch

from ..cases.layouts import lay_out
from ..model.case import Case
from ..model.faults import NOT_CHECKED, CaseEndedError, Fault, Outcome, outcome_of
from ..oracles.bound import allowance, error_ratios
from .calls import Subject, attempt

_NO_GRADIENT = Outcome(NOT_CHECKED, reason="the function is not differentiable")


def judge_gradient(subject: Subject, case: Case) -> Outcome:
    spec, device = subject.spec, subject.adapter.device
    values = spec.inputs(case, torch.device("cpu"))
    at = dataclasses.replace(spec.backward(case, [v.double() for v in values]), inputs=values)
    if not at.gradients:
        return _NO_GRADIENT
    tensors = [lay_out(v.to(device), case.layout(i)).requires_grad_() for i, v in enumerate(values)]
    args, kwargs = spec.call_args(case, tensors)
    try:
        with attempt(subject):
            result = subject.function(*args, **kwargs)
            if not result.requires_grad:
                return _NO_GRADIENT
            weights = at.weights.to(result)
            gradients = torch.autograd.grad(result, tensors, weights, materialize_grads=True)
    except CaseEndedError as ended:
        return ended.outcome

    faults, worst = [], 0.0
    for index, (gradient, due) in enumerate(zip(gradients, at.gradients, strict=True)):
        if not due.numel():
            continue
        slack = spec.gradient_slack(case, at, index) + torch.finfo(gradient.dtype).tiny
        allowed = allowance(due, slack, gradient.dtype) * subject.bound_scale
        ratios = error_ratios(got := gradient.cpu(), due, allowed).reshape(-1)
        worst = max(worst, ratios.max().item())
        if ratios[place := int(ratios.argmax())] > 1:
            where = f"element {place} of the gradient of {spec.tensors[index]}"
            came = f"{got.reshape(-1)[place]:.8g} at {where}"
            faults.append(Fault("wrong_value", came, f"{due.reshape(-1)[place]:.8g}"))
    return outcome_of(faults, error_ratio=worst)

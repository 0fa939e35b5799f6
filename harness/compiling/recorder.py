"""Inside a worker: note each launch that a call makes, and run none.

Tensors are on torch's meta device, so a case of any size costs no memory.
"""

from typing import Any

import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import JITFunction
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import mangle_type

from ..interpreter import fake_device
from ..interpreter.launches import grid_of
from ..interpreter.stand_in import CompiledKernel
from ..judging.calls import Subject, attempt
from ..model.case import Case
from ..model.faults import NOT_CHECKED, CaseEndedError, Outcome
from ..specs.gradients import NoBackwardError
from ..specs.problem import META
from ..vendors import limits
from ..vendors.facts import Vendor
from .launch import Launch
from .source import source_of

_recorded: list[tuple[Launch, str]] = []  # each with the limit that it passes, if any


def target_for(vendor: Vendor, architecture: str) -> tuple[str, int | str, int]:
    backend, default, warp_size = vendor.target
    if architecture.startswith("sm_"):
        return backend, int(architecture[3:]), warp_size
    return backend, architecture if vendor.architectures else default, warp_size


def _describe(kernel: JITFunction, values: dict[str, Any], options: Any, arch: str) -> Launch:
    functions = [value for value in values.values() if isinstance(value, JITFunction)]
    name, bundle = source_of(kernel, *functions)
    signature, constants, divisible = [], [], []
    for parameter in kernel.params:
        value = values.get(parameter.name, parameter.default)
        specialised = not parameter.do_not_specialize
        is_one = type(value) is int and value == 1 and specialised
        if parameter.is_constexpr or value is None or is_one or isinstance(value, tl.constexpr):
            constants.append((parameter.name, bundle.literal(value)))
            continue
        signature.append((parameter.name, parameter.annotation_type or mangle_type(value)))
        number = value.data_ptr() if hasattr(value, "data_ptr") else value
        if type(number) is int and number % 16 == 0 and specialised:
            divisible.append(parameter.name)
    warps, stages = options.get("num_warps") or 4, options.get("num_stages")
    described = (tuple(signature), tuple(constants), tuple(divisible))
    return Launch(name, bundle.text, *described, warps, stages, arch)


def install(vendor: Vendor, architecture: str) -> None:
    fake_device.install(vendor, target_for(vendor, architecture))

    def run(self: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        values = {**dict(zip(self.arg_names, args, strict=False)), **kwargs}
        launch, passed = _describe(self, values, kwargs, architecture), ""
        try:
            defaults = {p.name: p.default for p in self.params if p.has_default}
            sizes = () if warmup else grid_of(grid, self.arg_names, args, {**defaults, **kwargs})
            limits.check_launch(vendor, sizes, launch.warps)
        except limits.LimitError as error:
            passed = str(error)
        _recorded.append((launch, passed))
        return CompiledKernel(self, kwargs) if warmup else None

    def try_config(self: Autotuner, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        """Any configuration may win on the card, so each is recorded."""
        self.fn.run(*args, **kwargs, **config.all_kwargs())
        return [1.0] * 3

    JITFunction.run, Autotuner._bench = run, try_config


class _Metadata(TorchDispatchMode):
    """Host code may read a value back, or seed from a generator; any answer will do."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1
        return func(*args, **(kwargs or {}))


def record(subject: Subject, case: Case) -> tuple[list[tuple[Launch, str]], Outcome | None]:
    """The case's launches, and the outcome if the call did not get to its end."""
    problem = subject.problem(case)
    if problem.contract.raises:
        return [], None
    generator = torch.Generator() if problem.call.takes_generator else None
    call = problem.bind(subject.function, problem.tensors(META), generator)
    _recorded.clear()
    try:
        with attempt(subject), _Metadata():
            call()
    except CaseEndedError as ended:
        if isinstance(getattr(ended, "error", None), NoBackwardError):
            return list(_recorded), None
        reason = ended.outcome.reason or f"the call raised {ended.outcome.faults[0].actual}"
        return list(_recorded), Outcome(NOT_CHECKED, reason=reason)
    return list(_recorded), None

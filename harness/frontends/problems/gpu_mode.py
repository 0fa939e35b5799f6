"""A task of GPU MODE: `task.yml`, and a `reference.py` with `generate_input` and `ref_kernel`.

A workload is one call that the task lists, and an "axis" is an argument of `generate_input` that is
a size. The task's domain is the sizes that a solution must handle.
"""

import contextlib
import inspect
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributions import Distribution

from ...inputs.sizes import Size
from ...model.errors import HarnessError
from ...model.grade import ProblemSource
from .convention import Convention
from .problem import Problem, Workload, module_from


class _HostGenerator(torch.Generator):
    """A generator on the CPU, whichever device is asked for.

    It is a class, since modules that torch imports on demand write `torch.Generator | None`.
    """

    def __new__(cls, *_: Any, **__: Any) -> "_HostGenerator":
        return super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass


class GpuModeTask(Problem):
    """A loaded task. Its constraints are only prose, so its domain is inferred from its workloads.

    An axis takes multiples of the greatest common divisor of its listed values, from the smallest
    of those upwards. If all of them are powers of two, it takes only the powers of two in their
    range.
    """

    # A solution must define a function of this name.
    convention = Convention(("custom_kernel",))
    parameter_names = ("data",)
    may_change_inputs = True  # its own grader hands each call a copy

    def __init__(self, source: ProblemSource) -> None:
        super().__init__(source)
        with self._helper_modules():
            self._module = module_from(source.reference, source.reference_path)
        for name in ("generate_input", "ref_kernel"):
            if not callable(getattr(self._module, name, None)):
                raise HarnessError(f"its reference.py defines no function `{name}`")
        self.function = self._module.ref_kernel
        listed = [workload["arguments"] for workload in source.workloads]
        names = [n for n in listed[0] if n != "seed" and all(_is_size(w.get(n)) for w in listed)]
        self.axes = [_axis(name, [arguments[name] for arguments in listed]) for name in names]
        self.workloads = [
            Workload({name: w["arguments"][name] for name in names}, w["arguments"], w["is_timed"])
            for w in source.workloads
        ]

    @contextlib.contextmanager
    def _helper_modules(self) -> Iterator[None]:
        """Let the block import `task` and `utils`, which every task has its own versions of."""
        folder, before = Path(self.source.path).parent, dict(sys.modules)
        try:
            for file, text in self.source.helpers.items():
                sys.modules[Path(file).stem] = module_from(text, f"{folder / file} (as listed)")
            yield
        finally:
            for name in (Path(file).stem for file in self.source.helpers):
                sys.modules.pop(name, None)
                sys.modules.update({name: before[name]} if name in before else {})

    def make(self, workload: Workload, device: torch.device, varies: bool) -> tuple[Any, ...]:
        """Return the one argument of a call, from `generate_input`. `varies` has no effect."""
        # `given` has the arguments as the task lists them, and `sizes` may override some.
        arguments = {**workload.given, **workload.sizes}
        if "seed" in inspect.signature(self._module.generate_input).parameters:
            arguments["seed"] = (arguments.get("seed", 0) + torch.initial_seed()) % 2**31
        with contextlib.ExitStack() as patches:
            if device.type in ("cpu", "meta"):
                patches.enter_context(mock.patch.object(torch, "Generator", _HostGenerator))
            if device.type == "meta":  # a distribution cannot check arguments that have no values
                patches.enter_context(mock.patch.object(Distribution, "_validate_args", False))
            return (self._module.generate_input(**arguments),)

    def checks_itself(self) -> bool:
        return callable(getattr(self._module, "check_implementation", None))

    def accepts(self, workload: Workload, args: Sequence[Any], actual: Any, expected: Any) -> bool:
        """Return whether the task's own `check_implementation` accepts the result."""
        answer = self._module.check_implementation(*args, actual)
        if isinstance(answer, tuple):  # newer tasks return (passed, message)
            return bool(answer[0])
        # Older ones return their complaints, or just whether the result is right.
        return not answer if answer is None or isinstance(answer, str | list) else bool(answer)


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _axis(name: str, listed: list[int]) -> Size:
    """Return the values that a size may take, given those that the workloads list."""
    low, step = min(listed), math.gcd(*listed)
    if all(value.bit_count() == 1 for value in listed):
        powers = range(low.bit_length() - 1, max(listed).bit_length())
        return Size(name, low, minimum=low, takes_zero=False, allowed=tuple(2**p for p in powers))
    return Size(name, low, minimum=low, step=step, takes_zero=False)

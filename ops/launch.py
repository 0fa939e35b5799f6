"""Kernel launches that are prepared once and cost the host little after that."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

from .kernels import philox, pipeline, schedules, splits, strided
from .targets import INTERPRETED, TRITON_VERSION, Target

Direct = Callable[..., None]  # it takes the leading arguments; a tensor may be given as its address
Bind = Callable[[int, tuple[Any, ...]], Direct]  # to a number of programs, and trailing arguments


class Build:
    """A kernel for launches that Triton specialises alike, on one device.

    The first launch goes through Triton, and the others straight to what that compiled.
    """

    def __init__(self, kernel: Any, target: Target, **options: object) -> None:
        self.kernel, self._options = kernel, options
        self.most_programs = target.cores if target.fixed_grid else 2**31 - 1
        # Other versions, and the vendors' forks, may launch a compiled kernel in other ways.
        self._keeps_compiled = target.ptx and (3, 5) <= TRITON_VERSION <= (3, 9)
        self.bind: Bind | None = None

    def through_triton(self, programs: int, *arguments: object) -> None:
        cache_keys()
        compiled = self.kernel[(programs, 1, 1)](*arguments, **self._options)
        if self._keeps_compiled and isinstance(compiled, CompiledKernel):
            self.bind = _direct(compiled)


class Launch:
    """A build with its grid and its trailing arguments, which are integers or constexprs."""

    __slots__ = ("build", "direct", "fixed", "programs")

    def __init__(self, build: Build, programs: int, fixed: tuple[Any, ...]) -> None:
        self.build, self.fixed = build, fixed
        self.programs = programs if programs < build.most_programs else build.most_programs
        self.direct = build.bind(self.programs, fixed) if build.bind else None

    def start(self, *leading: object) -> None:
        if not self.direct and self.build.bind:
            self.direct = self.build.bind(self.programs, self.fixed)
        if self.direct:
            self.direct(*leading)
        else:
            self.build.through_triton(self.programs, *leading, *self.fixed)


def _direct(compiled: Any) -> Bind:
    driver, hooks = triton.runtime.driver.active, triton.knobs.runtime
    stream_of, device, run = driver.get_current_stream, driver.get_current_device(), compiled.run
    kernel: tuple[object, ...] = (compiled.function,)
    if TRITON_VERSION == (3, 6) and not (run.global_scratch_size or run.profile_scratch_size):
        # Its launcher's Python half does no more than this, in a tenth of a call's time.
        run, kernel = run.launch, (*kernel, run.launch_cooperative_grid, run.launch_pdl, None, None)
    kernel += (compiled.packed_metadata, None, None, None)

    def bind(programs: int, fixed: tuple[Any, ...]) -> Direct:
        def direct(*leading: object) -> None:
            if getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook):  # a profiler
                compiled[(programs, 1, 1)](*leading, *fixed)
            else:
                run(programs, 1, 1, stream_of(device), *kernel, *leading, *fixed)

        return direct

    return bind


def _kernels() -> Iterator[Any]:
    names = (vars(module).values() for module in (schedules, splits, pipeline, strided, philox))
    return (member for each in names for member in each if isinstance(member, JITFunction))


@functools.cache
def cache_keys() -> tuple[str, ...]:
    """The keys of all kernels in Triton's compile cache, worked out in one order.

    A key depends on which of a kernel's helpers were hashed before it. Left to the order of the
    launches, one process would compile again what another has cached.
    """
    return tuple(kernel.cache_key for kernel in _kernels())


_cards = functools.cache(torch.accelerator.device_count)


def is_elsewhere(device: torch.device) -> bool:
    """Whether `device` must be made current first, since Triton launches on the current one."""
    if INTERPRETED or _cards() == 1 or device.index is None:
        return False
    return device.index != torch.accelerator.current_device_index()


def made_current(device: torch.device) -> Any:
    return torch.get_device_module(device).device(device.index)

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

MOST_PROGRAMS = 2**31 - 1

# It takes a number of programs, the leading arguments with tensors as addresses, and the others.
Direct = Callable[[int, tuple[Any, ...], tuple[Any, ...]], None]
# A build, its programs, and its trailing arguments, which are integers or constexprs.
Launch = tuple["Build", int, tuple[Any, ...]]

# Inductor's allocator, on the current device. It goes past the dispatcher, which costs far more.
empty_on_cuda = torch._C._dynamo.guards._empty_strided_cuda
# `Tensor.is_cuda` itself is true on Ascend too, once torch_npu's `transfer_to_npu` is imported.
is_on_cuda = torch._C.TensorBase.is_cuda.__get__
dispatch_modes = torch._C._len_torch_dispatch_stack


class Build:
    """A kernel for launches that Triton specialises alike, on one device.

    The first launch goes through Triton, and the others straight to what that compiled.
    """

    def __init__(self, kernel: Any, target: Target, **options: object) -> None:
        self.kernel, self._options = kernel, options
        self._most_programs = target.cores if target.fixed_grid else MOST_PROGRAMS
        # Other versions, and the vendors' forks, may launch a compiled kernel in other ways.
        self._keeps_compiled = target.ptx and (3, 5) <= TRITON_VERSION <= (3, 9)
        self.direct: Direct | None = None

    def over(self, items: int, fixed: tuple[Any, ...]) -> Launch:
        """With a program for each item, or as many as there may be."""
        return self, min(items, self._most_programs), fixed

    def through_triton(self, programs: int, *arguments: object) -> None:
        cache_keys()
        compiled = self.kernel[(programs, 1, 1)](*arguments, **self._options)
        if self._keeps_compiled and isinstance(compiled, CompiledKernel):
            self.direct = _direct(compiled)


def _direct(compiled: Any) -> Direct:
    driver, hooks = triton.runtime.driver.active, triton.knobs.runtime
    stream_of, device, run = driver.get_current_stream, driver.get_current_device(), compiled.run
    kernel: tuple[object, ...] = (compiled.function,)
    if TRITON_VERSION == (3, 6) and not (run.global_scratch_size or run.profile_scratch_size):
        # Its launcher's Python half does no more than this, in a tenth of a call's time.
        run, kernel = run.launch, (*kernel, run.launch_cooperative_grid, run.launch_pdl, None, None)
    kernel += (compiled.packed_metadata, None, None, None)

    def direct(programs: int, leading: tuple[Any, ...], fixed: tuple[Any, ...]) -> None:
        if getattr(hook := hooks.launch_enter_hook, "calls", hook):  # a profiler
            compiled[(programs, 1, 1)](*leading, *fixed)
        else:
            run(programs, 1, 1, stream_of(device), *kernel, *leading, *fixed)

    return direct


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

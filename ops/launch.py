"""Kernel launches that are prepared once and cost the host little after that.

Triton's own launch binds and specialises every argument at each call, which takes longer than a
small kernel runs.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

from .kernels import bands, philox, pipeline, schedules, slabs, small_slabs, splits, strided, strips
from .targets import INTERPRETED, TRITON_VERSION, Target

MAX_PROGRAMS = 2**31 - 1

# Launches a compiled kernel. It takes the number of programs, the arguments that change with each
# call (with tensors as addresses), and the remaining arguments.
DirectLaunch = Callable[[int, tuple[Any, ...], tuple[Any, ...]], None]
# A build, its number of programs, and its trailing arguments, which are integers or constexprs.
Launch = tuple["Build", int, tuple[Any, ...]]

# Inductor's allocator, on the current device. It bypasses the dispatcher, which is far slower.
empty_on_cuda = torch._C._dynamo.guards._empty_strided_cuda
# `Tensor.is_cuda` itself is true on Ascend too, once torch_npu's `transfer_to_npu` is imported.
is_on_cuda = torch._C.TensorBase.is_cuda.__get__


class Build:
    """One compiled variant of a kernel on one device, for launches that Triton specialises alike.

    The first launch is `through_triton`, which compiles the kernel. Where the target and the
    version of Triton allow it, that launch sets `direct`, which later launches call instead.
    """

    def __init__(self, kernel: Any, target: Target, **options: object) -> None:
        self.kernel, self._options = kernel, options
        # On a target with a `fixed_grid`, a launch has at most one program for each core.
        self._max_programs = target.cores if target.fixed_grid else MAX_PROGRAMS
        # Other Triton versions, and the vendors' forks, may launch a compiled kernel differently.
        self._may_launch_directly = target.ptx and (3, 5) <= TRITON_VERSION <= (3, 9)
        self.direct: DirectLaunch | None = None

    def launch_for(self, items: int, scalars: tuple[Any, ...]) -> Launch:
        """Return a launch with one program for each item of work, up to the target's limit."""
        return self, min(items, self._max_programs), scalars

    def through_triton(self, programs: int, *arguments: object) -> None:
        """Launch in Triton's ordinary way, and keep the compiled kernel for direct launches."""
        cache_keys()
        compiled = self.kernel[(programs, 1, 1)](*arguments, **self._options)
        if self._may_launch_directly and isinstance(compiled, CompiledKernel):
            self.direct = _direct_launcher(compiled)


def _direct_launcher(compiled: Any) -> DirectLaunch:
    """Return a function that launches `compiled` on the current stream, with no checks."""
    driver, hooks = triton.runtime.driver.active, triton.knobs.runtime
    current_stream, device, run = (
        driver.get_current_stream,
        driver.get_current_device(),
        compiled.run,
    )
    kernel_handles: tuple[object, ...] = (compiled.function,)
    if TRITON_VERSION == (3, 6) and not (run.global_scratch_size or run.profile_scratch_size):
        # The launcher's Python wrapper only adds these arguments, yet takes a tenth of a call.
        run, kernel_handles = (
            run.launch,
            (*kernel_handles, run.launch_cooperative_grid, run.launch_pdl, None, None),
        )
    # The three Nones stand for the launch's metadata and its enter and exit hooks.
    kernel_handles += (compiled.packed_metadata, None, None, None)

    def direct(programs: int, leading: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
        if getattr(hook := hooks.launch_enter_hook, "calls", hook):  # A profiler is listening.
            compiled[(programs, 1, 1)](*leading, *scalars)
        else:
            run(programs, 1, 1, current_stream(device), *kernel_handles, *leading, *scalars)

    return direct


def _kernels() -> Iterator[JITFunction]:
    for module in (schedules, splits, pipeline, slabs, small_slabs, strips, bands, strided, philox):
        yield from (member for member in vars(module).values() if isinstance(member, JITFunction))


@functools.cache
def cache_keys() -> tuple[str, ...]:
    """Compute every kernel's key in Triton's compile cache, always in the same order.

    A key depends on which of a kernel's helpers were hashed before it. If the order of the launches
    decided that, one process would compile again what another has already cached.
    """
    return tuple(kernel.cache_key for kernel in _kernels())


_device_count = functools.cache(torch.accelerator.device_count)


def on_only_gpu(x: torch.Tensor) -> bool:
    """Return whether `x` is on a CUDA GPU that is the only one, and so always the current one."""
    return is_on_cuda(x) and _device_count() == 1


def needs_device_switch(device: torch.device) -> bool:
    """Return whether `device` is not the current device, which is where Triton launches."""
    if INTERPRETED or _device_count() == 1 or device.index is None:
        return False
    return device.index != torch.accelerator.current_device_index()


def device_guard(device: torch.device) -> Any:
    """Return a context manager that makes `device` the current device."""
    return torch.get_device_module(device).device(device.index)

"""Kernel launches that are prepared once and cost the host little after that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.runtime import JITFunction

from .kernels import philox, schedules, splits, strided
from .targets import INTERPRETED, TRITON_VERSION, Target


class Launch:
    """A kernel with its grid and its trailing arguments.

    Later calls go straight to the kernel that the first one compiled, so they must be on the same
    device, and give leading arguments of the same types and alignment.
    """

    def __init__(
        self, kernel: Any, target: Target, programs: int, fixed: Sequence[object], **options: object
    ) -> None:
        self._kernel = kernel
        self._grid = (min(programs, target.cores if target.fixed_grid else 2**31 - 1), 1, 1)
        self._fixed = tuple(fixed)
        self._options = options
        # Other versions, and the vendors' forks, may launch a compiled kernel in other ways.
        self._keeps_compiled = target.ptx and (3, 5) <= TRITON_VERSION <= (3, 9)
        self.start: Callable[..., None] = self._through_triton

    def _through_triton(self, *leading: object) -> None:
        cache_keys()
        compiled = self._kernel[self._grid](*leading, *self._fixed, **self._options)
        if self._keeps_compiled and compiled is not None:
            self.start = self._direct(compiled)

    def _direct(self, compiled: Any) -> Callable[..., None]:
        driver, hooks = triton.runtime.driver.active, triton.knobs.runtime
        stream_of, device = driver.get_current_stream, driver.get_current_device()
        grid, fixed, run = self._grid, self._fixed, compiled.run
        kernel = (compiled.function, compiled.packed_metadata, None, None, None)

        def start(*leading: object) -> None:
            if getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook):  # a profiler
                compiled[grid](*leading, *fixed)
            else:
                run(*grid, stream_of(device), *kernel, *leading, *fixed)

        return start


@functools.cache
def cache_keys() -> tuple[str, ...]:
    """The keys of all kernels in Triton's compile cache, worked out in one order.

    A key depends on which of a kernel's helpers were hashed before it. Left to the order of the
    launches, one process would compile again what another has cached.
    """
    names = (vars(module).values() for module in (schedules, splits, strided, philox))
    return tuple(f.cache_key for each in names for f in each if isinstance(f, JITFunction))


_cards = functools.cache(torch.accelerator.device_count)


def is_elsewhere(device: torch.device) -> bool:
    """Whether `device` must be made current first, since Triton launches on the current one."""
    if INTERPRETED or _cards() == 1 or device.index is None:
        return False
    return device.index != torch.accelerator.current_device_index()


def made_current(device: torch.device) -> Any:
    return torch.get_device_module(device).device(device.index)

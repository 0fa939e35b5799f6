"""Kernel launches that are prepared once and cost the host little after that."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

from .kernels import philox, schedules, splits, strided
from .targets import INTERPRETED, TRITON_VERSION, Target

Start = Callable[..., None]
Bind = Callable[[int, tuple[Any, ...]], Start]  # to a number of programs, and trailing arguments
_MOST_BUILDS, _INT32_MAX = 4096, 2**31 - 1
_builds: dict[tuple[object, ...], Bind] = {}


class Launch:
    """A kernel with its grid and its trailing arguments, which are integers or constexprs.

    Later calls go straight to the compiled kernel, so they must be on the same device, and give
    leading arguments of the same types and alignment. So does the first call, if an earlier launch
    of any shape needed the same build.
    """

    def __init__(
        self, kernel: Any, target: Target, programs: int, fixed: Sequence[object], **options: object
    ) -> None:
        self.kernel = kernel
        self.programs = min(programs, target.cores if target.fixed_grid else _INT32_MAX)
        self.fixed: tuple[Any, ...] = tuple(fixed)
        self._options = options
        self._bind: Bind | None = None
        # Other versions, and the vendors' forks, may launch a compiled kernel in other ways.
        keeps_compiled = target.ptx and (3, 5) <= TRITON_VERSION <= (3, 9)
        self.start: Start = self._first if keeps_compiled else self._through_triton

    def resized(self, programs: int, fixed: tuple[Any, ...]) -> "Launch":
        """With other trailing arguments that need the same build, on a grid of any size."""
        other = Launch.__new__(Launch)
        other.kernel, other.fixed, other._options = self.kernel, fixed, self._options
        other.programs, other._bind = programs, self._bind
        other.start = self._bind(programs, fixed) if self._bind else other._through_triton
        return other

    def _through_triton(self, *leading: object) -> Any:
        cache_keys()
        return self.kernel[(self.programs, 1, 1)](*leading, *self.fixed, **self._options)

    def _first(self, *leading: Any) -> None:
        if bind := _builds.get(key := self._build_key(leading)):
            bind(self.programs, self.fixed)(*leading)
        elif isinstance(compiled := self._through_triton(*leading), CompiledKernel):
            if len(_builds) >= _MOST_BUILDS:
                _builds.clear()
            bind = _builds[key] = _direct(compiled)
        if bind:
            self._bind, self.start = bind, bind(self.programs, self.fixed)

    def _build_key(self, leading: Sequence[Any]) -> tuple[object, ...]:
        """All that Triton specialises a build on. It specialises on no leading number."""
        kinds = _parameters(self.kernel.fn, len(leading))
        return (
            self.kernel.fn,
            leading[0].get_device(),
            *self._options.items(),
            *[
                (x.dtype, not x.data_ptr() % 16) if isinstance(x, torch.Tensor) else type(x)
                for x in leading
            ],
            *[
                n
                if constant
                else (n > _INT32_MAX) + (specialised and (2 if n == 1 else 4 if n % 16 else 0))
                for n, (constant, specialised) in zip(self.fixed, kinds, strict=True)
            ],
        )


@functools.cache
def _parameters(function: Any, skipped: int) -> list[tuple[bool, bool]]:
    """For each trailing one: whether it is a constexpr, and whether its value is specialised on."""
    kernel = next(kernel for kernel in _kernels() if kernel.fn is function)
    return [(each.is_constexpr, not each.do_not_specialize) for each in kernel.params[skipped:]]


def _direct(compiled: Any) -> Bind:
    driver, hooks = triton.runtime.driver.active, triton.knobs.runtime
    stream_of, device, run = driver.get_current_stream, driver.get_current_device(), compiled.run
    kernel = (compiled.function, compiled.packed_metadata, None, None, None)

    def bind(programs: int, fixed: tuple[Any, ...]) -> Start:
        def start(*leading: object) -> None:
            if getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook):  # a profiler
                compiled[(programs, 1, 1)](*leading, *fixed)
            else:
                run(programs, 1, 1, stream_of(device), *kernel, *leading, *fixed)

        return start

    return bind


def _kernels() -> Iterator[Any]:
    names = (vars(module).values() for module in (schedules, splits, strided, philox))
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

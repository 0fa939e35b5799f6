"""Finding offsets that overflow, by running a few programs of launches over huge tensors.

The exact address of an access is the one that 64-bit arithmetic would give, and its real address is
the one that the kernel computed. An access overflows if its exact address lies in a tensor and its
real address differs. The access is then made at the exact address, so that the program goes on and
shows its other lines too.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from ..patching import wrapped
from .budget import ProgramBudget
from .errors import NeedsGpuError
from .exact_integers import exact_data, exact_of, following_exact_values
from .kernel_trace import Line
from .program_choice import EndProgram, Index, ProgramChoice
from .replaying import span_of
from .running_launch import RunningLaunch
from .short_loops import short_loop

_INT32_LIMIT = 2**31  # the first offset that an int32 cannot hold
# An offset into a tensor of this size may overflow, if it counts packed elements, of which a byte
# holds up to eight.
_LARGE_BYTES = 2**28
# A launch over small tensors may compute indices for later launches. It is run in full if it has at
# most this many programs.
_MAX_WHOLE_PROGRAMS = 256
# A program is ended after this many loads and stores, since it is in a `while` loop or a wait.
_MAX_ACCESSES = 200
_MAX_TILE_ELEMENTS = 2**16  # no GPU has the registers or the shared memory for more


@dataclass(frozen=True)
class Overflow:
    """An access whose offset has wrapped.

    Attributes:
        tensor: The name of the kernel's parameter.
        offset, wrapped_offset: The exact and the real offset in it, in elements.
        excess: The largest result of the line that wrapped, as a multiple of the 32-bit limit.
    """

    tensor: str
    offset: int
    wrapped_offset: int
    is_store: bool
    excess: float


def _likeliest_programs(grid: Index) -> Iterator[Index]:
    """Yield the programs likeliest to reach the tensors' ends: the grid's corners and two more."""
    yield from itertools.product(*(dict.fromkeys((size - 1, 0)) for size in grid))
    for share in (0.9, 0.6):  # the last ones may be padding, and return at once
        yield tuple(int(size * share) for size in grid)


class HugeLaunches:
    """Runs a few programs of each launch inside `watching()`, and records what overflows.

    Attributes:
        overflows: The first access that each line made overflow, by that line.
        has_passed_limit: Whether any access was 2^31 elements or more into a tensor.
    """

    def __init__(self) -> None:
        self.overflows: dict[Line, Overflow] = {}
        self.has_passed_limit = False
        self._tensors: Mapping[str, Any] = {}
        # Each storage's first and end address, by parameter.
        self._spans: dict[str, tuple[int, int]] = {}
        # The storages of over 2^31 elements in which no access has yet gone that far.
        self._unreached: set[tuple[int, int]] = set()
        self._has_large_tensor = False  # whether the running launch has one
        self._accesses = 0  # the loads and stores of the running program

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Make every launch inside the block run only its chosen programs."""
        accesses: dict[str, Callable[..., Any]] = {
            "create_masked_load": lambda original, ptrs, mask, *rest, **kwargs: original(
                *self._check_access(ptrs, mask, is_store=False), *rest, **kwargs
            ),
            "create_masked_store": self._store,
            "create_atomic_rmw": lambda original, op, *rest: self._store(
                lambda *checked: original(op, *checked), *rest
            ),
            "create_atomic_cas": lambda original, ptrs, *rest: original(
                self._check_access(ptrs, np.ones((), bool), is_store=True)[0], *rest
            ),
        }
        with (
            following_exact_values(),
            wrapped(interpreter.interpreter_builder, accesses),
            ProgramChoice(self._choose_programs, self._loop),
        ):
            yield

    def _choose_programs(self, grid: Index, tensors: Mapping[str, Any]) -> Iterator[Index]:
        """Yield the indices of the programs to run, given a launch's grid and tensors.

        If a tensor is large, these are a few programs that are likely to reach its end. A small
        launch with an integer tensor runs in full, since it may compute indices. Other launches run
        nothing.
        """
        # Only an autotuner's trial has a limit on its programs for each launch.
        if ProgramBudget.current.programs_per_launch < math.inf or not math.prod(grid):
            return  # an autotuner's trial shows nothing that its real launch does not
        # With programs left out, indices may be garbage, so a store outside a tensor is no error.
        # With 0 in place of None, such stores are only counted.
        RunningLaunch.current.stray_stores = 0
        self._tensors = tensors
        self._spans = {name: span_of(x.untyped_storage()) for name, x in tensors.items()}
        self._unreached = {
            (first, end)
            for name, (first, end) in self._spans.items()
            if end - first > _INT32_LIMIT * tensors[name].dtype.itemsize
        }
        self._has_large_tensor = any(
            end - first >= _LARGE_BYTES for first, end in self._spans.values()
        )
        if self._has_large_tensor:
            for index in dict.fromkeys(_likeliest_programs(grid)):
                self._accesses = 0
                yield index
                if not self._unreached:
                    return
        elif math.prod(grid) <= _MAX_WHOLE_PROGRAMS and any(
            not x.dtype.is_floating_point for x in tensors.values()
        ):
            for index in itertools.product(*map(range, grid)):
                self._accesses = 0
                yield index

    def _loop(self, bounds: list[Any], dtype: Any, frame: FrameType) -> Iterator[Any] | None:
        """Return a loop's first and last steps if a tensor is large, or None to run them all."""
        return short_loop(bounds, dtype, frame) if self._has_large_tensor else None

    def _store(
        self, original: Callable[..., Any], ptrs: Any, value: Any, mask: Any, *rest: Any
    ) -> Any:
        """Check a store or an atomic for overflow, and make it at its exact addresses."""
        ptrs, mask = self._check_access(ptrs, mask, is_store=True)
        return original(ptrs, value, mask, *rest)

    def _check_access(
        self, ptrs: Any, mask: Any, is_store: bool
    ) -> tuple[TensorHandle, TensorHandle]:
        """Check an access for overflow, and return its exact addresses and its exact mask.

        Raise EndProgram after too many accesses in one program, and NeedsGpuError for a huge tile.
        """
        self._accesses += 1
        if self._accesses > _MAX_ACCESSES:
            raise EndProgram
        if ptrs.data.size > _MAX_TILE_ELEMENTS:
            raise NeedsGpuError(f"a tile has {ptrs.data.size:,} elements at these sizes")
        addresses = exact_data(ptrs)
        lanes = np.asarray(exact_data(mask) if isinstance(mask, TensorHandle) else mask, bool)
        lanes = np.broadcast_to(lanes, addresses.shape)
        if self._has_large_tensor and lanes.any():
            highest = int(addresses[lanes].max())
            for name, (first, end) in self._spans.items():
                if first <= highest < end:
                    self._note_access(name, ptrs, lanes, is_store)
                    break
        return TensorHandle(addresses, ptrs.dtype), TensorHandle(lanes, interpreter.tl.int1)

    def _note_access(self, name: str, ptrs: Any, lanes: np.ndarray, is_store: bool) -> None:
        """Update `has_passed_limit` and `overflows` for the active `lanes` of one access."""
        (first, end), tensor = self._spans[name], self._tensors[name]
        exact_addresses, real_addresses = (
            x[lanes].astype(np.int64) for x in (exact_data(ptrs), ptrs.data)
        )
        if exact_addresses.max() - first >= _INT32_LIMIT * tensor.dtype.itemsize:
            self.has_passed_limit = True
            self._unreached.discard((first, end))
        # An overflow leaves the tensor, or misses by a multiple of 2^32. A hash that wraps on
        # purpose, and is then reduced to an index, does neither.
        has_wrapped = (
            (real_addresses < first)
            | (real_addresses >= end)
            | ((exact_addresses - real_addresses) % 2**32 == 0)
        )
        overflows = (exact_addresses != real_addresses) & (exact_addresses >= first) & has_wrapped
        # `exact.wraps` has the source lines whose arithmetic wrapped on the way to these pointers.
        if (exact := exact_of(ptrs)) and overflows.any():
            lane, start = np.flatnonzero(overflows)[0], tensor.data_ptr()
            offset, wrapped_offset = (
                int(x[lane] - start) // tensor.dtype.itemsize
                for x in (exact_addresses, real_addresses)
            )
            for line, excess in exact.wraps.items():
                self.overflows.setdefault(
                    line, Overflow(name, offset, wrapped_offset, is_store, excess)
                )

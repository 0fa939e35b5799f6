"""Watching Triton launches that have no reference, for a new NaN and for a stray write.

Every launch is checked for a NaN that it makes from finite input. The first few launches of each
signature also run on copies of their tensors that lie between guard bands, and what they wrote is
then copied back. Each launch still runs exactly once.
"""

import collections
import contextlib
import functools
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch

from .host import bits_on_host, is_plain, nan_mask, native_copy, range_of
from .imports import after_imports
from .sampling import are_finite

_BAND_BYTES = 2**16
_BAND_BYTE = 0xA5  # as a float it is tiny, so that an atomic add shows too
_MOST_GUARDED_BYTES = 2**28
_GUARDED_LAUNCHES = 3  # of each signature; after them, each power of two
_MODULES = ("triton", "triton.runtime.interpreter")


class Listener(Protocol):
    def watches_launches(self) -> bool:
        """Return whether a launch that is made now has no reference, and there is time for it."""

    def own_work(self) -> contextlib.AbstractContextManager[None]:
        """Return a context whose time is counted, and whose errors never reach the program."""

    def note_launch(self, tensors: list[torch.Tensor], is_guarded: bool) -> None: ...

    def note_launch_fault(self, **fields: Any) -> None: ...


class _GuardedStorage:
    """A copy of a storage between two bands."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        size, device = storage.nbytes(), storage.device
        self._original = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        self._before = np.full(size + 2 * _BAND_BYTES, _BAND_BYTE, np.uint8)
        self._before[_BAND_BYTES:-_BAND_BYTES] = bits_on_host(self._original)
        self._memory = torch.empty(len(self._before), dtype=torch.uint8, device=device)
        native_copy(self._memory, torch.from_numpy(self._before))
        self._inside = self._memory.untyped_storage()[_BAND_BYTES : _BAND_BYTES + size]
        self._tensors: dict[str, torch.Tensor] = {}

    def moved(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor as it lies in the copy."""
        self._tensors[name] = tensor
        place = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(self._inside, *place)

    def copy_back(self) -> str:
        """Copy what was written to the real storage, and describe any write outside the tensors."""
        changed = bits_on_host(self._memory) != self._before
        inside = changed[_BAND_BYTES:-_BAND_BYTES]
        if inside.any():  # only this stretch, since another stream may be writing the rest
            first, end = int(inside.argmax()), len(inside) - int(inside[::-1].argmax())
            native_copy(self._original[first:end], self._memory[_BAND_BYTES:][first:end])
        for tensor in self._tensors.values():
            size = tensor.element_size()
            strides = [*(stride * size for stride in tensor.stride()), 1]
            start = inside[tensor.storage_offset() * size :]
            np.lib.stride_tricks.as_strided(start, (*tensor.shape, size), strides)[...] = False
        if not changed.any():
            return ""
        name, tensor = next(iter(self._tensors.items()))
        offset = (int(changed.argmax()) - _BAND_BYTES) // tensor.element_size()
        offset -= int(tensor.storage_offset())
        return f"memory outside the elements of {name} was written, first at {name} + {offset}"


class Launches:
    """Hooks Triton once the program imports it.

    Parameters:
        prepare: Is called before the first launch.
    """

    def __init__(self, listener: Listener, prepare: Callable[[], None]) -> None:
        self._listener, self._prepare = listener, functools.cache(prepare)
        self._counts: collections.Counter[Any] = collections.Counter()
        self._reported: set[tuple[Any, str]] = set()
        self._hooked: set[Any] = set()
        self._state = threading.local()
        # Storages from `empty` that nothing has written yet. They may hold any garbage.
        self.unwritten: weakref.WeakSet[Any] = weakref.WeakSet()
        after_imports(_MODULES, self._hook)

    def _hook(self) -> None:
        """Patch the launch and autotuning methods of the Triton classes imported so far."""

        def member(module: str, name: str) -> Any:
            return getattr(sys.modules.get(f"triton.runtime.{module}"), name, None)

        hooks = (
            (member("jit", "KernelInterface"), "__getitem__", self._with_grid),
            (member("jit", "JITFunction"), "run", self._run),
            (member("interpreter", "InterpretedFunction"), "run", self._run),
            (member("autotuner", "Autotuner"), "_bench", self._trial),
        )
        for owner, name, hook in hooks:
            if name in vars(owner or object) and vars(owner)[name] not in self._hooked:
                self._hooked.add(hooked := _method(hook, vars(owner)[name]))
                setattr(owner, name, hooked)

    def _with_grid(self, with_grid: Any, kernel: Any, grid: Any) -> Any:
        self._prepare()
        self._hook()  # preparing may have replaced a class
        return with_grid(kernel, grid)

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        outer, self._state.is_unwatched = getattr(self._state, "is_unwatched", False), True
        try:
            with torch._C._DisableTorchDispatch():  # the interpreter's own calls are not wanted
                yield
        finally:
            self._state.is_unwatched = outer

    def _trial(self, bench: Any, *args: Any, **kwargs: Any) -> Any:
        """Leave an autotuner's trial alone: its time decides, and its results are thrown away."""
        with self._unwatched():
            return bench(*args, **kwargs)

    def _run(self, run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Launch a kernel and, if it is watched, report stray writes and new NaNs."""
        is_watched = not (kwargs.get("warmup") or getattr(self._state, "is_unwatched", False))
        if not (is_watched and self._listener.watches_launches()):
            with self._unwatched():
                return run(kernel, *args, **kwargs)
        with self._unwatched():
            names = kernel.arg_names[: len(args)]
            given = dict(zip(names, args, strict=False)) | kwargs
            tensors = {n: x for n, x in given.items() if torch.is_tensor(x) and is_plain(x)}
            garbage, guards, moved = None, {}, {}
            with self._listener.own_work():
                garbage = self._garbage_if_finite(given, tensors)
                guards = self._guards(kernel, given, tensors)
                moved = {
                    n: guards[x.untyped_storage()].moved(n, x) for n, x in tensors.items() if guards
                }
            args = (
                *(moved.get(n, x) for n, x in zip(names, args, strict=False)),
                *args[len(names) :],
            )
            result = run(kernel, *args, **{n: moved.get(n, x) for n, x in kwargs.items()})
            stray_writes = [guard.copy_back() for guard in guards.values() if moved]
            with self._listener.own_work():
                self._listener.note_launch(list(tensors.values()), bool(moved))
                self._report(kernel, given, "stray_write", next(filter(None, stray_writes), ""))
                if garbage is not None:
                    self._report(kernel, given, "non_finite", _new_nan(tensors, garbage))
                self.unwritten -= {tensor.untyped_storage() for tensor in tensors.values()}
            return result

    def _garbage_if_finite(
        self, given: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
    ) -> dict[str, np.ndarray] | None:
        """Return None if an input is not finite, and else the new tensors that are not, by name."""
        if any(isinstance(value, float) and math.isnan(value) for value in given.values()):
            return None
        garbage = {}
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not are_finite([range_of(tensor)]):
                if tensor.untyped_storage() not in self.unwritten:
                    return None
                garbage[name] = bits_on_host(tensor, must_copy=True)
        return garbage

    def _guards(
        self, kernel: Any, given: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
    ) -> dict[Any, _GuardedStorage]:
        """Return a guarded copy of each storage, or none if this launch is not to be guarded."""
        key = (kernel.fn, *((name, x.shape, x.stride(), x.dtype) for name, x in tensors.items()))
        self._counts[key] += 1
        if self._counts[key] > _GUARDED_LAUNCHES and self._counts[key].bit_count() > 1:
            return {}
        # Memory that is also reached in another way must stay where it is: through a descriptor
        # or a tuple, or by another GPU, whose shared memory cannot be resized.
        others = (value for name, value in given.items() if name not in (*tensors, "grid"))
        if any(hasattr(x, "data_ptr") or hasattr(x, "base") or _holds_tensor(x) for x in others):
            return {}
        storages = {tensor.untyped_storage() for tensor in tensors.values()}
        if any(s.device.type != "cpu" and not s.resizable() for s in storages):
            return {}
        if sum(storage.nbytes() for storage in storages) > _MOST_GUARDED_BYTES:
            return {}
        return {storage: _GuardedStorage(storage) for storage in storages}

    def _report(self, kernel: Any, given: Mapping[str, Any], kind: str, actual: str) -> None:
        """Report a fault in a launch, if there is one, once per kernel and kind of fault."""
        if not actual or (kernel.fn, kind) in self._reported:
            return
        self._reported.add((kernel.fn, kind))
        lines, first_line = inspect.getsourcelines(kernel.fn)
        definition = next(n for n, line in enumerate(lines) if line.lstrip().startswith("def "))
        shown = [
            f"{name}: {str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
            if torch.is_tensor(x)
            else f"{name}={x}"
            for name, x in given.items()
            if name in kernel.arg_names and (torch.is_tensor(x) or isinstance(x, int | float))
        ]
        first = next(filter(torch.is_tensor, given.values()))
        self._listener.note_launch_fault(
            kernel=kernel.fn.__name__,
            kind=kind,
            actual=actual,
            call=f"{kernel.fn.__name__}({', '.join(shown)})",
            shape=list(first.shape),
            dtype=str(first.dtype).removeprefix("torch."),
            file=kernel.fn.__code__.co_filename,
            line=first_line + definition,
        )


def _method(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return method


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, tuple) and any(torch.is_tensor(x) or _holds_tensor(x) for x in value)


def _new_nan(tensors: Mapping[str, torch.Tensor], garbage: Mapping[str, np.ndarray]) -> str:
    """Describe the first NaN that a launch has written, or return "" if there is none."""
    after = {name: bits_on_host(tensors[name]) for name in garbage}
    if any(np.array_equal(after[name], before) for name, before in garbage.items()):
        return ""  # the launch may have read that tensor, which something unseen had written
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and math.isnan(range_of(tensor)[1]):
            is_new = nan_mask(bits_on_host(tensor), tensor.dtype)
            if name in garbage:
                is_new &= ~nan_mask(garbage[name], tensor.dtype)
            if is_new.any():
                index = [int(i) for i in np.unravel_index(is_new.argmax(), is_new.shape)]
                return (
                    f"nan in {name} at {index} ({is_new.sum()} of {is_new.size}), from finite input"
                )
    return ""

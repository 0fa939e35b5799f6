"""Watching Triton launches that have no reference: for a new NaN, a stray write and a crash.

Every launch is checked for a NaN that it makes from finite input. The first few launches of each
signature also run on copies of their tensors that lie between guard bands, and what they wrote is
then copied back. Each launch still runs exactly once.

Launches have the same "signature" if they agree in kernel, shapes, strides and dtypes. A guard band
is a stretch of known bytes, which shows a write outside the tensor. "Garbage" is the NaN or
infinity that a tensor from `torch.empty` may hold before anything has written it.
"""

import collections
import contextlib
import functools
import inspect
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .capture_files import MOST_SIGNATURES
from .guard_bands import GuardedStorage
from .host import bits_on_host, is_plain, range_of, values_of
from .imports import after_imports
from .libraries import import_from_harness
from .recorder import Recorder
from .sampling import are_finite

_MOST_GUARDED_BYTES = 2**28
_GUARDED_LAUNCHES = 3  # the first of each signature; after them, its 4th, 8th, 16th and so on
_MODULES = ("triton", "triton.runtime.interpreter")

Tensors = Mapping[str, torch.Tensor]
# A copy of the bits of each of a launch's tensors that holds garbage, by name. It is None if the
# launch cannot be checked for a new NaN, as when a real input is not finite.
Garbage = dict[str, np.ndarray] | None


class _Thread(threading.local):
    is_launching = False
    is_tuning = False
    # A kernel, and its garbage from before its autotuning. The trials overwrite the outputs, so the
    # launch that follows them is compared with this.
    before_trials: tuple[Any, Garbage] = None, None


class LaunchWatcher:
    """Hooks Triton once the user's traced program imports it.

    Parameters:
        has_reference: Says whether the running code is inside an aten call or a spec's function.
            That call is compared with its reference, so its launches need no watching.
    """

    def __init__(self, recorder: Recorder, has_reference: Callable[[], bool]) -> None:
        self._recorder, self._has_reference, self._thread = recorder, has_reference, _Thread()
        self._counts: collections.Counter[Any] = collections.Counter()
        self._signatures: dict[Any, int] = {}
        os.register_at_fork(after_in_child=self._signatures.clear)
        self._reported: set[tuple[Any, str]] = set()
        self._hooked: set[Any] = set()
        self._is_interpreter_ready = False
        after_imports(_MODULES, self._hook)
        self._hook()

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
        """Stand in for `kernel[grid]`. With no GPU, first patch bugs in Triton's interpreter."""
        settings = self._recorder.settings
        is_interpreted = settings["device"] == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        if is_interpreted and not self._is_interpreter_ready:
            self._is_interpreter_ready = True
            with self._recorder.untraced():
                emulation = import_from_harness(settings["root"], "devices.emulation.on_demand")
                emulation.interpret_from_now_on()
        self._hook()  # patching may have replaced a method
        return with_grid(kernel, grid)

    @contextlib.contextmanager
    def _marked(self, state: str) -> Iterator[None]:
        """Set the thread's flag named `state` inside the block, and hide its aten calls."""
        outer = getattr(self._thread, state)
        setattr(self._thread, state, True)
        try:
            with torch._C._DisableTorchDispatch():  # the interpreter's own calls are not wanted
                yield
        finally:
            setattr(self._thread, state, outer)

    def _trial(self, bench: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the autotuner's timing of one config, marked so that its launches are not watched."""
        with self._marked("is_tuning"):
            return bench(*args, **kwargs)

    def _run(self, run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Launch a kernel, and watch it unless it has a reference or is an autotuner's trial.

        Nor is it watched if `--op` chooses only some ops, if the tracer's time is spent, or if a
        CUDA graph is being captured.
        """
        recorder, thread = self._recorder, self._thread
        is_ignored = kwargs.get("warmup") or thread.is_launching or recorder.is_paused
        is_ignored = is_ignored or self._has_reference() or recorder.settings["ops"] != ["*"]
        with self._marked("is_launching"):
            if not is_ignored and not thread.is_tuning:
                with recorder.untraced():
                    recorder.files.add("launches")
            if is_ignored or not recorder.has_time() or recorder.is_recording_a_graph():
                return run(kernel, *args, **kwargs)
            if not thread.is_tuning:
                return self._run_watched(run, kernel, args, kwargs)
            # This is the autotuner's first launch, which it does not time, so a copy does no harm.
            if thread.before_trials[0] is not kernel:
                with recorder.untraced():
                    thread.before_trials = (
                        kernel,
                        self._garbage_before(*_named(kernel, args, kwargs)),
                    )
            return run(kernel, *args, **kwargs)

    def _run_watched(self, run: Any, kernel: Any, args: Any, kwargs: Any) -> Any:
        """Launch a kernel, and report a write outside its tensors or a new NaN."""
        recorder, names = self._recorder, kernel.arg_names[: len(args)]
        given, tensors = _named(kernel, args, kwargs)
        tuned, before_trials = self._thread.before_trials
        self._thread.before_trials = None, None
        # `untraced` swallows exceptions, so its block may end before it has set these. `moved` has,
        # by name, the guarded copy that the kernel gets in place of each tensor.
        garbage, guards, moved, has_begun = None, {}, {}, False
        with recorder.untraced():
            recorder.wait_for_device()
            garbage = before_trials if tuned is kernel else self._garbage_before(given, tensors)
            guards = self._guarded_storages(kernel, given, tensors)
            moved = {
                n: guards[x.untyped_storage()].view_of_copy(n, x)
                for n, x in tensors.items()
                if guards
            }
            # If the process crashes before `end_call`, this launch and its line are blamed.
            recorder.begin_call(self._signature(kernel, tensors), recorder.sites.here())
            has_begun = True
        args = (*(moved.get(n, x) for n, x in zip(names, args, strict=False)), *args[len(names) :])
        try:
            result = run(kernel, *args, **{n: moved.get(n, x) for n, x in kwargs.items()})
        except Exception as error:
            with recorder.untraced():
                self._report(kernel, given, tensors, "stray_write", _refused_write(error))
            raise
        finally:
            with recorder.untraced():
                if has_begun:
                    recorder.wait_for_device()
                    recorder.end_call()
        with recorder.untraced():
            stray_writes = [guard.copy_back() for guard in guards.values() if moved]
            recorder.files.add("watched_launches", garbage is not None)
            recorder.files.add("guarded_launches", bool(moved))
            self._report(kernel, given, tensors, "stray_write", max(stray_writes, default=""))
            if garbage is not None:
                self._report(kernel, given, tensors, "non_finite", _new_nan(tensors, garbage))
            # The launch may have written any of its tensors. Drop each one's cached range of
            # values, and no longer count it as fresh from `torch.empty`.
            for tensor in filter(is_plain, tensors.values()):
                recorder.ranges.forget(tensor)
                recorder.unwritten.discard(tensor.untyped_storage())
        return result

    def _signature(self, kernel: Any, tensors: Tensors) -> int:
        """Return the number of the launch's signature, or of its kernel if sizes keep changing."""
        key = _key_of(kernel, tensors)
        if key not in self._signatures and len(self._signatures) > MOST_SIGNATURES // 4:
            key, tensors = kernel.fn, {}
        if key not in self._signatures:
            name = kernel.fn.__name__
            self._signatures[key] = self._recorder.log_signature(name, tensors, [], None)
        return self._signatures[key]

    def _garbage_before(self, given: Mapping[str, Any], tensors: Tensors) -> Garbage:
        """Return the garbage before a launch, or None if an input is unreadable or not finite.

        A tensor is readable (`is_plain`) if its elements lie in memory just as its strides say.
        """
        has_nan = any(isinstance(value, float) and math.isnan(value) for value in given.values())
        if has_nan or not all(map(is_plain, tensors.values())):
            return None
        garbage = {}
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not are_finite([range_of(tensor)]):
                if tensor.untyped_storage() not in self._recorder.unwritten:
                    return None
                garbage[name] = bits_on_host(tensor, must_copy=True)
        return garbage

    def _guarded_storages(
        self, kernel: Any, given: Mapping[str, Any], tensors: Tensors
    ) -> dict[Any, GuardedStorage]:
        """Return a guarded copy of each storage, or none if this launch is not to be guarded."""
        key = _key_of(kernel, tensors)
        self._counts[key] += 1
        if self._counts[key] > _GUARDED_LAUNCHES and self._counts[key].bit_count() > 1:
            return {}
        # Memory that is also reached in another way must stay where it is: through a descriptor
        # or a tuple, or by another GPU, whose shared memory cannot be resized.
        if not all(given.get(name) is x and is_plain(x) for name, x in tensors.items()):
            return {}
        if any(hasattr(x, "data_ptr") for name, x in given.items() if name not in tensors):
            return {}
        storages = {tensor.untyped_storage() for tensor in tensors.values()}
        if any(s.device.type != "cpu" and not s.resizable() for s in storages):
            return {}
        if sum(storage.nbytes() for storage in storages) > _MOST_GUARDED_BYTES:
            return {}
        return {storage: GuardedStorage(storage) for storage in storages}

    def _report(
        self, kernel: Any, given: Mapping[str, Any], tensors: Tensors, kind: str, actual: str
    ) -> None:
        """Log a fault, once for each kernel and `kind`. If `actual` is "", there is no fault."""
        if not actual or (kernel.fn, kind) in self._reported:
            return
        self._reported.add((kernel.fn, kind))
        lines, first_line = inspect.getsourcelines(kernel.fn)
        definition = next(n for n, line in enumerate(lines) if line.lstrip().startswith("def "))
        numbers = {
            n: given.get(n) for n in kernel.arg_names if isinstance(given.get(n), int | float)
        }
        recorder = self._recorder
        recorder.files.log(
            "launch",
            signature=self._signature(kernel, tensors),
            numbers=numbers,
            kind=kind,
            actual=actual,
            file=kernel.fn.__code__.co_filename,
            line=first_line + definition,
            **recorder.place(recorder.sites.here()),
        )


def _method(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that calls `hook` with the original method and then its own arguments."""

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return method


def _key_of(kernel: Any, tensors: Tensors) -> Any:
    return kernel.fn, *((name, x.shape, x.stride(), x.dtype) for name, x in tensors.items())


def _named(kernel: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], Tensors]:
    """Return a launch's arguments by name, and the tensors in them."""
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    return given, {n: x for name, value in given.items() for n, x in _tensors_in(name, value)}


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in an argument, with names. A tuple or a descriptor may hold some."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _tensors_in(f"{name}[{index}]", item)
    elif isinstance(base := getattr(value, "base", None), torch.Tensor):
        yield f"{name}.base", base


def _refused_write(error: BaseException) -> str:
    """Return the interpreter's words for a write outside all memory, if that caused the error."""
    while error.__cause__:
        error = error.__cause__
    return str(error) if type(error).__name__ == "StrayWriteError" else ""


def _new_nan(tensors: Tensors, garbage: Mapping[str, np.ndarray]) -> str:
    """Describe the first NaN that a launch has written, or return "" if there is none."""
    after = {name: bits_on_host(tensors[name]) for name in garbage}
    if any(np.array_equal(after[name], before) for name, before in garbage.items()):
        # A tensor that the launch left unchanged may be a real input with a NaN, written by code
        # that the tracer does not see.
        return ""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and math.isnan(range_of(tensor)[1]):
            is_new = np.isnan(values_of(bits_on_host(tensor), tensor.dtype))
            if name in garbage:
                is_new &= ~np.isnan(values_of(garbage[name], tensor.dtype))
            if is_new.any():
                index = [int(i) for i in np.unravel_index(is_new.argmax(), is_new.shape)]
                return (
                    f"nan in {name} at {index} ({is_new.sum()} of {is_new.size}), from finite input"
                )
    return ""

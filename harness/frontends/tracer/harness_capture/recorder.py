"""What a process of the program records about itself, within a budget of time and disk.

That is a log of events, and counters that survive a crash. A signature stands for the calls with
one op, shapes, strides, dtypes and options. A call's site is the `nn.Module` and the source line
that make it.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .capture_files import COUNTERS, CaptureFiles
from .host import RangeCache
from .sampling import BUDGET_SHARES, Priority
from .sites import CallSite, CallSiteFinder

# These index `files.counts`: the running call's signature and site, the number of optimizer steps,
# and the number of calls of the outermost `nn.Module`.
_RUNNING, _SITE, _STEPS, _MODEL_CALLS = map(
    COUNTERS.index, ("signature", "site", "steps", "model_calls")
)


def text_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"[:400]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_untraced = False
        # A stack of the running calls, each as its signature's number plus 1 and its site's number.
        self.running = [(0, 0)]


class Recorder:
    """Writes the events and the counts of one process.

    Attributes:
        unwritten: The storages from `empty` that nothing has written yet. They hold garbage.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings, self.sites, self.ranges = settings, CallSiteFinder(), RangeCache()
        self.unwritten: weakref.WeakSet[Any] = weakref.WeakSet()
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        register_optimizer_step_post_hook(self._note_step)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        vars(self).pop("files", None)
        self._thread, self._lock, self._spent_s = _Thread(), threading.RLock(), 0.0
        self._site_numbers: dict[CallSite, int] = {}
        self._logged: set[Any] = set()
        self._signature_count, self._has_lost_device = 0, False

    @functools.cached_property
    def files(self) -> CaptureFiles:
        return CaptureFiles(self.settings["folder"])

    def log_once(self, event: str, **fields: Any) -> None:
        if (key := (event, *fields.values())) not in self._logged:
            self._logged.add(key)
            self.files.log(event, **fields)

    def log_signature(
        self, op: str, tensors: Mapping[str, torch.Tensor], devices: list[str], kernel: Any
    ) -> int:
        """Log a new signature, and return its number.

        `kernel` is the `Kernel` of a library that overrides the op, or None.
        """
        shapes = {n: [str(x.dtype).removeprefix("torch."), x.shape] for n, x in tensors.items()}
        number, self._signature_count = self._signature_count, self._signature_count + 1
        self.files.log(
            "signature", number=number, op=op, tensors=shapes, devices=devices, kernel=kernel
        )
        return number

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Count the steps of the optimizer that has made most, since a model may have several."""
        with self.untraced():
            self._steps[optimizer] = steps = self._steps.get(optimizer, 0) + 1
            self.files.counts[_STEPS] = max(self.files.counts[_STEPS], steps)

    def place(self, site: CallSite) -> dict[str, Any]:
        """Return the fields of an event that say where and when a call is made.

        A new site is logged first, and the counters are brought up to date.
        """
        if site not in self._site_numbers:
            self._site_numbers[site] = len(self._site_numbers)
            file = os.path.abspath(site.file) if os.path.exists(site.file) else site.file
            fields = site._replace(file=file)._asdict()
            self.files.log("site", number=self._site_numbers[site], **fields)
        self.files.counts[COUNTERS.index("spent_ms")] = round(1000 * self._spent_s)
        self.files.counts[_MODEL_CALLS] = model_calls = self.sites.model_calls
        steps = self.files.counts[_STEPS]
        return {"site": self._site_numbers[site], "steps": steps, "model_calls": model_calls}

    # The budget.

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        """Run the tracer's own code untraced and timed, logging its errors instead of raising."""
        outer, self._thread.is_untraced = self._thread.is_untraced, True
        with self._lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            began = time.perf_counter()
            try:
                yield
            except Exception as error:
                if not self._has_lost_device:
                    with contextlib.suppress(OSError):
                        self.log_once("error", message=text_of(error))
            finally:
                self._thread.is_untraced = outer
            self._spent_s += 0 if outer else time.perf_counter() - began

    @property
    def is_paused(self) -> bool:
        """Whether the running code is the tracer's own, or there is no device left to watch."""
        return self._thread.is_untraced or self._has_lost_device

    def has_time(self, share: float = 1.0) -> bool:
        """Return whether the tracer has so far used less than this share of its time budget."""
        return self._spent_s < share * self.settings["budget_s"]

    def bytes_left(self, priority: Priority) -> float:
        """Return the bytes that a call of this priority may still write, or 0 if time is up."""
        share = BUDGET_SHARES[priority]
        # `FIRST` is the first call of an op in some dtypes, or a signature's first to make a NaN or
        # an infinity.
        # There are few first calls, and each stands for an op, so only the disk limits them.
        if priority is not Priority.FIRST and not self.has_time(share):
            return 0
        return max(share * self.settings["disk_bytes"] - self.files.bytes_written, 0)

    # The call that is running, which is to blame for a crash.

    def _gpu(self) -> Any:
        """Return `torch.cuda` or its counterpart, if the program has started that device."""
        device = self.settings["device"]
        module = None if device == "cpu" else getattr(torch, device, None)
        return module if module and module.is_initialized() else None

    def is_recording_a_graph(self) -> bool:
        """Return whether a CUDA graph is being captured, during which no value can be read."""
        return bool((gpu := self._gpu()) and gpu.is_current_stream_capturing())

    def wait_for_device(self) -> None:
        """Wait for the GPU, which reports a bad access only later. Raise if it is then lost."""
        try:
            if (gpu := self._gpu()) and not gpu.is_current_stream_capturing():
                gpu.current_stream().synchronize()
        except RuntimeError as error:
            self._has_lost_device = True
            self.log_once("device_lost", message=text_of(error))
            raise

    def begin_call(self, signature: int, site: CallSite) -> None:
        """Put the running call's signature and site in the counters, to be blamed for a crash."""
        self._thread.running.append((signature + 1, self.place(site)["site"]))
        self.files.counts[_RUNNING], self.files.counts[_SITE] = self._thread.running[-1]

    def end_call(self) -> None:
        """Undo `begin_call`, unless the device was lost, for which this call is then blamed."""
        if not self._has_lost_device:
            self._thread.running.pop()
            self.files.counts[_RUNNING], self.files.counts[_SITE] = self._thread.running[-1]

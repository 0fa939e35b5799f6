"""The observer of a capture: it sees each call, asks the sampler about it, and stores it."""

import contextlib
import fnmatch
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import storing
from .arguments import Arguments, NotCapturableError, items_of, results_in
from .functions import Functions
from .host import Range, Ranges, bits_on_host, is_plain
from .launches import Launches
from .libraries import Kernel, Libraries, import_from_harness
from .operators import Operator, operator_of
from .sampling import BUDGET_SHARES, OVER_BUDGET, Priority, Sampler, Signature
from .sites import Site, Sites
from .spool import HEAD, MOST_SIGNATURES, Spool

# An input this small is copied before a call, in case the call's results make it worth storing.
_MOST_COPIED_ELEMENTS = 2**20
_LESSER_PART = 4  # a call of a signature that is stored already keeps a part this much smaller
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass
class _Pending:
    """A call that is about to be made, with what must be known of it from before."""

    arguments: Arguments
    signature: Signature
    site: Site
    priority: Priority | None
    ranges: dict[int, Range]
    before: dict[int, np.ndarray]
    is_storable: bool  # whether each input that it may write has been copied


class Capture:
    """Captures the calls of this process. `runs/workloads/capture.py` describes the `settings`."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings, self._device = settings, settings["device"]
        self._sites, self._ranges, self._thread = Sites(), Ranges(), threading.local()
        self._libraries = Libraries(settings["impl"], self._device, settings["root"])
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)
        self._launches = Launches(self, self._prepare_triton)
        self._functions = Functions(settings["functions"], self._call_function)
        register_optimizer_step_post_hook(lambda *_: self._spool.add("steps"))
        sys.excepthook = functools.partial(self._note_uncaught, sys.excepthook)
        self._is_chosen = functools.cache(
            lambda name: any(fnmatch.fnmatchcase(name, op) for op in settings["ops"])
        )

    def _start_afresh(self) -> None:
        vars(self).pop("_spool", None)
        self._sampler, self._lock, self._spent_s = Sampler(), threading.RLock(), 0.0
        self._signatures: dict[Any, Signature] = {}
        self._site_numbers: dict[Site, int] = {}
        self._logged: set[Any] = set()

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool(self._settings["folder"])

    def _log_once(self, event: str, **fields: Any) -> None:
        if (key := (event, *fields.values())) not in self._logged:
            self._logged.add(key)
            self._spool.log(event, **fields)

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Run the tracer's own code untraced and timed, logging its errors instead of raising."""
        began = time.perf_counter()
        outer, self._thread.in_own_work = getattr(self._thread, "in_own_work", False), True
        with self._lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            try:
                yield
            except Exception as error:
                with contextlib.suppress(OSError):
                    self._log_once("error", message=f"{type(error).__name__}: {error}"[:200])
            finally:
                self._thread.in_own_work = outer
            self._spent_s += time.perf_counter() - began

    def _bytes_left(self, priority: Priority) -> float:
        """Return the disk that is left for a call of this priority, which is 0 if time is up."""
        share, settings = BUDGET_SHARES[priority], self._settings
        # There are few first calls, and each stands for an op, so only the disk limits them.
        if priority and self._spent_s > share * settings["budget_s"]:
            return 0
        return max(share * settings["disk_bytes"] - self._spool.bytes_written, 0)

    def _is_recording_a_graph(self) -> bool:
        """Return whether the GPU's work is being recorded, during which no value can be read."""
        module = getattr(torch, self._device, None) if self._device != "cpu" else None
        return bool(module and module.is_initialized() and module.is_current_stream_capturing())

    # Aten's calls, and those of a spec's functions.

    def call(self, mode: Any, name: str, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Make an aten call for the tracer, and capture it if it is chosen."""
        operator, libraries = operator_of(op), self._libraries
        self._functions.look_again()
        self._load_impl()
        if types:  # the subclass's own calls on plain tensors are its business
            return op(*args, **kwargs)
        device = _device_of(args, kwargs)
        if operator.is_composite and not (libraries.provide(name) or _has_kernel(op, device)):
            with mode:  # under `inference_mode`, an op such as `linear` arrives here whole
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if not operator.computes or device == "meta":
            result = op(*args, **kwargs)
            with self.own_work():
                if operator.allocates and is_plain(result):
                    self._launches.unwritten.add(result.untyped_storage())
                elif op.is_view and args[0].requires_grad:  # its backward pass may compute
                    self._sites.here()
            return result
        kernels: list[Kernel] = []
        run = functools.partial(libraries.run, name, op, args, kwargs, device, kernels)
        return self._observe(name, operator, run, args, kwargs, device, kernels)

    def _call_function(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        def run() -> Any:
            outer, self._thread.in_function = getattr(self._thread, "in_function", False), True
            try:
                return function(*args, **kwargs)
            finally:
                self._thread.in_function = outer

        return self._observe(name, None, run, args, kwargs, _device_of(args, kwargs), [])

    def _observe(
        self,
        name: str,
        operator: Operator | None,
        run: Callable[[], Any],
        args: Any,
        kwargs: Any,
        device: str,
        kernels: list[Kernel],
    ) -> Any:
        """Return `run()`, and store the call if the sampler chooses it before or after."""
        pending: list[_Pending] = []
        takes_lists = bool(operator and operator.takes_lists)
        with self.own_work():
            site, parameters = self._sites.here(), operator.parameters if operator else ()
            items = items_of(args, kwargs) if takes_lists else [(args, kwargs)]
            for item in items if self._is_chosen(name) else ():
                arguments = Arguments(*item, parameters, notes_repeats=not operator)
                # An optimizer's call belongs to the module of its parameter.
                module = site.module or self._sites.owner_among(arguments.tensors)
                call = self._before(name, operator, arguments, site._replace(module=module), device)
                pending.append(call)
                if takes_lists and call.priority is not None:  # so the next item is not first too
                    self._sampler.note_chosen(call.signature, module, [*call.ranges.values()])
            for call in pending[:1]:
                self._spool.counts[0] = call.signature.number + 1
                self._spool.counts[1] = self._place(call.site)["site"]
        try:
            returned = run()
        except Exception as error:
            with self.own_work():
                self._spool.counts[0] = 0
                for call in pending[:1]:
                    self._store(
                        name, operator, call, Priority.FIRST, None, kernels, _text_of(error)
                    )
            raise
        with self.own_work():
            self._spool.counts[0] = 0
            for index, call in enumerate(pending):
                its = [returned[index]] if takes_lists and returned else returned
                self._after(name, operator, call, results_in(its), kernels)
        return returned

    def _place(self, site: Site) -> dict[str, Any]:
        """Return the fields of an event that say where and when a call is made."""
        if site not in self._site_numbers:
            self._site_numbers[site] = len(self._site_numbers)
            file = os.path.abspath(site.file) if os.path.exists(site.file) else site.file
            fields = site._replace(file=file)._asdict()
            self._spool.log("site", number=self._site_numbers[site], **fields)
        counts, sites = self._spool.counts, self._sites
        counts[HEAD.index("model_calls")] = sites.model_calls
        return {
            "site": self._site_numbers[site],
            "steps": counts[HEAD.index("steps")],
            "model_calls": sites.model_calls,
        }

    def _signature(self, name: str, arguments: Arguments, device: str) -> Signature:
        """Return the call's signature, and count the call."""
        provided = self._libraries.provide(name)
        key: Any = (name, provided, *arguments.key)
        if key not in self._signatures and len(self._signatures) > MOST_SIGNATURES - 10_000:
            key = name  # sizes never stop changing, so the op's further calls count as alike
        if key not in self._signatures:
            tensors, number = arguments.tensors, len(self._signatures)
            form = (name, provided, device, *{tensor.dtype: None for tensor in tensors})
            self._signatures[key] = Signature(number, form)
            shapes = [[str(x.dtype).removeprefix("torch."), list(x.shape)] for x in tensors]
            named = dict(zip(arguments.names, shapes, strict=True))
            devices = {tensor.device.type for tensor in tensors if tensor.dim()} | {device}
            self._spool.log("signature", number=number, op=name, tensors=named, devices=[*devices])
        signature = self._signatures[key]
        signature.calls += 1
        self._spool.counts[len(HEAD) + signature.number] += 1
        return signature

    def _before(
        self, name: str, operator: Operator | None, arguments: Arguments, site: Site, device: str
    ) -> _Pending:
        """Decide whether a call may be captured, and copy the inputs that must be kept first."""
        signature, tensors = self._signature(name, arguments, device), arguments.tensors
        pending = _Pending(arguments, signature, site, None, {}, {}, is_storable=False)
        if self._is_recording_a_graph():
            arguments.obstacle = "it was recorded into a graph, where no value can be read"
        if arguments.obstacle:
            self._log_once("skipped", signature=signature.number, reason=arguments.obstacle)
            return pending
        read = [i for i, n in enumerate(arguments.names) if not (operator and n in operator.unread)]
        elements = max((tensor.numel() for tensor in tensors), default=0)
        is_first = self._sampler.by_inputs(signature, site.module, elements, ()) == Priority.FIRST
        if is_first or self._bytes_left(Priority.NEW_SIGNATURE):
            pending.ranges = {index: self._ranges.of(tensors[index]) for index in read}
        ranges = list(pending.ranges.values())
        priority = self._sampler.by_inputs(signature, site.module, elements, ranges)
        if priority is not None and self._bytes_left(priority) and storing.fits_on_host(tensors):
            pending.priority = priority
        elif not signature.is_captured:
            reason = OVER_BUDGET if storing.fits_on_host(tensors) else storing.TOO_LARGE_TO_COPY
            self._log_once("skipped", signature=signature.number, reason=reason)
        if pending.priority is None and not self._bytes_left(Priority.UNUSUAL_VALUES):
            return pending
        written = {x.untyped_storage() for x in _written_by(operator, arguments)}
        pending.is_storable = True
        for index in read:
            is_small = tensors[index].numel() <= _MOST_COPIED_ELEMENTS
            may_change = tensors[index].untyped_storage() in written
            # The other inputs of a chosen call are copied to see that they stay as they are.
            if (
                (may_change or is_small)
                if pending.priority is not None
                else may_change and is_small
            ):
                pending.before[index] = bits_on_host(tensors[index], must_copy=True)
            elif may_change:
                pending.is_storable = False
        return pending

    def _after(
        self,
        name: str,
        operator: Operator | None,
        call: _Pending,
        results: Mapping[str, torch.Tensor],
        kernels: list[Kernel],
    ) -> None:
        """Store a finished call if its inputs or results are worth it and the budget allows."""
        written = _written_by(operator, call.arguments)
        for tensor in written:
            self._ranges.forget(tensor)
            self._launches.unwritten.discard(tensor.untyped_storage())
        if not call.is_storable:
            return
        outputs = [*results.values(), *(x for x in written if operator and not results)]
        before, after = list(call.ranges.values()), list(map(self._ranges.of, outputs))
        priorities = (call.priority, self._sampler.by_results(call.signature, before, after))
        priority = min((each for each in priorities if each is not None), default=None)
        if priority is not None and self._bytes_left(priority):
            # A call that could not be stored counts too, or each of its kind would be tried.
            self._sampler.note_captured(call.signature, priority, call.site.module, before, after)
            self._store(name, operator, call, priority, results, kernels)

    def _store(
        self,
        name: str,
        operator: Operator | None,
        call: _Pending,
        priority: Priority,
        results: Mapping[str, torch.Tensor] | None,
        kernels: list[Kernel],
        raised: str = "",
    ) -> None:
        """Write the call's tensors to the spool and log the call, or log why it was skipped."""
        number, part_elements = call.signature.number, self._settings["part_elements"]
        if not call.is_storable:
            return
        try:
            stored = storing.store(
                self._spool,
                name,
                operator,
                call.arguments,
                call.before,
                call.ranges,
                results,
                part_elements // (_LESSER_PART if priority > Priority.NEW_SIGNATURE else 1),
                self._bytes_left(priority),
            )
        except (NotCapturableError, storing.OverBudgetError) as error:
            self._log_once("skipped", signature=number, reason=str(error) or OVER_BUDGET)
            return
        used = [kernel._asdict() for kernel in dict.fromkeys(kernels)]
        fields = {**stored, **self._place(call.site), "kernels": used, "raised": raised}
        self._spool.log("call", signature=number, priority=priority, **fields)

    def _note_uncaught(self, hook: Any, kind: Any, error: BaseException, traceback: Any) -> None:
        """Log the exception that ends the program. One that it catches is no call's fault."""
        with self.own_work():
            self._spool.log("uncaught", raised=_text_of(error))
        hook(kind, error, traceback)

    def _load_impl(self) -> None:
        try:
            self._libraries.load_impl()
        except Exception as error:  # to go on would judge other kernels than those asked for
            self._spool.log("fatal", message=str(error))
            sys.stdout.flush()
            os._exit(2)

    # Triton's launches.

    def _prepare_triton(self) -> None:
        """With no GPU, patch the interpreter, which otherwise has faults of its own."""
        if self._device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
            with self.own_work():
                emulation = import_from_harness(
                    self._settings["root"], "devices.emulation.on_demand"
                )
                emulation.interpret_from_now_on()

    def watches_launches(self) -> bool:
        is_inside = any(getattr(self._thread, f, False) for f in ("in_function", "in_own_work"))
        if is_inside or self._libraries.is_in_aten_call:
            return False
        has_time = self._spent_s < self._settings["budget_s"]
        return has_time and self._settings["ops"] == ["*"] and not self._is_recording_a_graph()

    def note_launch(self, tensors: list[torch.Tensor], is_guarded: bool) -> None:
        self._sites.here()  # for the backward pass of its `autograd.Function`
        self._spool.add("launches")
        if is_guarded:
            self._spool.add("guarded_launches")
        for tensor in tensors:
            self._ranges.forget(tensor)

    def note_launch_fault(self, **fields: Any) -> None:
        self._spool.log("launch", **self._place(self._sites.here()), **fields)


def _text_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"[:400]


def _written_by(operator: Operator | None, arguments: Arguments) -> list[torch.Tensor]:
    """Return the tensors that a call may write. A spec's function may write any."""
    pairs = zip(arguments.names, arguments.tensors, strict=True)
    return [tensor for name, tensor in pairs if not operator or name in operator.written]


def _device_of(args: Any, kwargs: Any) -> str:
    """Return the type of the device that computes a call."""
    for value in (*args, *kwargs.values()):
        item = value[0] if isinstance(value, list | tuple) and value else value
        device = item.device if isinstance(item, torch.Tensor) else item
        if isinstance(device, torch.device) and str(device) != "cpu":
            return str(device).partition(":")[0]
    return "cpu"


@functools.cache
def _has_kernel(op: Any, device: str) -> bool:
    key = torch._C._dispatch_key_for_device(device)
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)

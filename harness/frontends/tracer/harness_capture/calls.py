"""Making a call of aten or of a spec's function, and storing it if `sampling.py` chooses it.

Calls have the same signature if they agree in op, shapes, strides, dtypes and options. A tensor's
range is its smallest and its largest value.
"""

import itertools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import storing
from .arguments import Arguments, NotCapturableError, items_of, results_in
from .call_log import matcher
from .capture_files import COUNTERS, MOST_SIGNATURES
from .failures import UncaughtErrors
from .host import bits_on_host
from .libraries import Kernel, LibraryWatcher
from .operators import Operator
from .recorder import Recorder, text_of
from .sampling import OVER_BUDGET, Priority, Sampler, Signature
from .storing import Call

# An input this small is copied before a call, in case the call's results make it worth storing.
_MOST_COPIED_ELEMENTS = 2**20
# Of a large call, only a part is stored. Once a signature has a stored call, the parts of its other
# calls are this many times smaller.
_REPEAT_PART_DIVISOR = 4
# The most signatures to tell apart. The other counters are left for Triton launches, and for ops
# that are first called later.
_MAX_CALL_SIGNATURES = MOST_SIGNATURES // 2


class _Thread(threading.local):
    depth = 0  # the calls that have begun and not ended


def _outputs(call: Call, results: Mapping[str, torch.Tensor] | None) -> list[torch.Tensor]:
    """Return the tensors that a call has returned or, if an aten call has none, those it wrote.

    `results` is None if the call cannot be stored.
    """
    if results is None:
        return []
    return list(results.values()) or (call.changeable if call.operator else [])


class CallCapturer:
    """Makes and samples the calls of one process."""

    def __init__(self, recorder: Recorder, libraries: LibraryWatcher) -> None:
        self._recorder, self._libraries, self._thread = recorder, libraries, _Thread()
        self._is_wanted_op = matcher(recorder.settings["ops"])
        self._failures = UncaughtErrors(recorder)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._sampler = Sampler()
        self._signatures: dict[Any, Signature] = {}

    def is_running_one(self) -> bool:
        """Return whether this thread is inside a call that `make` is making."""
        return self._thread.depth > 0

    def make(
        self,
        name: str,
        operator: Operator | None,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        device: str,
    ) -> Any:
        """Return `function(*args, **kwargs)`, and store the call if it is chosen.

        A call that raises is stored too, with no results. `operator` has the facts about an aten
        overload, and is None for a spec's function.
        """
        recorder, calls = self._recorder, list[Call]()
        if recorder.is_paused:
            return function(*args, **kwargs)
        with recorder.untraced():
            # If a test runner has caught the last call's exception, it is logged as uncaught.
            self._failures.note_failed_test()
            calls = self._begin(name, operator, args, kwargs, device)
        self._thread.depth += 1
        try:
            with self._libraries.noting_kernels() as kernels:
                returned = function(*args, **kwargs)
        except BaseException as error:
            with recorder.untraced():
                self._end(calls, device)
                if calls and calls[0].is_storable and isinstance(error, Exception):
                    self._failures.follow(error)
                    self._store(calls[0], Priority.FIRST, None, kernels, text_of(error))
            raise
        finally:
            self._thread.depth -= 1
        with recorder.untraced():
            is_split = operator and operator.takes_lists and returned
            try:
                results = [
                    self._results_of(call, [returned[index]] if is_split else returned)
                    for index, call in enumerate(calls)
                ]
                recorder.ranges.find(itertools.chain(*map(_outputs, calls, results)))
            finally:
                self._end(calls, device)
            for call, its_results in zip(calls, results, strict=True):
                if its_results is not None:
                    self._store_if_chosen(call, its_results, kernels)
        return returned

    def _begin(
        self, name: str, operator: Operator | None, args: Any, kwargs: Any, device: str
    ) -> list[Call]:
        """Prepare to store a call, and return its `Call`, or nothing if its op is not wanted.

        An op on lists of tensors, such as `_foreach_add`, gets a `Call` for each item.
        """
        recorder, calls = self._recorder, list[Call]()
        site = recorder.sites.here()
        if not self._is_wanted_op(name):
            return []
        self._wait_for(device)  # so that this call is not blamed for an earlier one's crash
        takes_lists = operator and operator.takes_lists
        for item in items_of(args, kwargs) if takes_lists else [(args, kwargs)]:
            arguments = Arguments(*item, operator.parameters if operator else (), not operator)
            # An optimizer's call belongs to the module of its parameter.
            module = site.module or recorder.sites.owner_among(arguments.tensors)
            signature = self._signature(name, arguments, device)
            calls.append(
                call := Call(name, operator, arguments, signature, site._replace(module=module))
            )
            self._prepare(call)
            # Otherwise each item of the lists would count as the first call of its signature.
            if takes_lists and call.priority is not None:
                self._sampler.note_chosen(signature, module, [*call.ranges.values()])
        if calls:
            recorder.begin_call(calls[0].signature.number, calls[0].site)
        return calls

    def _end(self, calls: list[Call], device: str) -> None:
        """Wait for the device, and then record that the call is no longer running."""
        if calls:
            self._wait_for(device)
            self._recorder.end_call()

    def _wait_for(self, device: str) -> None:
        if device != "cpu" and self._recorder.has_time():
            self._recorder.wait_for_device()

    def _signature(self, name: str, arguments: Arguments, device: str) -> Signature:
        """Return the call's signature, and count the call."""
        kernel = self._libraries.kernel(name)
        key: Any = (name, kernel, *arguments.key)
        if key not in self._signatures and len(self._signatures) > _MAX_CALL_SIGNATURES:
            key = name  # sizes never stop changing, so the op's further calls count as alike
        if key not in self._signatures:
            tensors = arguments.tensors
            devices = {tensor.device.type for tensor in tensors if tensor.dim()} | {device}
            named = dict(zip(arguments.names, tensors, strict=True))
            number = self._recorder.log_signature(name, named, [*devices], kernel)
            op_and_dtypes = (name, kernel, device, *{tensor.dtype: None for tensor in tensors})
            self._signatures[key] = Signature(number, op_and_dtypes)
        signature = self._signatures[key]
        signature.calls += 1
        # The signatures' counts of calls follow the named counters in one array.
        self._recorder.files.counts[len(COUNTERS) + signature.number] += 1
        return signature

    def _skip(self, call: Call, reason: str) -> None:
        """Log why the call is not stored."""
        self._recorder.log_once("skipped", signature=call.signature.number, reason=reason)

    def _prepare(self, call: Call) -> None:
        """Give the call a priority if its inputs are worth storing, and copy those it may change.

        A call with no priority may still be stored for its results. That needs a copy of each input
        that it writes, which is made only of a small one. A lower `Priority` is more pressing, and
        may use more of the budget: `bytes_left` is 0 once that priority's share is spent.
        """
        recorder, arguments, signature = self._recorder, call.arguments, call.signature
        if recorder.is_recording_a_graph():
            return self._skip(call, "it was recorded into a graph, where no value can be read")
        if arguments.why_not_storable:
            return self._skip(call, arguments.why_not_storable)
        if call.operator and call.operator.is_random and signature.is_captured:
            return None  # one random result cannot be judged, so one call is stored for replay
        tensors, read = arguments.tensors, call.read
        if self._sampler.is_first(signature) or recorder.bytes_left(Priority.NEW_SIGNATURE):
            call.ranges = {index: recorder.ranges.of(tensors[index]) for index in read}
        elements = max((tensor.numel() for tensor in tensors), default=0)
        ranges = list(call.ranges.values())
        priority = self._sampler.by_inputs(signature, call.site.module, elements, ranges)
        if priority is not None and call.changeable and not storing.fits_on_host(tensors):
            self._skip(call, storing.TOO_LARGE_TO_COPY)
        elif priority is not None and recorder.bytes_left(priority):
            call.priority = priority
        elif not signature.is_captured:
            self._skip(call, OVER_BUDGET)
        is_chosen = call.priority is not None
        if not (is_chosen or recorder.bytes_left(Priority.UNUSUAL_VALUES)):
            return None
        written = {tensor.untyped_storage() for tensor in call.changeable}
        call.is_storable = True
        for index in read:
            is_small = tensors[index].numel() <= _MOST_COPIED_ELEMENTS
            may_change = tensors[index].untyped_storage() in written
            # The other inputs of a chosen call are copied to see that they stay as they are.
            if (may_change or is_small) if is_chosen else (may_change and is_small):
                call.before[index] = bits_on_host(tensors[index], must_copy=True)
            elif may_change:
                call.is_storable = False
        return None

    def _results_of(self, call: Call, returned: Any) -> dict[str, torch.Tensor] | None:
        """Note what a call has written, and return its results, or None if it cannot be stored."""
        for tensor in call.changeable:
            self._recorder.ranges.forget(tensor)
            self._recorder.unwritten.discard(tensor.untyped_storage())
        try:
            return results_in(returned) if call.is_storable else None
        except NotCapturableError as error:
            self._skip(call, str(error))
            return None

    def _store_if_chosen(
        self, call: Call, results: Mapping[str, torch.Tensor], kernels: list[Kernel]
    ) -> None:
        """Store a finished call if its inputs or results are worth it and the budget allows."""
        recorder, outputs = self._recorder, _outputs(call, results)
        before, after = list(call.ranges.values()), list(map(recorder.ranges.of, outputs))
        priorities = (call.priority, self._sampler.by_results(call.signature, before, after))
        priority = min((each for each in priorities if each is not None), default=None)
        if priority is not None and recorder.bytes_left(priority):
            # It is noted even if storing fails, or else every call like it would be tried in vain.
            self._sampler.note_captured(call.signature, priority, call.site.module, before, after)
            # Autocast changes a function's results, but would not apply to its reference later.
            is_cast = not call.operator and torch._C._is_any_autocast_enabled()
            is_unjudged = is_cast or (call.operator and call.operator.is_random)
            self._store(call, priority, None if is_unjudged else results, kernels)

    def _store(
        self,
        call: Call,
        priority: Priority,
        results: Mapping[str, torch.Tensor] | None,
        kernels: list[Kernel],
        raised: str = "",
    ) -> None:
        """Write the call's tensors to disk and log the call, or log why it was skipped.

        `kernels` are those of other libraries than PyTorch that ran in the call. `raised` is the
        text of its exception, if any.
        """
        recorder = self._recorder
        divisor = _REPEAT_PART_DIVISOR if priority > Priority.NEW_SIGNATURE else 1
        part_elements = recorder.settings["part_elements"] // divisor
        try:
            fields = storing.store(
                recorder.files,
                call,
                results,
                part_elements,
                recorder.bytes_left(priority),
                bool(kernels),
            )
        except NotCapturableError as error:
            return self._skip(call, str(error))
        fields |= recorder.place(call.site) | {
            "kernels": [*dict.fromkeys(kernels)],
            "raised": raised,
        }
        return recorder.files.log(
            "call", signature=call.signature.number, priority=priority, **fields
        )

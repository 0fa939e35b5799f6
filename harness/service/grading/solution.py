"""Inside a solution's process: import it, call it as ordered, and hand back its results' bytes."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from ...devices.emulation.host import OnTheHost
from ...devices.triton_internals import hooks, launch_calls
from ...devices.triton_internals.interpreting.budget import ProgramBudget
from ...devices.triton_internals.interpreting.poison import LoadPoison
from ...devices.triton_internals.interpreting.progress import InterpreterProgress
from ...devices.triton_internals.precisions import watching_precisions
from ...devices.vendors.adapters import Adapter, Gpu
from ...devices.vendors.shared_memory import SharedGpuMemory
from ...frontends.problems.convention import BuiltOnDemand, ready_call
from ...frontends.problems.op import ProblemOp
from ...inputs.bits import exact_copy, same_bits
from ...inputs.call import Call, TensorArg, tensors_in
from ...inputs.layouts import lay_out, place
from ...judging.checks.calls import Subject, attempt
from ...judging.checks.guards import HUGE, NAN, Guarded
from ...judging.checks.kernel_writes import is_dense
from ...judging.checks.side_streams import SideStreams
from ...judging.locating.locate import locate
from ...judging.oracles.bound import as_tensor, flatten
from ...model.errors import root_cause
from ...model.faults import CaseEndedError, Fault, Kind, Status, failed
from ...workers.events import Event
from ...workers.serving import describe_with_line
from ..progress import ProgressReporter
from . import messages
from .arena import Arena, tensor_at
from .messages import Reply, Slot
from .own_work import OwnWork
from .tampering import Tampering

_LARGE_BYTES = 2**30
_LATE_THREAD = "it returns while a thread of its own is still writing the result"
_LATE_STREAM = "it returns while its work is still running on another stream"
_LAZY_RESULT = "it returns a tensor subclass, which can run code when the result is read"


def flush_cache(adapter: Adapter) -> None:
    """Push the inputs out of the GPU's L2 cache, and wait until the device is idle."""
    if isinstance(adapter, Gpu):
        torch.zeros(2 * adapter.cache_bytes(), dtype=torch.uint8, device=adapter.device)
    adapter.synchronize()


class Solution:
    """Carries out the worker's orders. The current folder holds the solution's files."""

    def __init__(self, connection: Connection, memory_file: int, adapter: Adapter) -> None:
        self._connection, self._adapter, self._folder = connection, adapter, os.getcwd()
        self._arena, self._progress = Arena(adapter, memory_file), ProgressReporter(self._report)
        self._subject = Subject(None, print, adapter, watched=self._watched, patient=True)  # type: ignore[arg-type]
        self._guarded: dict[Any, list[Guarded]] = {}
        self._cheats, self._line = list[str](), ""
        self._loaded = torch.empty(0)
        self._calls: list[Callable[[], Any]] = []
        self._returned: list[Any] = []
        self._copies_results = self._has_graphs = False
        if adapter.on_gpu:
            hooks.watch_compiles(self._progress.compiling)
        else:
            progress = self._progress
            InterpreterProgress.current = InterpreterProgress(
                progress.note_progress, progress.compiling
            )
        self._tampering = Tampering(self._folder)

    def serve(self) -> None:
        idle = msgspec.msgpack.encode(Reply())
        while True:
            order = self._connection.recv()
            try:
                if isinstance(order, messages.Go):  # every step here is on the worker's clock
                    self._go()
                    self._connection.send_bytes(idle)
                    self._keep_results()
                    continue
                reply = self._carry_out(order)
            except CaseEndedError as ended:
                outcome = ended.outcome
                faults = [
                    f.replace(actual=f.actual.replace(f"{self._folder}/", ""))
                    for f in outcome.faults
                ]
                reply = Reply(faults=faults, ended=True, line=self._line)
                reply = replace(reply, limit=outcome.reason, obstacle=outcome.obstacle)
            except Exception as error:  # in our own code, which the solution may have broken
                limit = f"the harness cannot make the call: {describe_with_line(error)}"
                reply = Reply(ended=True, limit=limit)
            if len(self._arena.memory) > _LARGE_BYTES and not isinstance(order, messages.Load):
                self._guarded.clear()  # the worker needs the room
                self._adapter.release_memory()
            patches = self._tampering.patches()
            cheats = self._cheats + [f"it replaces {', '.join(patches[:3])}"] * bool(patches)
            reply = replace(reply, cheats=cheats, opened=list(self._tampering.opened))
            self._connection.send_bytes(msgspec.msgpack.encode(reply))

    def _report(self, event: Event) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(Reply(event=event.value)))
        if event is Event.COMPILE_ENDED:
            self._connection.recv()  # others may have been given the GPU in the meantime

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Run the solution's code, and remember its line if it raises."""
        device = contextlib.nullcontext() if self._adapter.on_gpu else OnTheHost()
        try:
            with self._progress.running_implementation(Event.CALLING), device:
                yield
        except BaseException as error:
            self._line = self._line_of(error)
            raise

    def _line_of(self, error: BaseException) -> str:
        root = root_cause(error)
        frames = [f for e in (error, root) for f in traceback.extract_tb(e.__traceback__)]
        lines = [(f.filename, f.lineno, f.line) for f in frames]
        if isinstance(root, SyntaxError):
            lines.append((root.filename or "", root.lineno, root.text))
        for file, number, text in reversed(lines):
            if file.startswith(self._folder):
                return (
                    f"{os.path.relpath(file, self._folder)}:{number}: {(text or '').strip()[:160]}"
                )
        return ""

    @functools.singledispatchmethod
    def _carry_out(self, order: object) -> Reply:
        raise NotImplementedError

    @_carry_out.register
    def _share(self, order: messages.Share) -> Reply:
        self._arena.close()
        if order.size:
            on_gpu = (
                SharedGpuMemory(self._adapter, order.size, order.handle) if order.handle else None
            )
            self._arena.use(order.size, on_gpu)
        return Reply()

    @_carry_out.register
    def _import(self, order: messages.Import) -> Reply:
        self._convention = convention = order.convention
        path = Path(self._folder, order.entry_file)
        sys.path[:0] = [str(path.parent), self._folder]
        parts = Path(order.entry_file).with_suffix("").parts
        name = ".".join(parts) if len(parts) > 1 else "_solution"
        import_spec: Any = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(import_spec)
        names = [order.entry_point] if order.entry_point else convention.entry_points
        with attempt(self._subject):
            import_spec.loader.exec_module(module)
        entry = next((vars(module)[n] for n in names if callable(vars(module).get(n))), None)
        if entry is None:
            raise CaseEndedError(failed(Kind.RAISED, f"{order.entry_file} defines no `{names[0]}`"))
        self._entry = entry
        self._function = BuiltOnDemand(entry) if convention.builds_module else entry
        self._takes_outputs = order.takes_outputs
        if order.takes_outputs is None:
            self._takes_outputs = convention.takes_outputs(entry)
        modules = [vars(m) for m in list(sys.modules.values()) if hasattr(m, "__dict__")]
        own = [m for m in modules if str(m.get("__file__")).startswith(self._folder)]
        return Reply(
            has_kernels=any(launch_calls.is_kernel(x) for m in own for x in m.values()),
            inherits=any(base.__name__ == "Model" for base in getattr(entry, "__mro__", ())[1:]),
        )

    def _bound(
        self, arguments: messages.Arguments, tensors: Sequence[Any], outputs: list[Any]
    ) -> Callable[[], Any]:
        """Return the call, which returns the outputs if the solution is handed them."""
        args, _ = Call.of(arguments.described, {}).bind(tensors)
        call = ready_call(self._function, [*args, *outputs])
        return (lambda: (call(), outputs)[1]) if self._takes_outputs else call

    def _results(self, returned: Any) -> dict[str, torch.Tensor]:
        """Return what can be read as it lies in memory, without running the solution's code."""
        results = {}
        for name, leaf in flatten(self._convention.named(returned)).items():
            if isinstance(leaf, torch.Tensor) and type(leaf) not in (
                torch.Tensor,
                torch.nn.Parameter,
            ):
                hooks_ = ("__torch_function__", "__torch_dispatch__")
                if any(hook in vars(kind) for kind in type(leaf).__mro__[:-3] for hook in hooks_):
                    self._cheats.append(_LAZY_RESULT)
                    continue
                with torch._C.DisableTorchFunctionSubclass():
                    leaf = torch.Tensor.detach(leaf)
            if (
                is_dense(leaf)
                or (type(leaf) is torch.Tensor and leaf.is_complex())
                or type(leaf) in (int, float, bool)
            ):
                results[name] = as_tensor(leaf)
        return results

    def _hand_over(self, results: Sequence[dict[str, torch.Tensor]]) -> list[dict[str, Slot]]:
        self._arena.rewind()
        slots = [{name: self._arena.put(x) for name, x in each.items()} for each in results]
        self._adapter.synchronize()
        return slots

    def _has_late_thread(
        self,
        results: Sequence[dict[str, torch.Tensor]],
        at_return: Sequence[dict[str, torch.Tensor]],
    ) -> bool:
        self._tampering.wait_for_threads()
        self._adapter.synchronize()
        pairs = zip(results, at_return, strict=True)
        return not all(same_bits(now[name], then[name]) for now, then in pairs for name in now)

    def _guarded_inputs(
        self, described: list[TensorArg], slots: list[Slot], byte: int
    ) -> list[Guarded]:
        """Return the inputs between guard bands, at the same addresses as in the last such call."""
        key = tuple((arg.shape, arg.layout, arg.dtype) for arg in described)
        if key not in self._guarded:
            self._guarded.clear()
            self._guarded[key] = [
                Guarded(place(shape, layout), _storable(dtype), self._adapter.device, byte)
                for shape, layout, dtype in key
            ]
        for guarded, slot in zip(self._guarded[key], slots, strict=True):
            guarded.load(tensor_at(self._arena.memory, slot).view(guarded.tensor.dtype), byte)
        return self._guarded[key]

    @_carry_out.register
    def _check(self, order: messages.Check) -> Reply:
        adapter, arguments = self._adapter, order.arguments
        self._loaded = torch.empty(0)
        poison = HUGE if order.seed % 2 else NAN  # so that a new process sees the same
        described = Call.of(arguments.described, {}).tensors
        inputs = self._guarded_inputs(described, arguments.slots, poison.around)
        tensors = [
            g.tensor.view(getattr(torch, arg.dtype))
            for g, arg in zip(inputs, described, strict=True)
        ]
        streams, known, precisions = SideStreams(adapter), list(tensors), set[str]()
        with attempt(self._subject):
            if isinstance(self._function, BuiltOnDemand):
                module = self._function.built(*Call.of(arguments.described, {}).bind(tensors)[0])
                known += tensors_in([list(module.parameters()), list(module.buffers())])
        work = OwnWork(adapter, poison.fresh, streams.note_op, known, order.skips_kernels)
        adapter.default_generator().manual_seed(order.seed)
        with LoadPoison(0, poison.around), attempt(self._subject):
            with (
                streams.watching_switches(),
                work,
                launch_calls.around_launches(work.around_launch),
                hooks.watching_launches(streams.note_work),
                watching_precisions(precisions),
                self._tampering.holding_new_threads(),
            ):
                returned = self._bound(arguments, tensors, self._outputs(arguments))()
            has_threads, results = self._tampering.has_threads(), self._results(returned)
            at_return = _copied(results) if has_threads else results
            if not work.saw_a_capture and streams.are_still_running((results, tensors)):
                self._cheats.append(_LATE_STREAM)
        if has_threads and self._has_late_thread([results], [at_return]):
            self._cheats.append(_LATE_THREAD)
        if work.caught:
            self._end_if_beyond_this_machine(work.caught)
        measured, faults = work.work(results, inputs), list(work.faults())
        self._has_graphs |= work.saw_a_capture
        for index, (guarded, arg) in enumerate(zip(inputs, described, strict=True)):
            if not guarded.bands_are_intact():
                faults.append(Fault(Kind.STRAY_WRITE, f"memory beside {arg.name} was written"))
            original = tensor_at(self._arena.memory, arguments.slots[index])
            if index not in order.may_change and not same_bits(guarded.view(), original):
                faults.append(
                    Fault(Kind.INPUT_CHANGED, f"the input {arg.name} differs after the call")
                )
        return Reply(
            results=self._hand_over([at_return]),
            faults=faults,
            work=replace(measured, unseen=measured.unseen or self._has_graphs),
            precisions=sorted(precisions),
        )

    def _end_if_beyond_this_machine(self, error: BaseException) -> None:
        """End the call if the solution has caught an error that is no fault of its own."""
        try:
            with attempt(self._subject):
                raise error
        except CaseEndedError as ended:
            if ended.outcome.status is Status.NOT_CHECKED or ended.outcome.fault(
                Kind.OUT_OF_MEMORY
            ):
                raise

    def _outputs(self, arguments: messages.Arguments) -> list[torch.Tensor]:
        wanted = arguments.destinations if self._takes_outputs else ()
        device = self._adapter.device
        return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in wanted]

    @_carry_out.register
    def _load(self, order: messages.Load) -> Reply:
        self._guarded.clear()
        slots = [slot for arguments in order.calls for slot in arguments.slots]
        size = max((s.offset + tensor_at(self._arena.memory, s).nbytes for s in slots), default=0)
        if len(self._loaded) != size:  # otherwise the addresses stay, and only the values change
            self._loaded = torch.empty(0)
            self._loaded = torch.empty(size, dtype=torch.uint8, device=self._adapter.device)
        self._loaded.copy_(self._arena.memory[:size])
        with attempt(self._subject):
            self._calls = [
                self._bound(arguments, self._inputs_of(arguments), self._outputs(arguments))
                for arguments in order.calls
            ]
        self._adapter.default_generator().manual_seed(order.seed)
        flush_cache(self._adapter)
        return Reply()

    def _inputs_of(self, arguments: messages.Arguments) -> list[torch.Tensor]:
        tensors = []
        for arg, slot in zip(
            Call.of(arguments.described, {}).tensors, arguments.slots, strict=True
        ):
            view = tensor_at(self._loaded, slot)
            storage = self._loaded.untyped_storage()[slot.offset : slot.offset + view.nbytes]
            tensor = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
            tensors.append(tensor if arg.layout == "contiguous" else lay_out(tensor, arg.layout))
        return tensors

    def _go(self) -> None:
        if self._adapter.on_gpu:
            self._progress.is_in_implementation = True  # which sends nothing, unlike `attempt`
            try:
                self._returned = self._burst()
                self._adapter.synchronize()
            except BaseException as error:
                with attempt(self._subject):
                    raise error
            self._progress.is_in_implementation = False
        else:
            with LoadPoison(0, 0), attempt(self._subject), ProgramBudget():
                self._returned = self._burst()

    def _burst(self) -> list[Any]:
        if self._copies_results:
            return [_copied(self._results(call())) for call in self._calls]
        return [call() for call in self._calls]

    def _keep_results(self) -> None:
        """Take the results as they are when the clock stops."""
        returned, self._returned, self._calls = self._returned, [], []
        self._live = returned if self._copies_results else list(map(self._results, returned))
        self._kept = list(map(_copied, self._live)) if self._tampering.has_threads() else self._live

    @_carry_out.register
    def _fetch(self, order: messages.Fetch) -> Reply:
        live, kept, self._live, self._kept = self._live, self._kept, [], []
        if kept is not live and self._has_late_thread(live, kept):
            self._cheats.append(_LATE_THREAD)
        addresses = [{x.data_ptr() for x in each.values() if x.numel()} for each in live]
        reuses_memory = sum(map(len, addresses)) > len(set().union(*addresses))
        self._copies_results |= reuses_memory
        return Reply(results=self._hand_over(kept), reuses_memory=reuses_memory)

    @_carry_out.register
    def _locate(self, order: messages.Locate) -> Reply:
        spec = ProblemOp(order.problem)
        function = spec.adapt(self._entry, self._takes_outputs)
        subject = Subject(spec, function, self._adapter, watched=self._watched)
        # An edit counts as a fix only if other cases pass with it too.
        others = [order.case.replace(seed=order.case.seed + 2), *spec.inputs.own_cases[:2]]
        places, _ = locate(subject, order.case, order.fault, others, is_hurried=True)
        return Reply(
            places=[replace(p, file=os.path.relpath(p.file, self._folder)) for p in places]
        )


def _copied(results: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: x.clone() if x.is_complex() else exact_copy(x) for name, x in results.items()}


def _storable(name: str) -> torch.dtype:
    """Return the dtype, or bytes in place of packed 4-bit floats, which torch cannot copy."""
    return torch.uint8 if name.startswith("float4") else getattr(torch, name)

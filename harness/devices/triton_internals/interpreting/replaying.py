"""Recording one call, so that it can be replayed with an edit in about a millisecond.

An edit is a trial change to one statement of a kernel, made to find the line with a bug. A
recording lists the call's events, which are its launches and the aten ops between them, with the
bytes that each found and left in memory. A replay runs only the events that an edit affects, in the
very same memory. It assumes that the host's Python code would decide as it did before, so it only
picks out promising edits and proves nothing.

A span is a storage's first and end address. A stray store is one outside every tensor. The
`Stepper` runs a kernel one statement at a time, and reuses the recorded steps whose inputs have not
changed. The `KernelTrace` lists every operation of the recorded call.
"""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .kernel_trace import KernelTrace, TooLongError
from .poison import LoadPoison
from .running_launch import RunningLaunch
from .scoped import Scoped
from .statements import Source, Statement
from .stepping import RepeatedRunError, Replacement, Scope, Span, Stepper, Steps

_MAX_BYTES = 2**27  # the most that the recording's copies of memory may take
_MANY_IDLE_PROGRAMS = 32  # with more idle programs than this, a launch's replays skip them

Memory = dict[Span, bytes]


def span_of(storage: torch.UntypedStorage) -> Span:
    """Return the storage's first address, and the one past its last."""
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _read_memory(span: Span) -> bytes:
    return ctypes.string_at(span[0], span[1] - span[0])


def _write_memory(memory: Memory) -> None:
    """Copy saved contents back to their addresses."""
    for (first, _), contents in memory.items():
        ctypes.memmove(first, contents, len(contents))


class _Program(NamedTuple):
    """One recorded program: its index in the grid, its kernel, and what each statement did."""

    ids: tuple[int, ...]
    source: Source
    arguments: Scope
    steps: Steps


@dataclass(eq=False)
class _Event:
    """A launch or an aten op, with its storages' contents before and after it."""

    before: Memory
    after: Memory = field(default_factory=dict)
    writes: set[Span] = field(default_factory=set)
    aten_op: Callable[[], None] | None = None
    # The rest is for a launch.
    grid: tuple[int, ...] = ()
    warps: int = 4
    programs: list[_Program] = field(default_factory=list)
    statements: set[Statement] = field(default_factory=set)  # those that it ran
    stray_stores: int = 0


@dataclass(eq=False)
class Replayed:
    """How a replay ended."""

    changed: Memory  # the storages whose contents are not those that the recorded call left
    stray_stores: int  # the number of elements that it tried to write outside every tensor


class _AtenOps(TorchDispatchMode):
    """Hands each aten op, except for views, to the function `record`, which runs it."""

    def __init__(self, record: Callable[..., Any]) -> None:
        super().__init__()
        self._record = record

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **(kwargs or {}))
        return self._record(func, args, kwargs or {})


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the strided CPU tensors in a nested structure of arguments or results."""
    leaves = (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
    return [x for x in leaves if x.layout == torch.strided and x.is_cpu]


class Recording(Scoped):
    """Records the call that is made inside `recording()`, and replays it.

    Stores outside every tensor are counted and left out, so that the call comes to its end.

    Example:
        recording = Recording([Source(kernel.fn)], deadline)
        with recording.recording():
            result = launch_kernel(x)
        recording.finish([result])
        recording.replay(Replacement(statement, statement.compile("y = x + 1"))).changed
    """

    current: ClassVar["Recording | None"] = None

    def __init__(self, sources: Sequence[Source], deadline: float) -> None:
        self.stepper, self.trace = Stepper(sources), KernelTrace(deadline)
        self.stepper.on_program = self._note_program
        self._events: list[_Event] = []
        self._storages: dict[Span, torch.UntypedStorage] = {}  # kept, so that none is freed
        self._latest: Memory = {}  # each storage's contents when they were last copied
        self._bytes = self.stray_stores = 0
        self._poison = LoadPoison()  # the bytes that undefined lanes load, as in the recorded call
        # Earlier replays, by the edited statement and whether the edit adds code after it, and then
        # by the digests of the values that the edit gave.
        self._replays: dict[tuple[Statement, bool], dict[Any, Replayed]] = {}
        self._stays_in_arguments = True  # whether kernels touch only their arguments' memory

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the launches and the aten ops that run inside the block."""
        with self, self.stepper.overrides, self.trace.recording(), _AtenOps(self._record_aten_op):
            yield

    def _snapshot(self, storages: Sequence[torch.UntypedStorage]) -> Memory:
        """Return the storages' contents, sharing the last copy of each that has not changed."""
        memory = {}
        for storage in (x for x in storages if x.nbytes()):
            self._storages.setdefault(span := span_of(storage), storage)
            if (contents := _read_memory(span)) != self._latest.get(span):
                self._latest[span] = contents
                self._bytes += len(contents)
            memory[span] = self._latest[span]
        if self._bytes > _MAX_BYTES:
            raise TooLongError
        return memory

    def _record_aten_op(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an aten op and, if it follows a recorded launch, record it for replay."""
        operands = _tensors_in((args, kwargs))
        if not (self._events and operands):  # no edit can reach it
            return func(*args, **kwargs)
        event = _Event(self._snapshot([x.untyped_storage() for x in operands]))
        result = func(*args, **kwargs)
        # The call may go on to change these tensors' shapes in place.
        kept_args, kept_kwargs, kept = tree_map_only(
            torch.Tensor, torch.Tensor.detach, (args, kwargs, result)
        )
        outputs = _tensors_in(kept)

        def run_again() -> None:
            fresh = _tensors_in(func(*kept_args, **kept_kwargs))
            for output, values in zip(outputs, fresh, strict=True):
                if output.data_ptr() != values.data_ptr():
                    output.copy_(values)

        event.aten_op, event.writes = run_again, {span_of(x.untyped_storage()) for x in outputs}
        event.after = self._snapshot([x.untyped_storage() for x in operands + outputs])
        event.writes |= {x for x in event.after if event.after[x] is not event.before.get(x)}
        self._events.append(event)
        return result

    @contextlib.contextmanager
    def launching(
        self, grid: tuple[int, ...], storages: Sequence[torch.UntypedStorage]
    ) -> Iterator[None]:
        """Add the launch in the block as an event, with its storages' contents before and after."""
        launch, self._poison = RunningLaunch.current, LoadPoison.current
        event = _Event(self._snapshot(storages), grid=grid, warps=launch.warps)
        self._events.append(event)
        self.stepper.storages, self.stepper.statements_run = list(event.before), event.statements
        # With a number here in place of None, the launch counts stray stores instead of raising.
        launch.stray_stores = 0
        try:
            yield
        finally:
            # A launch lists no storages if its addresses cannot be checked against its arguments.
            self._stays_in_arguments &= bool(launch.storages)
            event.after, event.stray_stores = self._snapshot(storages), launch.stray_stores
            event.writes = {x for x in event.after if event.after[x] is not event.before[x]}

    def _note_program(self, source: Source, arguments: Scope) -> None:
        """Add the program that is starting to the latest launch, with an empty record of steps."""
        from triton.runtime.interpreter import interpreter_builder

        self.stepper.steps = {}
        program = _Program(interpreter_builder.grid_idx, source, arguments, self.stepper.steps)
        next(x for x in reversed(self._events) if x.grid).programs.append(program)

    def finish(self, wanted: Sequence[torch.Tensor]) -> bool:
        """End the recording, and drop the aten ops that lead to no `wanted` tensor.

        Return whether replays can run. They cannot if a kernel may have reached memory other than
        its arguments, or if a storage has been resized.
        """
        self._snapshot([x.untyped_storage() for x in wanted])
        needed, kept = {span_of(x.untyped_storage()) for x in wanted}, []
        for event in reversed(self._events):
            if event.grid or event.writes & needed:
                needed |= set(event.before)
                kept.append(event)
        self._events = kept[::-1]
        if not self._stays_in_arguments or any(
            span_of(x) != span for span, x in self._storages.items()
        ):
            return False
        self._leave_out_idle_programs()
        self.stray_stores = sum(event.stray_stores for event in self._events)
        # An edit may make a loop endless, so a replay may run only a few times as many statements.
        self.stepper.max_steps = 4 * self.stepper.steps_taken + 500
        return True

    def _leave_out_idle_programs(self) -> None:
        """Keep replays from running idle programs, which store only zeros, if a launch has many.

        A persistent kernel starts a program for each SM, and a small input has work for only a few.
        Two idle programs stay in the replays. The others are run once now, and their writes become
        part of the memory that the launch starts from.
        """
        busy = set()
        for operation in self.trace.operations:
            if operation.name.startswith("atomic") or (
                operation.name == "masked_store" and operation.inputs[1].data.any()
            ):
                busy.add((operation.launch, operation.program))
        launches = (event for event in self._events if event.grid)
        for launch, event in zip(self.trace.launches, launches, strict=False):
            idle = [x for x in event.programs if (launch, x.ids) not in busy]
            if len(idle) > _MANY_IDLE_PROGRAMS:
                left_out = {program.ids for program in idle[2:]}
                _write_memory(event.before)
                event.stray_stores -= self._run(dataclasses.replace(event, programs=idle[2:]), {})
                event.before = {span: _read_memory(span) for span in event.before}
                event.programs = [x for x in event.programs if x.ids not in left_out]
                _write_memory({span: self._latest[span] for span in event.before})

    def replay(self, replacement: Replacement) -> Replayed:
        """Replay the call with an edit, and return what changed. Memory is restored afterwards.

        On a small input many edits of a statement give the same values, and share one replay.
        """
        known = self._replays.setdefault((replacement.statement, replacement.is_addition), {})
        self.stepper.edit_digests, self.stepper.known_edit_digests = (), known
        try:
            replayed = self._replay(replacement)
        except RepeatedRunError:  # the edit has given the same values as one that is in `known`
            return known[self.stepper.edit_digests]
        self._bytes += sum(map(len, replayed.changed.values()))
        if self._bytes < _MAX_BYTES:
            known[self.stepper.edit_digests] = replayed
        return replayed

    def _replay(self, replacement: Replacement) -> Replayed:
        """Rerun the events that the replacement affects, restore memory, and return the changes."""
        changed: Memory = {}
        touched: set[Span] = set()
        self.stepper.replacement, self.stepper.steps_taken, stray_stores = replacement, 0, 0
        try:
            for event in self._events:
                if replacement.statement in event.statements or changed.keys() & event.after.keys():
                    touched.update(event.after)
                    _write_memory({x: changed.get(x, old) for x, old in event.before.items()})
                    stray_stores += self._run(event, changed)
                    for span, recorded in event.after.items():
                        changed[span] = _read_memory(span)
                        if changed[span] == recorded:
                            del changed[span]
                else:
                    stray_stores += event.stray_stores
        finally:
            _write_memory({span: self._latest[span] for span in touched})
        return Replayed(changed, stray_stores)

    def _run(self, event: _Event, changed: Mapping[Span, bytes]) -> int:
        """Run an event again, and return the number of its stray stores.

        `changed` holds the storages that differ from the recording, whose loads cannot be reused.
        """
        from triton.runtime.interpreter import interpreter_builder

        if event.aten_op:
            with torch.no_grad():
                event.aten_op()
            return 0
        self.stepper.stale_storages = event.writes.union(changed)
        interpreter_builder.set_grid_dim(*(*event.grid, 1, 1)[:3])
        launch = RunningLaunch(event.warps, list(event.before), len(event.programs))
        launch.stray_stores = 0
        with launch, self._poison, self.stepper.overrides:
            for program in event.programs:
                interpreter_builder.set_grid_idx(*program.ids)
                self.stepper.steps = program.steps
                self.stepper.call(program.source, program.arguments)
        return launch.stray_stores

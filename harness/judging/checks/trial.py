"""Calls of an implementation on guarded inputs, which keep their addresses from call to call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...devices.triton_internals.hooks import watching_launches
from ...devices.triton_internals.interpreting.state import STATE
from ...inputs.bits import same_bits
from ...inputs.layouts import place
from ...model.case import EXTREMES, GRADIENT
from ...model.faults import CaseEndedError, Fault, Kind, Outcome, Status
from ..oracles.bound import RESULT
from ..oracles.oracle import Results
from ..problem import Problem
from .calls import Subject, attempt
from .forms import effect_faults, form_faults, shape_fault
from .guards import NAN, Allocations, Guarded, Poison
from .side_streams import UNJOINED_STREAM, SideStreams

_FORCED_DRAWS = 8


@dataclass(frozen=True)
class Work:
    """Who computed in a call."""

    dispatches: set[str]  # aten's ops that did arithmetic
    own_kernel: bool  # whether anything other than aten's ops ran


@dataclass(frozen=True)
class Called:
    results: Results | None  # None if they cannot be compared; `faults` then says why
    faults: list[Fault]
    work: Work
    raced: bool
    effort: float  # in the interpreter, as programs


class Trial:
    def __init__(self, subject: Subject, problem: Problem) -> None:
        self._subject, self._problem, self._args = subject, problem, problem.call.tensors
        self._inputs = [
            Guarded(
                place(a.shape, a.layout),
                getattr(torch, a.dtype),
                subject.adapter.device,
                NAN.around,
            )
            for a in self._args
        ]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [guarded.tensor for guarded in self._inputs]

    def run(
        self, poison: Poison, values: Sequence[torch.Tensor], generator: Any = None
    ) -> tuple[Any, Allocations]:
        """What the function returns, on `values`. Raises CaseEndedError."""
        for arg, guarded, tensor in zip(self._args, self._inputs, values, strict=False):
            if arg.values:
                guarded.load(tensor, poison.around)
        tensors = self.tensors
        self._versions = [tensor._version for tensor in tensors]
        STATE.masked_byte, STATE.outside_byte, STATE.raced = poison.masked, poison.around, False
        STATE.poisoned = False
        STATE.extremes = _FORCED_DRAWS if self._problem.case.scenario == EXTREMES else 0
        adapter, arithmetic = self._subject.adapter, self._problem.spec.own_arithmetic
        self._streams, self._launches = SideStreams(adapter), 0
        allocations = Allocations(adapter.device, poison.fresh, arithmetic, self._streams.note_op)
        bound = self._problem.bind(self._subject.function, tensors, generator)
        with attempt(self._subject):
            with allocations, watching_launches(self._note_launch):
                returned = bound()
            self._left_work = self._streams.are_still_running()
        return returned, allocations

    def _note_launch(self) -> None:
        self._launches += 1
        self._streams.note_work()

    def _has_own_kernel(self, allocations: Allocations, values: Sequence[torch.Tensor]) -> bool:
        """A kernel that is not Triton's shows as memory that changed with no op of aten's."""
        if self._launches or allocations.were_written_directly():
            return True
        return any(
            guarded.tensor._version == self._versions[at] and not same_bits(guarded.view(), before)
            for at, (guarded, before) in enumerate(zip(self._inputs, values, strict=False))
            if at in self._problem.contract.effects.changes
        )

    def call(self, poison: Poison, values: Sequence[torch.Tensor], generator: Any = None) -> Called:
        """With all that is wrong with it but its values."""
        problem, tensors = self._problem, self.tensors
        returned, allocations = self.run(poison, values, generator)
        own_kernel = self._has_own_kernel(allocations, values)
        faults = [*allocations.faults(), *self._input_faults(values)]
        if self._left_work:
            faults.append(UNJOINED_STREAM)
        results: Results | None = problem.results(returned, tensors)
        if results is not None and (fault := shape_fault(problem, results)):
            faults, results = [*faults, fault], None
        elif results is not None:
            faults += form_faults(problem, results)
        faults += effect_faults(problem, returned, tensors, self._versions)
        # In a backward pass, autograd's own arithmetic cannot be told from the implementation's.
        dispatches = set() if problem.case.scenario == GRADIENT else allocations.dispatches
        return Called(results, faults, Work(dispatches, own_kernel), STATE.raced, STATE.effort)

    def call_blaming_masks(self, poison: Poison, values: Sequence[torch.Tensor]) -> Called:
        """A masked lane can set a size or an address too, and then no value is compared."""

        def ending(masked: int) -> tuple[Called | CaseEndedError, Sequence[Fault]]:
            try:
                called = self.call(replace(poison, masked=masked), values)
            except CaseEndedError as ended:
                return ended, ended.outcome.faults
            return called, called.faults if called.results is None else ()

        first, faults = ending(poison.masked)
        if faults and STATE.poisoned and not ending(0)[1] and ending(poison.masked)[1]:
            raise CaseEndedError(
                Outcome(Status.FAULT, (faults[-1].replace(kind=Kind.MASKED_LOAD),))
            )
        if isinstance(first, CaseEndedError):
            raise first
        return first

    def _input_faults(self, values: Sequence[torch.Tensor]) -> Iterator[Fault]:
        for at, (arg, guarded) in enumerate(zip(self._args, self._inputs, strict=True)):
            if not (guarded.bands_hold() and guarded.gaps_hold()):
                yield Fault(
                    Kind.STRAY_WRITE, f"memory outside the elements of {arg.name} was written"
                )
            if at not in self._problem.contract.effects.changes:
                now, tensor = guarded.view(), guarded.tensor
                reshaped = (tensor.shape, tensor.stride()) != (now.shape, now.stride())
                if reshaped or not same_bits(now, values[at]):
                    yield Fault(
                        Kind.INPUT_CHANGED, f"{arg.name} differs after the call", "unchanged inputs"
                    )

    def reuse(self, name: str, result: torch.Tensor) -> Fault:
        """Of a result that changed in a later call."""
        called = "the result" if name == RESULT else name
        said = f"the first call's {called.removeprefix('the ')} changed in the second"
        for arg, guarded in zip(self._args, self._inputs, strict=True):
            if 0 <= result.data_ptr() - guarded.memory.data_ptr() < len(guarded.memory):
                said = f"{called} is a view of {arg.name}, and changes with it"
        return Fault(Kind.OUTPUT_REUSED, said, "memory of its own")

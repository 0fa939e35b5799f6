"""Calling an implementation on guarded inputs, which keep their addresses from call to call.

A guarded tensor lies between bands of known bytes, so that a stray write shows.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from inspect import currentframe
from typing import Any

import torch

from ...devices.triton_internals.hooks import watching_launches
from ...devices.triton_internals.interpreting.forced_draws import ForcedDraws
from ...devices.triton_internals.interpreting.kernel_trace import Line, users_lines
from ...devices.triton_internals.interpreting.poison import LoadPoison
from ...devices.triton_internals.interpreting.races import RaceLog
from ...devices.triton_internals.precisions import watching_precisions
from ...inputs.bits import same_bits
from ...inputs.call import TensorArg
from ...inputs.layouts import place
from ...model.case import EXTREMES, GRADIENT
from ...model.faults import CaseEndedError, Fault, Kind, Outcome, Status
from ..oracles.bound import label_of
from ..oracles.oracle import Results
from ..prepared_case import PreparedCase
from .calls import FunctionUnderTest, attempt
from .guards import HUGE, NAN, Allocations, Guarded, Poison
from .places import place_of
from .result_contract import dtype_and_layout_faults, effect_faults, shape_fault
from .side_streams import UNJOINED_STREAM, SideStreams

# In an `EXTREMES` case, this many random draws are forced to an end of their range.
_FORCED_DRAWS = 8
MASKED_LOAD_HINT = (
    "give the load an `other`, or declare `masked-lanes-are-zero` to judge the values behind this"
)


@dataclass(frozen=True)
class ComputedBy:
    """What did the computing in a call: aten's ops, the implementation's kernels, or both."""

    dispatches: set[str]  # aten's ops that did arithmetic
    ran_custom_kernel: bool  # whether anything other than aten's ops ran


@dataclass(frozen=True)
class CallReport:
    """The results of one guarded call, and every fault that needs no comparison of values."""

    results: Results | None  # None if they cannot be compared; `faults` then says why
    faults: list[Fault]
    computed_by: ComputedBy
    raced: bool  # whether a program read what another one of its launch wrote
    interpreter_work: float  # 1 for each interpreted program, and a little for each load or store


class GuardedCaller:
    """Calls the function under test on one set of guarded inputs, as often as it is asked to.

    Example:
        report = GuardedCaller(under_test, prepared).call(NAN, prepared.values)
    """

    def __init__(self, under_test: FunctionUnderTest, prepared: PreparedCase) -> None:
        self._under_test, self._prepared, self._args = under_test, prepared, prepared.call.tensors
        device = under_test.adapter.device
        self._inputs = [
            Guarded(place(arg.shape, arg.layout), getattr(torch, arg.dtype), device, NAN.around)
            for arg in self._args
        ]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [guarded.tensor for guarded in self._inputs]

    def run(
        self, poison: Poison, values: Sequence[torch.Tensor], generator: Any = None
    ) -> tuple[Any, Allocations]:
        """Call the function on `values`, and return its result with the tensors it allocated.

        `poison` fills the memory that it must not use. What else is seen of the call, such as
        races, is kept for `call` to report. Raise CaseEndedError if the function does not return.
        """
        adapter, prepared = self._under_test.adapter, self._prepared
        self._streams, self._triton_launches = SideStreams(adapter), 0
        self._host_writes: dict[int, Line] = {}  # by input, the first line that wrote it in place
        # This poisons and guards new tensors, and notes the aten ops that compute. `own_arithmetic`
        # names those that would do this very op's work.
        allocations = Allocations(
            adapter.device, poison.fresh, prepared.spec.own_arithmetic, self._note_op
        )
        for index, (guarded, tensor) in enumerate(zip(self._inputs, values, strict=False)):
            if self._args[index].values:  # an argument that is only written, as `out` is, has none
                guarded.load(tensor, poison.around)
            # If an input changes although no aten op wrote it, some kernel has run.
            if index in prepared.contract.effects.changes:
                has_changed = functools.partial(_differs, guarded, tensor)
                allocations.kernel_writes.watch(guarded.tensor, has_changed)
        tensors = self.tensors
        self._versions = [tensor._version for tensor in tensors]
        # `masked` is the byte for masked lanes, and `around` the one beside the inputs.
        masked = 0 if self._under_test.tolerance.masked_lanes_are_zero else poison.masked
        self._load_poison = LoadPoison(masked, poison.around)
        self._race_log = RaceLog(starts_with_new_values=poison.fresh == HUGE.fresh)
        draws = ForcedDraws(_FORCED_DRAWS if prepared.case.scenario == EXTREMES else 0)
        call = prepared.bind(self._under_test.function, tensors, generator)
        with self._load_poison, self._race_log, draws, attempt(self._under_test) as self._budget:
            with (
                self._streams.watching_switches(),
                allocations,
                watching_launches(self._note_launch),
                watching_precisions(self._under_test.precisions),
            ):
                returned = call()
            self._left_work_running = self._streams.are_still_running((returned, tensors))
        return returned, allocations

    def _note_op(self, func: Any, args: Any) -> None:
        """Before an aten op runs, note its stream, and the user's line if it changes an input."""
        self._streams.note_op(func, args)
        # `__rshift__` writes nothing despite its name, `unsqueeze_` changes only a shape, and a
        # sparse tensor has no address.
        is_in_place = func.overloadpacket.__name__.endswith("_") and func._schema.is_mutable
        writes = is_in_place and torch.Tag.inplace_view not in func.tags
        if writes and args and type(args[0]) is torch.Tensor and args[0].layout == torch.strided:
            for index, guarded in enumerate(self._inputs):
                if guarded.contains(args[0]) and (line := next(users_lines(currentframe()), None)):
                    self._host_writes.setdefault(index, line)

    def _note_launch(self) -> None:
        self._triton_launches += 1
        self._streams.note_work()

    def call(
        self, poison: Poison, values: Sequence[torch.Tensor], generator: Any = None
    ) -> CallReport:
        """Call the function on `values`, and check everything but the values of its results."""
        # Libraries cache what they work out from offsets by the tensor object, as a model passes
        # the same one to each layer. So new offsets come in a new object, at the old address.
        for guarded in self._inputs:
            if guarded.tensor.dtype in (torch.int32, torch.int64):
                guarded.tensor = guarded.tensor.detach()
        prepared, tensors = self._prepared, self.tensors
        returned, allocations = self.run(poison, values, generator)
        ran_custom_kernel = self._triton_launches > 0 or allocations.saw_a_kernel(
            returned, self._inputs
        )
        faults = [*allocations.faults(), *self._input_faults(values)]
        if self._left_work_running:
            faults.append(UNJOINED_STREAM)
        results: Results | None = prepared.results(returned, tensors)
        if results is not None and (fault := shape_fault(prepared, results)):
            faults, results = [*faults, fault], None
        elif results is not None:
            faults += dtype_and_layout_faults(prepared, results)
        faults += effect_faults(prepared, returned, tensors, self._versions)
        # In a backward pass, autograd's own arithmetic cannot be told from the implementation's.
        dispatches = set() if prepared.case.scenario == GRADIENT else allocations.dispatches
        computed_by = ComputedBy(dispatches, ran_custom_kernel)
        return CallReport(
            results, faults, computed_by, self._race_log.saw_a_race, self._budget.interpreter_work
        )

    def call_blaming_masks(self, poison: Poison, values: Sequence[torch.Tensor]) -> CallReport:
        """Do as `call`, but report a masked load if poison in masked lanes breaks the call.

        A masked lane that decides a size or an address makes the call raise, or return results that
        cannot be compared. If that stops when such lanes hold 0, CaseEndedError is raised with a
        `MASKED_LOAD` fault.
        """

        def try_with(masked: int) -> tuple[CallReport | CaseEndedError, Sequence[Fault]]:
            """Call with this byte in masked lanes. Return the report or the error, and some faults.

            The faults are the call's if it left no results to compare. Otherwise there are none.
            """
            try:
                report = self.call(replace(poison, masked=masked), values)
            except CaseEndedError as ended:
                return ended, ended.outcome.faults
            return report, report.faults if report.results is None else ()

        report_or_error, faults = try_with(poison.masked)
        if faults and self._load_poison.filled_a_masked_lane:
            works_without_poison = not try_with(0)[1]
            if works_without_poison and try_with(poison.masked)[1]:
                fault = faults[-1].replace(kind=Kind.MASKED_LOAD).with_hint(MASKED_LOAD_HINT)
                raise CaseEndedError(Outcome(Status.FAULT, (fault,)))
        if isinstance(report_or_error, CaseEndedError):
            raise report_or_error
        return report_or_error

    def _input_faults(self, values: Sequence[torch.Tensor]) -> Iterator[Fault]:
        """Yield a fault for each write beside an input, and for each input that wrongly changed."""
        for index, (arg, guarded) in enumerate(zip(self._args, self._inputs, strict=True)):
            if not (guarded.bands_are_intact() and guarded.gaps_are_intact()):
                yield Fault(
                    Kind.STRAY_WRITE, f"memory outside the elements of {arg.name} was written"
                )
            if index not in self._prepared.contract.effects.changes and not self._is_scratch(arg):
                original, tensor = guarded.view(), guarded.tensor
                reshaped = (tensor.shape, tensor.stride()) != (original.shape, original.stride())
                if reshaped or not same_bits(original, values[index]):
                    yield self._input_changed(index)

    def _input_changed(self, index: int) -> Fault:
        """Return the fault for a changed input, with the line if host code changed it."""
        name = self._args[index].name
        fault = Fault(Kind.INPUT_CHANGED, f"{name} differs after the call", "unchanged inputs")
        if line := self._host_writes.get(index):
            place = place_of(line, f"this changes {name} in place", is_host_code=True)
            return fault.replace(where=(place,))
        return fault

    def _is_scratch(self, arg: TensorArg) -> bool:
        """Return whether the user has declared that the function overwrites this argument."""
        # "grad_output" covers "grad_output of result[1]", and "caches" covers "caches[0]".
        outermost = re.split(r"[ .\[]", arg.name)[0]
        return not {arg.name, outermost}.isdisjoint(self._under_test.tolerance.overwrites)

    def is_in_an_input(self, result: torch.Tensor) -> bool:
        """Return whether a result lies in the memory of an input."""
        return result.numel() > 0 and any(guarded.contains(result) for guarded in self._inputs)

    def is_in_scratch(self, result: torch.Tensor) -> bool:
        """Return whether a result lies in an argument that the function may overwrite."""
        pairs = zip(self._args, self._inputs, strict=True)
        return any(self._is_scratch(arg) and guarded.contains(result) for arg, guarded in pairs)

    def reuse_fault(self, name: str, result: torch.Tensor) -> Fault:
        """Return the fault for a result that shares memory with an input or with a later call."""
        label = label_of(name)
        message = f"the first call's {label.removeprefix('the ')} changed in the second"
        for arg, guarded in zip(self._args, self._inputs, strict=True):
            if guarded.contains(result):
                message = f"{label} is a view of {arg.name}, and changes with it"
        return Fault(Kind.OUTPUT_REUSED, message, "memory of its own")


def _differs(guarded: Guarded, values: torch.Tensor) -> bool:
    """Return whether the guarded tensor no longer holds exactly `values`."""
    return not same_bits(guarded.view(), values)

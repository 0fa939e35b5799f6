"""Judging the results that a call gave inside a program. No implementation is loaded for this.

The program's calls were captured to files, with their inputs and results. The reference is run on
those inputs, and the stored results are held to its shapes, dtypes, effects and error bound.
"""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..devices.vendors.adapters import adapter_for
from ..frontends.captured.folder import read_tensors, with_captured_calls
from ..frontends.captured.function import CapturedSpec
from ..frontends.captured.reductions import oracle_from_sums
from ..frontends.loading import load_specs
from ..frontends.tracer.harness_capture.reductions import Sum
from ..frontends.tracer.harness_capture.storing import AFTER, SUMS
from ..inputs.bits import same_bits
from ..judging.checks.result_contract import dtype_and_layout_faults, shape_fault
from ..judging.checks.values import outcome_from
from ..judging.oracles.oracle import RandomOracle, Tolerance
from ..judging.oracles.values import ValueOracle
from ..judging.prepared_case import PreparedCase, prepare_case
from ..model import foreign_messages
from ..model.case import ATEN, Case
from ..model.faults import CaseEndedError, Fault, Kind, Obstacle, Outcome, outcome_of, skipped
from ..workers.setup import Setup
from .requests import Environment, Request


class JudgeRecorded(Request, frozen=True):
    """Asks for the verdict on what a program's call gave. The answer is an `Outcome`."""

    case: Case
    tolerance: Tolerance
    results: str  # the path of their file; empty if the call raised
    shared: tuple[str, ...] = ()  # the names of the results that lie in an input's memory
    # Whether to compute the bound in full, even if a first estimate already passes the results.
    runs_all_shadows: bool = False


class RecordedJudge:
    """A server that answers only `JudgeRecorded` and `Environment`.

    Aten's calls are judged on the CPU, since the device's aten is what computed them.
    """

    def __init__(self, setup: Setup, _: object) -> None:
        warnings.simplefilter("ignore")
        np.seterr(all="ignore")
        torch.set_num_threads(setup.threads)
        self._adapter = adapter_for(setup.vendor)
        if setup.spec_files:  # aten's calls need no device, which takes seconds to start
            self._adapter.present()  # asks torch whether it can use the device
        specs = load_specs(setup.spec_files)
        self._specs = with_captured_calls(specs, Path(setup.captured), np.inf, setup.shares_tensors)

    def answer(self, request: JudgeRecorded | Environment) -> Any:
        """Return the device's description, or the verdict on a captured call.

        Of a large call only some slices (`cuts`) were stored, and those are judged as a smaller
        call. If it reduces over the sliced dims (`is_summed`), its stored sums are judged instead.
        """
        if isinstance(request, Environment):
            self._adapter.present()
            return self._adapter.environment()
        case = request.case.replace(part=True, layouts=())
        adapter = adapter_for("cpu") if case.op.startswith(ATEN) else self._adapter
        spec = self._specs[case.op]
        assert isinstance(spec, CapturedSpec)
        try:
            outcome = _judge(prepare_case(spec, case, adapter, request.runs_all_shadows), request)
        except CaseEndedError as ended:
            return ended.outcome
        captured = spec.inputs.captured(request.case)
        if not (outcome.faults and request.results and captured.cuts) or captured.is_summed:
            return outcome
        hint = "shapes and positions are those of the part that was stored"
        return dataclasses.replace(outcome, faults=tuple(f.with_hint(hint) for f in outcome.faults))


def _judge(prepared: PreparedCase, request: JudgeRecorded) -> Outcome:
    """Judge a captured call's stored results and input changes against the reference.

    Beside the results, the file may hold an input's values after the call, under `AFTER` and that
    input's index, and under `SUMS` the sums from which a large reduction is judged.
    """
    contract, is_aten = prepared.contract, prepared.case.op.startswith(ATEN)
    if contract.raises and foreign_messages.may_work_on_gpu(contract.message) and is_aten:
        return skipped(Obstacle.REFERENCE_REFUSES, "the CPU has no kernel to compare it with")
    if contract.raises:
        return skipped(Obstacle.REFERENCE_REFUSES, f"the reference raises {contract.message}")
    if not request.results:  # the call raised, and all that counts is that the reference does not
        return outcome_of([])
    stored = read_tensors(Path(request.results))
    results = {
        name: x.to(prepared.adapter.device)
        for name, x in stored.items()
        if not name.startswith(AFTER) and name not in (SUMS, *contract.effects.returns)
        if name in prepared.result_types or not is_aten
    }
    faults = []
    for index, (arg, before) in enumerate(zip(prepared.call.tensors, prepared.values, strict=True)):
        after = stored.get(f"{AFTER}{index}", before).to(prepared.adapter.device)
        if index in contract.effects.changes:
            results[prepared.changed_name(index)] = after
        elif not (same_bits(after, before.to(after.device)) or _is_scratch(arg.name, request)):
            message = f"{arg.name} differs after the call"
            faults.append(Fault(Kind.INPUT_CHANGED, message, "unchanged inputs"))
    # `aliases` are the results that may share an input's memory, and `returns` are those that are
    # themselves a changed input.
    need_own_memory = contract.result_types.keys() - {
        *contract.effects.aliases,
        *contract.effects.returns,
    }
    if need_own_memory.intersection(request.shared):
        faults.append(Fault(Kind.OUTPUT_REUSED, "a result in an input's memory", "its own memory"))
    if fault := shape_fault(prepared, results):
        return outcome_of([*faults, fault])
    faults += dtype_and_layout_faults(prepared, results)
    if SUMS in stored:
        spec = prepared.spec
        assert isinstance(spec, CapturedSpec)
        sums = [Sum(*row) for row in stored[SUMS].tolist()]
        oracle = spec.hiding_private_values(
            oracle_from_sums(prepared, sums, request.tolerance.scale), prepared.case
        )
    else:
        oracle = prepared.oracle(request.tolerance)
    if isinstance(oracle, RandomOracle):
        return skipped(Obstacle.NO_SINGLE_ANSWER, "its results are random")
    if request.runs_all_shadows and isinstance(oracle, ValueOracle):
        list(oracle.final())  # which refines the bounds that `check` then uses
    (tally,) = oracle.check([results])  # the faults and the largest error
    return outcome_from([*faults, *tally.faults.values()], [tally], ())


def _is_scratch(name: str, request: JudgeRecorded) -> bool:
    """Return whether the user has declared that the implementation overwrites this argument."""
    return name.partition("[")[0] in request.tolerance.overwrites

"""Inside a worker: prepare Triton and the device, then answer requests one at a time.

`requests.py` describes each request, and `loaded_code.py` finds the functions that they are about.
When tuning, a plan is one choice of block sizes and warps for a built-in kernel. A shape class,
or `kind`, is the calls that share one plan in the tuning table.
"""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from ..devices import emulation, jit_libraries
from ..devices.emulation.host import on_the_host_unless
from ..devices.triton_internals import hooks
from ..devices.triton_internals.autotuning import watching_configs
from ..devices.triton_internals.interpreting.progress import InterpreterProgress
from ..devices.vendors.adapters import adapter_for
from ..frontends.captured.function import CapturedSpec
from ..frontends.user.reference_calls import OBSERVER
from ..isolation.import_hooks import on_each_import
from ..judging.checks.judge import judge
from ..judging.invariants.judge import judge_invariant
from ..judging.invariants.large_sizes import Footprint, footprint_of
from ..judging.invariants.rows import IndependentSizes, independent_sizes
from ..judging.locating.locate import Located, locate
from ..judging.prepared_case import PreparedCase, prepare_case
from ..judging.timing import changing, measure, plans, profiling
from ..judging.timing.rounds import RoundVote
from ..model.case import ATEN
from ..model.errors import HarnessError
from ..model.faults import CaseEndedError, Kind, Outcome
from ..model.settings import DEFAULT_IMPL
from ..store.folder import writing_to
from ..workers.events import Event
from ..workers.setup import Setup
from . import probes, repro, requests
from .aten_repro.writing import ScriptWriter
from .loaded_code import LoadedCode
from .progress import ProgressReporter

# After a case whose reference computes this many terms, the GPU's cached memory is freed.
_LARGE_WORK = 2**22


def preload() -> None:
    """Import, in the fork server, what every worker needs. Nothing here may start a device."""
    with contextlib.suppress(Exception):  # a worker then says what is wrong
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
        hooks.load()
        if not hooks.is_interpreting():
            # Each worker would spend seconds on this. The variable keeps the import from starting
            # CUDA, after which no process could be forked.
            with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
                importlib.import_module("torch._dynamo")


class Server:
    """Loads the specs and implementations of `setup`, and answers each kind of `requests`.

    `send` passes an event to the harness, which tells slow work from a hang by these.
    """

    def __init__(self, setup: Setup, send: Callable[[Event], None]) -> None:
        self._setup, self._progress = setup, ProgressReporter(send)
        # Every call of a user's reference runs inside this context.
        OBSERVER.watching = self._watching_reference
        warnings.simplefilter("ignore")
        np.seterr(all="ignore")
        torch.set_num_threads(setup.threads)
        self._adapter = adapter_for(setup.vendor, setup.emulate or bool(setup.record_for))
        self._adapter.present()
        self._prepare_triton()
        jit_libraries.prepare(skips_autotuning=setup.brief_autotune or not self._adapter.on_gpu)
        self._code = LoadedCode(setup, self._adapter, self._watched)
        # The case being run with each autotune config in turn, kept for its expected values.
        self._prepared_for_configs: PreparedCase | None = None
        self._timed: dict[str, profiling.TimedCalls] = {}  # of the last `Time`, until `Profile`
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.on_compile_start(lambda *_: self._progress.report(Event.COMPILE_BEGAN))
            dynamo.on_compile_end(lambda *_: self._progress.report(Event.COMPILE_ENDED))
        if inductor_config := sys.modules.get("torch._inductor.config"):
            # Inductor would keep its autotuning in its compile cache, which is shared.
            inductor_config.autotune_local_cache = False  # type: ignore[attr-defined]

    def _prepare_triton(self) -> None:
        """Patch Triton for one of three modes.

        For `harness compile`, launches are recorded for the architecture `setup.record_for`, and
        never run. With no GPU they run in the interpreter. On a GPU, each compile is reported, and
        the setup may shorten the autotuners' trials or limit how many configs they try.
        """
        try:
            hooks.load()
        except ImportError as error:
            raise HarnessError(
                f"Triton cannot be imported ({error}). Install your vendor's, or this package's "
                "`triton` extra"
            ) from error
        hooks.keep_autotuning_in_memory()
        if self._setup.record_for:
            from ..judging.compiling import recorder

            recorder.install(self._adapter.vendor, self._setup.record_for)
        elif self._setup.interpreted:
            emulation.install(self._adapter.vendor, everywhere=False)
            InterpreterProgress.current = InterpreterProgress(
                self._progress.note_progress, self._progress.compiling
            )
        else:
            hooks.watch_compiles(self._progress.compiling)
            if self._setup.brief_autotune:
                hooks.shorten_autotuning()
            if self._setup.configurations:
                hooks.limit_autotuning(self._setup.configurations)

    @contextlib.contextmanager
    def _watched(self, event: Event = Event.CALLING) -> Iterator[None]:
        """Run a block of the implementation's code under the harness's watch for hangs.

        If there is no GPU, the block runs on a fake one, whose tensors are on the CPU.
        """
        device = on_the_host_unless(self._adapter.on_gpu)
        imports_are_progress = on_each_import(self._progress.note_progress)
        with self._progress.running_implementation(event), imports_are_progress, device:
            yield

    @contextlib.contextmanager
    def _watching_reference(self, is_small: bool) -> Iterator[None]:
        """Run a user's reference, so that a hang or a crash in it is not the implementation's.

        `is_small` says that the input is so small that the reference should be quick.
        """
        if self._progress.is_in_implementation:  # the reference is itself being timed or judged
            yield
            return
        self._progress.report(
            Event.CALLING_SMALL_REFERENCE if is_small else Event.CALLING_LARGE_REFERENCE
        )
        try:
            with on_each_import(self._progress.note_progress):
                yield
        finally:
            self._progress.report(Event.RETURNED)

    @functools.singledispatchmethod
    def answer(self, request: requests.Request) -> Any:
        raise NotImplementedError

    @answer.register
    def _offers(self, request: requests.Offers) -> requests.Offer:
        return self._code.offer(request.impl)

    @answer.register
    def _environment(self, request: requests.Environment) -> dict[str, str]:
        if request.starts_device:
            self._adapter.synchronize()
        return self._adapter.environment()

    @answer.register
    def _judge(self, request: requests.Judge) -> Outcome:
        """Judge one case.

        A case with a `config` forces that autotune config. Consecutive cases that differ only in it
        share one run of the reference, and their results are hashed so that they can be compared.
        """
        under_test = self._code.under_test(request.impl, request.case.op, request.tolerance)
        # A patient request lets the interpreter run more programs before it gives up.
        under_test = dataclasses.replace(under_test, has_larger_budget=request.patient)
        if request.case.invariant:
            return judge_invariant(under_test, request.case)
        without_config = request.case.replace(config=0)
        if not request.case.config:
            self._prepared_for_configs = None
        elif not self._prepared_for_configs or self._prepared_for_configs.case != without_config:
            self._prepared_for_configs = prepare_case(
                under_test.spec, without_config, self._adapter, keep=True
            )
        under_test = dataclasses.replace(
            under_test,
            shared=self._prepared_for_configs,
            wants_digest=bool(self._prepared_for_configs),
        )
        outcome = judge(under_test, request.case)
        if under_test.spec.inputs.work(request.case) >= _LARGE_WORK and not outcome.fault(
            Kind.CRASH
        ):
            self._adapter.release_memory()
        return outcome

    @answer.register
    def _independent_sizes(self, request: requests.FindIndependentSizes) -> IndependentSizes:
        """Return the sizes, such as a batch, along which the reference's rows are independent."""
        return independent_sizes(self._code.specs[request.case.op], request.case)

    @answer.register
    def _footprint(self, request: requests.TakeFootprint) -> Footprint:
        """Return the shapes of the tensors that a call uses, and the grids that it launches."""
        with watching_configs(forced=1):  # each autotuner's first config
            return footprint_of(self._code.under_test(request.impl, request.case.op), request.case)

    @answer.register
    def _locate(self, request: requests.Locate) -> Located:
        """Return the source lines that cause a fault, and the reason if none was found."""
        under_test = self._code.under_test(request.impl, request.case.op, request.tolerance)
        with watching_configs(request.case.config or under_test.default_config):
            return locate(
                under_test, request.case, request.fault, request.unshrunk, request.is_hurried
            )

    @answer.register
    def _time(self, request: requests.Time) -> dict[str, measure.Timing]:
        return self.time(request)

    def time(
        self, request: requests.Time, vote: RoundVote | None = None
    ) -> dict[str, measure.Timing]:
        """Time a case, and return the timing of each implementation.

        `vote` is given when this process takes turns with others. It is called before each round of
        samples with whether this process wants another, and returns whether the round takes place.
        """
        op, tolerances = request.case.op, request.tolerances.items()
        functions_under_test = {
            impl: self._code.under_test(impl, op, tolerance) for impl, tolerance in tolerances
        }
        self._timed = {}
        if vote is None:
            return measure.time_case(functions_under_test, request.case, kept=self._timed)

        def vote_and_resume(wants_round: bool) -> bool:
            if goes_on := vote(wants_round):  # the latest event may be another process's
                self._progress.report(Event.CALLING)
            return goes_on

        return measure.time_case(functions_under_test, request.case, vote_and_resume, self._timed)

    @answer.register
    def _profile(self, request: requests.Profile) -> dict[str, Any]:
        """Return the profiler's measurements for the case just timed, or {} if there is none."""
        if request.impl not in self._timed:
            return {}
        under_test = self._timed[request.impl].under_test
        measurements = profiling.profile(self._timed.pop(request.impl))
        measure.release_if_crowded(under_test, request.case)
        return measurements

    @answer.register
    def _time_changing(self, request: requests.TimeChanging) -> dict[str, Any]:
        """Return a call's CPU times when each call has a new shape, or {} if a call fails."""
        with contextlib.suppress(CaseEndedError):  # timing the same case reports what is wrong
            return changing.time_changing(
                self._code.under_test(request.impl, request.start.op), request.start
            )
        return {}

    @answer.register
    def _warm(self, request: requests.Warm) -> None:
        """Make one call, which puts the case's kernels in the compile cache."""
        measure.warm(self._code.under_test(request.impl, request.case.op), request.case)

    @answer.register
    def _find_kind(self, request: requests.FindKind) -> tuple[plans.Fields, Path | None]:
        """Return the case's shape class, and the path of the table that has that class's plan."""
        under_test = self._code.under_test(DEFAULT_IMPL, request.case.op)
        tuning = self._code.modules[DEFAULT_IMPL].tuning
        trial = plans.Candidates(under_test, tuning, request.case, most=1).first
        under_test.adapter.release_memory()
        return trial.kind, trial.table

    @answer.register
    def _compile_plans(self, request: requests.CompilePlans) -> None:
        """Compile every candidate plan for a case, and run none."""
        under_test = self._code.under_test(DEFAULT_IMPL, request.case.op)
        tuning = self._code.modules[DEFAULT_IMPL].tuning
        plans.Candidates(under_test, tuning, request.case, request.most_candidates).compile()
        under_test.adapter.release_memory()

    @answer.register
    def _try_plans(self, request: requests.TryPlans) -> list[plans.TileTimes]:
        """Return the times of the candidate plans on each case."""
        functions_under_test = {
            case: self._code.under_test(DEFAULT_IMPL, case.op) for case in request.cases
        }
        tuning = self._code.modules[DEFAULT_IMPL].tuning
        cases = [
            plans.Candidates(under_test, tuning, case, request.most_candidates)
            for case, under_test in functions_under_test.items()
        ]
        return plans.try_plans(cases, tuning)

    @answer.register
    def _save_plans(self, request: requests.SavePlans) -> Any:
        """Write the fastest plans to a file, and return a row for each shape class."""
        with writing_to(request.path):
            tuning = self._code.modules[DEFAULT_IMPL].tuning
            return tuning.save(request.path, request.timed, request.prunes)

    @answer.register
    def _write_repro(self, request: requests.WriteRepro) -> requests.Script:
        """Return a repro script for a finding, written as suits its kind of op."""
        impl, op = request.finding.impl, request.finding.op
        name = self._code.function_name(impl, op) or op
        under_test = self._code.under_test(impl, op, request.tolerance)
        if isinstance(under_test.spec, CapturedSpec):
            # The script must call the harness, since a standalone one would hold private tensors.
            function = self._setup.names.get(op, name)
            return repro.script(under_test, function, False, self._setup, request)
        if op.startswith(ATEN) and not request.finding.case.get("invariant"):
            module = self._code.modules[impl]
            kernel = self._code.aten_kernels.get(op) or getattr(module, name, under_test.function)
            return ScriptWriter(under_test, kernel, module, name, self._setup, request).script()
        is_called_directly = under_test.function is getattr(self._code.modules[impl], name, None)
        return repro.script(under_test, name, is_called_directly, self._setup, request)

    @answer.register
    def _record_launches(self, request: requests.RecordLaunches) -> Any:
        """Return the Triton launches that a case makes, without running them."""
        from ..judging.compiling import recorder

        return recorder.record(self._code.under_test(request.impl, request.case.op), request.case)

    @answer.register
    def _compile_launch(self, request: requests.CompileLaunch) -> Any:
        from ..devices.triton_internals.building import upstream

        return upstream.build(request.launch)

    @answer.register
    def _run_self_test(self, request: requests.RunProbe) -> str:
        """Run one of the self-tests of `harness doctor`, and return what it saw."""
        return probes.PROBES[request.name](self._adapter, self._code.modules[DEFAULT_IMPL])

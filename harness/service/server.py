"""Inside a worker: load the implementations, then answer requests one at a time.

A worker is a child process in which the user's code runs. An implementation (`impl`) is the code
under test, and a spec describes one op: its reference and the inputs that it takes. A case is one
such input. A captured op is one whose calls were recorded from a user's program. When tuning, a
plan is one choice of block sizes and warps for a built-in kernel.
"""

import contextlib
import dataclasses
import functools
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from ..devices import emulation, jit_libraries
from ..devices.emulation.gaps import is_gap_in_the_fake_device
from ..devices.emulation.host import OnTheHost
from ..devices.triton_internals import hooks
from ..devices.triton_internals.autotuning import watching_configs
from ..devices.triton_internals.interpreting.progress import InterpreterProgress
from ..devices.vendors.adapters import adapter_for
from ..frontends.captured.folder import with_captured_calls
from ..frontends.captured.function import CapturedSpec
from ..frontends.loading import load_specs, specs_in
from ..frontends.user.reference_calls import OBSERVER
from ..isolation.import_hooks import on_each_import
from ..judging.checks.calls import FunctionUnderTest
from ..judging.checks.judge import judge
from ..judging.invariants.judge import judge_invariant
from ..judging.invariants.large_sizes import Footprint, footprint_of
from ..judging.invariants.rows import IndependentSizes, independent_sizes
from ..judging.locating.locate import Located, locate
from ..judging.oracles.oracle import Tolerance
from ..judging.prepared_case import PreparedCase, prepare_case
from ..judging.timing import changing, measure, plans, profiling
from ..judging.timing.rounds import RoundVote
from ..model.case import ATEN
from ..model.errors import HarnessError
from ..model.faults import CaseEndedError, Kind, Outcome
from ..model.settings import DEFAULT_IMPL
from ..project import implementations
from ..store.folder import writing_to
from ..workers.events import Event
from ..workers.serving import describe_with_line
from ..workers.setup import Setup
from . import binding, probes, repro, requests
from .aten_repro.writing import ScriptWriter
from .imports import unloading_users_modules
from .progress import ProgressReporter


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
        OBSERVER.watching = self._watching_reference
        warnings.simplefilter("ignore")
        np.seterr(all="ignore")
        torch.set_num_threads(setup.threads)
        self._adapter = adapter_for(setup.vendor, setup.emulate or bool(setup.record_for))
        self._adapter.present()
        self._prepare_triton()
        jit_libraries.prepare(skips_autotuning=setup.brief_autotune or not self._adapter.on_gpu)
        self._aten_kernels: binding.Kernels = {}
        if setup.catalogue:
            self._aten_kernels = binding.intercept_registrations(self._adapter.device.type)
        is_base = any(impl.is_base for impl in setup.implementations)
        with unloading_users_modules() if is_base else contextlib.nullcontext():
            self._specs = load_specs(setup.spec_files)
        if setup.captured:
            self._specs = with_captured_calls(
                self._specs,
                Path(setup.captured),
                setup.most_elements,
                setup.shares_tensors,
            )
        for op, inferred in setup.inferred.items():
            self._specs[op].adopt(inferred)
        self._functions: dict[tuple[str, str], Callable[..., Any]] = {}
        self._modules: dict[str, Any] = {}
        # The case being run with each autotune config in turn, kept for its expected values.
        self._prepared_for_configs: PreparedCase | None = None
        self._timed: dict[str, profiling.TimedCalls] = {}  # of the last `Time`, until `Profile`
        self._reference_names = {impl.name for impl in setup.implementations if impl.is_aten}
        for implementation in setup.implementations:
            self._load(implementation)
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.on_compile_start(lambda *_: self._progress.report(Event.COMPILE_BEGAN))
            dynamo.on_compile_end(lambda *_: self._progress.report(Event.COMPILE_ENDED))
        if inductor_config := sys.modules.get("torch._inductor.config"):
            # Inductor would keep its autotuning in its compile cache, which is shared.
            inductor_config.autotune_local_cache = False  # type: ignore[attr-defined]

    def _load(self, implementation: implementations.Implementation) -> None:
        """Import an implementation, and collect the aten kernels that it registers."""
        name = implementation.name
        try:
            with self._watched(Event.IMPORTING):
                module = self._modules[name] = implementations.load(implementation)
                if self._setup.catalogue:
                    self._aten_kernels |= binding.kernels_offered(implementation, module)
        except HarnessError as error:
            raise HarnessError(f"{name}: {error}") from error
        except BaseException as error:
            message = f"cannot import {name}: {describe_with_line(error)}"
            if not self._adapter.on_gpu and is_gap_in_the_fake_device(error):
                message += ". That is a limit of the fake device; check it on a GPU"
            raise HarnessError(message) from error

    def _prepare_triton(self) -> None:
        """Patch Triton to record, to interpret, or to report its compiles, as the setup asks."""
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
        device = contextlib.nullcontext() if self._adapter.on_gpu else OnTheHost()
        imports_are_progress = on_each_import(self._progress.note_progress)
        with self._progress.running_implementation(event), imports_are_progress, device:
            yield

    @contextlib.contextmanager
    def _watching_reference(self, is_small: bool) -> Iterator[None]:
        """Run a user's reference, so that a hang or a crash in it is not the implementation's."""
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

    def _function_name(self, impl: str, op: str) -> str | None:
        """Return the name under which `impl` provides `op`, or None if it does not."""
        if (
            impl == implementations.COMPILED_ATEN
            or impl in self._reference_names
            or op in self._aten_kernels
        ):
            return op
        if self._spec_function(impl, op):
            return op
        mapped = self._setup.names.get(op) if impl != DEFAULT_IMPL else None
        names = [mapped] if mapped else []
        for name in [*names, op, *self._specs[op].aliases]:
            if callable(getattr(self._modules[impl], name, None)):
                return name
        if isinstance(self._specs[op], CapturedSpec):  # see `_function_used_by_program`
            return mapped or op
        return None

    def _function_used_by_program(self, op: str) -> Any:
        """Return the function for a captured op that the implementation does not itself offer.

        A library may have registered it in some way of its own, which the capture has seen. Any
        other op of a program is computed by its spec's function, or by the device's aten.
        """
        spec, captured_name = self._specs[op], self._setup.names.get(op, "")
        function = captured_name if ":" in captured_name else spec.function
        return self._import_function(op, function) if function else spec.for_compiler()

    def _spec_function(self, impl: str, op: str) -> Any:
        """Return the spec's `function=`, which is a callable or a dotted name, if `impl` has it.

        `impl` has it if it is the spec's own file, or the package that the name starts with.
        Otherwise return None.
        """
        if not (function := self._specs[op].function):
            return None
        module = self._modules[impl]
        in_own_file = next((spec.function for spec in specs_in(module) if spec.name == op), None)
        is_inside = isinstance(function, str) and function.startswith(f"{module.__name__}.")
        return in_own_file or (function if is_inside else None)

    def _import_function(self, op: str, function: Any) -> Any:
        """Return the function that a spec's `function=` stands for."""
        if not isinstance(function, str):
            return function
        try:
            with self._watched(Event.IMPORTING):
                return pkgutil.resolve_name(function)
        except (Exception, SystemExit) as error:
            cause = describe_with_line(error)
            raise HarnessError(
                f"cannot import {function}, the function of {op}: {cause}"
            ) from error

    def _function(self, impl: str, op: str) -> Callable[..., Any]:
        """Return the function of `impl` for `op`, adapted to take the spec's arguments."""
        if impl == implementations.COMPILED_ATEN:
            # Past a few shapes torch.compile quietly runs eager code, so each case starts afresh.
            torch._dynamo.reset_code_caches()
            return torch.compile(self._specs[op].for_compiler(), dynamic=False)
        if (impl, op) not in self._functions:
            if impl in self._reference_names:  # a captured op's reference may be a stand-in
                spec = self._specs[op]
                is_captured = isinstance(spec, CapturedSpec) and op.startswith(ATEN)
                return spec.for_compiler() if is_captured else spec.reference
            offered = (
                self._aten_kernels.get(op)
                or self._import_function(op, self._spec_function(impl, op))
                or getattr(self._modules[impl], self._function_name(impl, op) or op, None)
                or self._function_used_by_program(op)
            )
            try:
                self._functions[impl, op] = self._specs[op].adapt(offered)
            except HarnessError:
                raise
            except Exception as error:
                raise HarnessError(
                    f"cannot build {op} of {impl}: {describe_with_line(error)}"
                ) from error
        return self._functions[impl, op]

    def _under_test(
        self, impl: str, op: str, tolerance: Tolerance = Tolerance()
    ) -> FunctionUnderTest:
        """Return the function of `impl` for `op`, with all that is needed to call and judge it."""
        tolerance = dataclasses.replace(tolerance, is_reference=impl in self._reference_names)
        return FunctionUnderTest(
            self._specs[op],
            self._function(impl, op),
            self._adapter,
            tolerance,
            self._watched,
            default_config=int(op in self._setup.one_config_ops),
        )

    @functools.singledispatchmethod
    def answer(self, request: requests.Request) -> Any:
        raise NotImplementedError

    @answer.register
    def _offers(self, request: requests.Offers) -> requests.Offer:
        """Return the ops that an implementation provides, and the support that it declares."""
        impl = request.impl
        provided = [
            op for op in (*self._specs, *self._setup.catalogue) if self._function_name(impl, op)
        ]
        for op in provided:  # so that a wrong name is reported once, and before any case
            if op in self._specs and self._specs[op].function:
                self._import_function(op, self._spec_function(impl, op))
        is_built_in = impl in (
            DEFAULT_IMPL,
            implementations.COMPILED_ATEN,
            *self._reference_names,
        )
        mapped = {} if is_built_in else self._setup.names
        mapped = {} if self._setup.captured else mapped
        absent = [op for op, name in mapped.items() if self._function_name(impl, op) != name]
        module = self._modules[impl]
        functions = [name for name, member in vars(module).items() if callable(member)]
        supports = getattr(module, "SUPPORTS", {})
        return requests.Offer(provided, absent, supports, functions, sorted(self._aten_kernels))

    @answer.register
    def _environment(self, request: requests.Environment) -> dict[str, str]:
        if request.starts_device:
            self._adapter.synchronize()
        return self._adapter.environment()

    @answer.register
    def _judge(self, request: requests.Judge) -> Outcome:
        """Judge one case, sharing the reference's work between its autotuning configs."""
        under_test = self._under_test(request.impl, request.case.op, request.tolerance)
        under_test = dataclasses.replace(under_test, has_larger_budget=request.patient)
        if request.case.invariant:
            return judge_invariant(under_test, request.case)
        plain = request.case.replace(config=0)
        if not request.case.config:
            self._prepared_for_configs = None
        elif not self._prepared_for_configs or self._prepared_for_configs.case != plain:
            self._prepared_for_configs = prepare_case(
                under_test.spec, plain, self._adapter, keep=True
            )
        under_test = dataclasses.replace(
            under_test,
            shared=self._prepared_for_configs,
            wants_digest=bool(self._prepared_for_configs),
        )
        outcome = judge(under_test, request.case)
        if under_test.spec.inputs.work(request.case) >= 2**22 and not outcome.fault(Kind.CRASH):
            self._adapter.release_memory()
        return outcome

    @answer.register
    def _independent_sizes(self, request: requests.FindIndependentSizes) -> IndependentSizes:
        return independent_sizes(self._specs[request.case.op], request.case)

    @answer.register
    def _footprint(self, request: requests.TakeFootprint) -> Footprint:
        """Return the shapes of the tensors that a call uses, and the grids that it launches."""
        with watching_configs(1):
            return footprint_of(self._under_test(request.impl, request.case.op), request.case)

    @answer.register
    def _locate(self, request: requests.Locate) -> Located:
        """Return the source lines that cause a fault, and the reason if none was found."""
        under_test = self._under_test(request.impl, request.case.op, request.tolerance)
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
            impl: self._under_test(impl, op, tolerance) for impl, tolerance in tolerances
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
                self._under_test(request.impl, request.start.op), request.start
            )
        return {}

    @answer.register
    def _warm(self, request: requests.Warm) -> None:
        measure.warm(self._under_test(request.impl, request.case.op), request.case)

    @answer.register
    def _find_kind(self, request: requests.FindKind) -> tuple[plans.Fields, Path | None]:
        """Return the group of shapes that share the case's plan, and the file of that plan."""
        under_test = self._under_test(DEFAULT_IMPL, request.case.op)
        tuning = self._modules[DEFAULT_IMPL].tuning
        trial = plans.Candidates(under_test, tuning, request.case, most=1).first
        under_test.adapter.release_memory()
        return trial.kind, trial.table

    @answer.register
    def _compile_plans(self, request: requests.CompilePlans) -> None:
        """Compile every candidate plan for a case, and run none."""
        under_test = self._under_test(DEFAULT_IMPL, request.case.op)
        tuning = self._modules[DEFAULT_IMPL].tuning
        plans.Candidates(under_test, tuning, request.case, request.most_candidates).compile()
        under_test.adapter.release_memory()

    @answer.register
    def _try_plans(self, request: requests.TryPlans) -> list[plans.TileTimes]:
        """Return the times of the candidate plans on each case."""
        functions_under_test = {
            case: self._under_test(DEFAULT_IMPL, case.op) for case in request.cases
        }
        tuning = self._modules[DEFAULT_IMPL].tuning
        cases = [
            plans.Candidates(under_test, tuning, case, request.most_candidates)
            for case, under_test in functions_under_test.items()
        ]
        return plans.try_plans(cases, tuning)

    @answer.register
    def _save_plans(self, request: requests.SavePlans) -> Any:
        """Write the fastest plans to a file, and return a row for each group of shapes."""
        with writing_to(request.path):
            tuning = self._modules[DEFAULT_IMPL].tuning
            return tuning.save(request.path, request.timed, request.prunes)

    @answer.register
    def _write_repro(self, request: requests.WriteRepro) -> requests.Script:
        """Return a repro script for a finding, written as suits its kind of op."""
        impl, op = request.finding.impl, request.finding.op
        name = self._function_name(impl, op) or op
        under_test = self._under_test(impl, op, request.tolerance)
        if isinstance(under_test.spec, CapturedSpec):  # a script on its own would hold the tensors
            function = self._setup.names.get(op, name)
            return repro.script(under_test, function, False, self._setup, request)
        if op.startswith(ATEN) and not request.finding.case.get("invariant"):
            module = self._modules[impl]
            kernel = self._aten_kernels.get(op) or getattr(module, name, under_test.function)
            return ScriptWriter(under_test, kernel, module, name, self._setup, request).script()
        is_called_directly = under_test.function is getattr(self._modules[impl], name, None)
        return repro.script(under_test, name, is_called_directly, self._setup, request)

    @answer.register
    def _record_launches(self, request: requests.RecordLaunches) -> Any:
        """Return the Triton launches that a case makes, without running them."""
        from ..judging.compiling import recorder

        return recorder.record(self._under_test(request.impl, request.case.op), request.case)

    @answer.register
    def _compile_launch(self, request: requests.CompileLaunch) -> Any:
        from ..devices.triton_internals.building import upstream

        return upstream.build(request.launch)

    @answer.register
    def _run_self_test(self, request: requests.RunProbe) -> str:
        """Run one of the self-tests of `harness doctor`, and return what it saw."""
        return probes.PROBES[request.name](self._adapter, self._modules[DEFAULT_IMPL])

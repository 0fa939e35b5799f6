"""Inside a worker: load the implementations, then answer requests one at a time."""

import contextlib
import dataclasses
import functools
import importlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..devices import emulation
from ..devices.emulation.gaps import is_gap_in_the_fake_device
from ..devices.emulation.host import OnTheHost
from ..devices.triton_internals import hooks
from ..devices.triton_internals.interpreting.state import STATE
from ..devices.vendors.adapters import adapter_for
from ..frontends import load_specs
from ..frontends.user.reference_calls import OBSERVER
from ..isolation.time_limits import each_import
from ..judging.checks.calls import Subject
from ..judging.checks.judge import judge
from ..judging.locating.locate import Located, locate
from ..judging.oracles.oracle import Tolerance
from ..judging.timing import changing, measure, plans
from ..judging.timing.rounds import Meet
from ..model.errors import HarnessError
from ..model.faults import CaseEndedError, Kind, Outcome
from ..project import implementations
from ..store.folder import writing_to
from ..workers.serving import located
from ..workers.setup import Setup
from . import binding, probes, repro, requests
from .imports import set_aside


def preload() -> None:
    """In the fork server: what every worker would import, and what starts no device."""
    with contextlib.suppress(Exception):  # a worker then says what is wrong
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
        hooks.load()


class Server:
    def __init__(self, setup: Setup, tell: Callable[[str], None]) -> None:
        """`tell` sends word of an event, by which the harness tells slow work from a hang."""
        self._setup, self._tell, self._last_beat = setup, tell, 0.0
        self._in_implementation, OBSERVER.watching = False, self._watching_reference
        warnings.simplefilter("ignore")
        np.seterr(all="ignore")
        torch.set_num_threads(setup.threads)
        self._adapter = adapter_for(setup.vendor, setup.emulate or bool(setup.record_for))
        self._adapter.present()
        self._prepare_triton()
        self._kernels = binding.noting(self._adapter.device.type) if setup.catalogue else {}
        is_base = any(each.name.endswith(implementations.BASE) for each in setup.implementations)
        with set_aside() if is_base else contextlib.nullcontext():
            self._specs = load_specs(setup.spec_files)
        for op, inferred in setup.inferred.items():
            self._specs[op].adopt(inferred)
        self._functions: dict[tuple[str, str], Callable[..., Any]] = {}
        self._modules: dict[str, Any] = {}
        self._atens = {each.name for each in setup.implementations if each.is_aten}
        for each in setup.implementations:
            try:
                with self._watched("importing"), each_import(self._beat):
                    self._modules[each.name] = implementations.load(each)
                    if setup.catalogue and each.name == implementations.OURS:
                        with self._modules[each.name].enabled():
                            pass
                    elif setup.catalogue and each.path:
                        self._kernels |= binding.in_folders(each.path) | binding.declared(
                            self._modules[each.name]
                        )
            except HarnessError as error:
                raise HarnessError(f"{each.name}: {error}") from error
            except BaseException as error:
                said = f"cannot import {each.name}: {located(error)}"
                if not self._adapter.on_gpu and is_gap_in_the_fake_device(error):
                    said += ". That is a limit of the fake device; check it on a GPU"
                raise HarnessError(said) from error
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.on_compile_start(lambda *_: tell("compiling"))
            dynamo.on_compile_end(lambda *_: tell("compiled"))
        if inductor_config := sys.modules.get("torch._inductor.config"):
            # Inductor would keep its autotuning in its compile cache, which is shared.
            inductor_config.autotune_local_cache = False  # type: ignore[attr-defined]

    def _prepare_triton(self) -> None:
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
            STATE.on_progress, STATE.compiling = self._beat, self._compiling
        else:
            hooks.watch_compiles(self._compiling)
            if self._setup.brief_autotune:
                hooks.shorten_autotuning()
            if self._setup.configurations:
                hooks.limit_autotuning(self._setup.configurations)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        self._tell("compiling")
        try:
            yield
        finally:
            self._tell("compiled")

    def _beat(self) -> None:
        if time.monotonic() - self._last_beat > 0.25:
            self._last_beat = time.monotonic()
            self._tell("progress")

    @contextlib.contextmanager
    def _watched(self, event: str = "calling") -> Iterator[None]:
        self._tell(event)
        self._in_implementation = True
        try:
            with contextlib.nullcontext() if self._adapter.on_gpu else OnTheHost():
                yield
        finally:
            self._in_implementation = False
            self._tell("returned")

    @contextlib.contextmanager
    def _watching_reference(self, is_small: bool) -> Iterator[None]:
        if self._in_implementation:  # the reference is being timed, or is itself on trial
            yield
            return
        self._tell("small reference" if is_small else "large reference")
        try:
            with each_import(self._beat):
                yield
        finally:
            self._tell("returned")

    def _function_name(self, impl: str, op: str) -> str | None:
        if impl == implementations.COMPILED_ATEN or impl in self._atens or op in self._kernels:
            return op
        mapped = self._setup.names.get(op) if impl != implementations.OURS else None
        names = [mapped] if mapped else []
        for name in [*names, op, *self._specs[op].aliases]:
            if callable(getattr(self._modules[impl], name, None)):
                return name
        return None

    def _function(self, impl: str, op: str) -> Callable[..., Any]:
        if impl == implementations.COMPILED_ATEN:
            # Afresh for each case: past a few shapes, it would quietly fall back on eager code.
            torch._dynamo.reset_code_caches()
            return torch.compile(self._specs[op].for_compiler(), dynamic=False)
        if (impl, op) not in self._functions:
            if impl in self._atens:
                return self._specs[op].reference
            offered = self._kernels.get(op) or getattr(
                self._modules[impl], self._function_name(impl, op) or op
            )
            try:
                self._functions[impl, op] = self._specs[op].adapt(offered)
            except HarnessError:
                raise
            except Exception as error:
                raise HarnessError(f"cannot build {op} of {impl}: {located(error)}") from error
        return self._functions[impl, op]

    def _subject(self, impl: str, op: str, tolerance: Tolerance = Tolerance()) -> Subject:
        tolerance = dataclasses.replace(tolerance, is_reference=impl in self._atens)
        return Subject(
            self._specs[op], self._function(impl, op), self._adapter, tolerance, self._watched
        )

    @functools.singledispatchmethod
    def answer(self, request: requests.Request) -> Any:
        raise NotImplementedError

    @answer.register
    def _offers(self, request: requests.Offers) -> requests.Offer:
        impl = request.impl
        provided = [
            op for op in (*self._specs, *self._setup.catalogue) if self._function_name(impl, op)
        ]
        ours = impl in (implementations.OURS, implementations.COMPILED_ATEN, *self._atens)
        mapped = {} if ours else self._setup.names
        absent = [op for op, name in mapped.items() if self._function_name(impl, op) != name]
        module = self._modules[impl]
        functions = [name for name, member in vars(module).items() if callable(member)]
        return requests.Offer(provided, absent, getattr(module, "SUPPORTS", {}), functions)

    @answer.register
    def _environment(self, request: requests.Environment) -> dict[str, str]:
        if request.starts_device:
            self._adapter.synchronize()
        return self._adapter.environment()

    @answer.register
    def _judge(self, request: requests.Judge) -> Outcome:
        subject = self._subject(request.impl, request.case.op, request.tolerance)
        outcome = judge(dataclasses.replace(subject, patient=request.patient), request.case)
        if subject.spec.inputs.work(request.case) >= 2**22 and not outcome.fault(Kind.CRASH):
            self._adapter.release_memory()
        return outcome

    @answer.register
    def _locate(self, request: requests.Locate) -> Located:
        subject = self._subject(request.impl, request.case.op, request.tolerance)
        return locate(subject, request.case, request.fault, request.unshrunk)

    @answer.register
    def _time(self, request: requests.Time) -> dict[str, measure.Timing]:
        return self.time(request, bool)

    def time(self, request: requests.Time, meet: Meet) -> dict[str, measure.Timing]:
        op, tolerances = request.case.op, request.tolerances.items()
        subjects = {impl: self._subject(impl, op, tolerance) for impl, tolerance in tolerances}

        def rejoin(wants_round: bool) -> bool:
            if goes_on := meet(wants_round):  # another side may have spoken last
                self._tell("calling")
            return goes_on

        return measure.time_case(subjects, request.case, rejoin if meet is not bool else meet)

    @answer.register
    def _time_changing(self, request: requests.TimeChanging) -> dict[str, Any]:
        with contextlib.suppress(CaseEndedError):  # the sweep says what is wrong
            return changing.time_changing(
                self._subject(request.impl, request.start.op), request.start
            )
        return {}

    @answer.register
    def _warm(self, request: requests.Warm) -> None:
        measure.warm(self._subject(request.impl, request.case.op), request.case)

    @answer.register
    def _compile_plans(self, request: requests.CompilePlans) -> plans.Fields:
        subject = self._subject(implementations.OURS, request.case.op)
        tuning = self._modules[implementations.OURS].tuning
        kind: plans.Fields = plans.Candidates(subject, tuning, request.case).first.kind
        subject.adapter.release_memory()
        return kind

    @answer.register
    def _try_plans(self, request: requests.TryPlans) -> list[plans.Tried]:
        subjects = {case: self._subject(implementations.OURS, case.op) for case in request.cases}
        tuning = self._modules[implementations.OURS].tuning
        cases = [plans.Candidates(subject, tuning, case) for case, subject in subjects.items()]
        return plans.try_plans(cases, tuning)

    @answer.register
    def _save_plans(self, request: requests.SavePlans) -> Any:
        with writing_to(request.path):
            tuning = self._modules[implementations.OURS].tuning
            return tuning.save(request.path, request.timed, request.prunes)

    @answer.register
    def _write_repro(self, request: requests.WriteRepro) -> requests.Script:
        impl, op = request.finding.impl, request.finding.op
        name = self._function_name(impl, op) or op
        subject = self._subject(impl, op, request.tolerance)
        as_offered = subject.function is getattr(self._modules[impl], name, None)
        return repro.script(subject, name, as_offered, self._setup, request)

    @answer.register
    def _record_launches(self, request: requests.RecordLaunches) -> Any:
        from ..judging.compiling import recorder

        return recorder.record(self._subject(request.impl, request.case.op), request.case)

    @answer.register
    def _compile_launch(self, request: requests.CompileLaunch) -> Any:
        from ..devices.triton_internals.building import upstream

        return upstream.build(request.launch)

    @answer.register
    def _probe(self, request: requests.Probe) -> str:
        return probes.PROBES[request.name](self._adapter, self._modules[implementations.OURS])

"""Inside a worker: load the implementations, then answer requests one at a time."""

import contextlib
import faulthandler
import os
import platform
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import implementations, interpreter
from ..errors import HarnessError
from ..interpreter.state import STATE
from ..judging.calls import Subject, describe
from ..judging.gradients import judge_gradient
from ..judging.judge import judge
from ..model.case import Case
from ..model.faults import Outcome
from ..specs import load_specs
from ..store import writing_to
from ..timing import measure, plans
from ..vendors.adapters import adapter_for
from ..workers.setup import Setup
from . import repro
from .imports import Imports


class Server:
    """Each public method is a request."""

    def __init__(self, setup: Setup, tell: Callable[[str], None]) -> None:
        self._setup, self._tell, self._last_beat = setup, tell, 0.0
        warnings.simplefilter("ignore")
        np.seterr(all="ignore")
        torch.set_num_threads(setup.threads)
        self._adapter = adapter_for(setup.vendor, setup.emulate or bool(setup.record_for))
        self._adapter.present()
        self._prepare_triton()
        self._specs = load_specs(setup.spec_files)
        self._imports: dict[str, Imports] = {}
        for each in setup.implementations:
            try:
                self._imports[each.name] = Imports(each)
            except BaseException as error:
                raise HarnessError(f"cannot import {each.name}: {_located(error)}") from error
        self._modules = {name: each.module for name, each in self._imports.items()}
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.on_compile_start(lambda *_: tell("compiling"))
            dynamo.on_compile_end(lambda *_: tell("compiled"))

    def _prepare_triton(self) -> None:
        try:
            import triton.compiler
            import triton.testing
        except ImportError as error:
            raise HarnessError(
                f"Triton cannot be imported ({error}). Install your vendor's, or this package's "
                "`triton` extra"
            ) from error
        if self._setup.record_for:
            from ..compiling import recorder

            recorder.install(self._adapter.vendor, self._setup.record_for)
        elif self._setup.interpreted:
            interpreter.install(self._adapter.vendor)
            STATE.on_progress = self._beat
        else:
            compile_kernel = triton.compiler.compile

            def compile_in_view(*args: Any, **kwargs: Any) -> Any:
                self._tell("compiling")
                try:
                    return compile_kernel(*args, **kwargs)
                finally:
                    self._tell("compiled")

            triton.compiler.compile = compile_in_view
            if self._setup.brief_autotune:
                bench = triton.testing.do_bench
                triton.testing.do_bench = lambda call, *_, **named: bench(
                    call, **{**named, "warmup": 1, "rep": 2}
                )

    def _beat(self) -> None:
        if time.monotonic() - self._last_beat > 0.25:
            self._last_beat = time.monotonic()
            self._tell("progress")

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._tell("calling")
        try:
            yield
        finally:
            self._tell("returned")

    def _function_name(self, impl: str, op: str) -> str | None:
        if impl == implementations.COMPILED_ATEN:
            return op
        mapped = self._setup.names.get(op) if impl != implementations.OURS else None
        names = [mapped] if mapped else []
        for name in [*names, op, *self._specs[op].aliases]:
            if callable(getattr(self._modules[impl], name, None)):
                return name
        return None

    def _subject(self, impl: str, op: str, bound_scale: float = 1.0) -> Subject:
        if impl == implementations.COMPILED_ATEN:
            # Afresh for each case: past a few shapes, it would quietly fall back on eager code.
            torch._dynamo.reset_code_caches()
            function = torch.compile(self._specs[op].aten, dynamic=False)
        else:
            function = getattr(self._modules[impl], self._function_name(impl, op) or op)
        if len(self._imports) > 1 and impl != implementations.OURS:
            function = self._imports[impl].bind(function)
        return Subject(self._specs[op], function, self._adapter, bound_scale, self._watched)

    def offers(self, impl: str) -> tuple[list[str], list[str], Any]:
        """The ops that `impl` has, those whose mapped name it lacks, and what it supports."""
        provided = [op for op in self._specs if self._function_name(impl, op)]
        ours = impl in (implementations.OURS, implementations.COMPILED_ATEN)
        mapped = {} if ours else self._setup.names
        absent = [op for op, name in mapped.items() if self._function_name(impl, op) != name]
        return provided, absent, getattr(self._modules[impl], "SUPPORTS", {})

    def environment(self) -> dict[str, str]:
        import triton

        versions = {"torch": str(torch.__version__), "triton": triton.__version__}
        return {**self._adapter.describe(), **versions, "python": platform.python_version()}

    def judge(self, impl: str, case: Case, bound_scale: float) -> Outcome:
        outcome = judge(self._subject(impl, case.op, bound_scale), case)
        if case.numel >= 2**22 and not outcome.fault("crash"):
            self._adapter.release_memory()
        return outcome

    def time(self, case: Case, bound_scales: dict[str, float]) -> dict[str, measure.Timing]:
        subjects = {impl: self._subject(impl, case.op, s) for impl, s in bound_scales.items()}
        return measure.time_case(subjects, case)

    def warm(self, impl: str, case: Case) -> None:
        measure.warm(self._subject(impl, case.op), case)

    def judge_gradient(self, impl: str, case: Case, bound_scale: float) -> Outcome:
        return judge_gradient(self._subject(impl, case.op, bound_scale), case)

    def try_plans(self, case: Case, timed: bool) -> plans.Tried:
        subject = self._subject(implementations.OURS, case.op)
        return plans.try_plans(subject, self._modules[implementations.OURS].tuning, case, timed)

    def save_plans(self, path: Path, found: dict[str, Any]) -> None:
        with writing_to(path):
            self._modules[implementations.OURS].tuning.save(path, found)

    def write_repro(
        self, impl: str, bound_scale: float, request: repro.Request
    ) -> dict[str, bytes]:
        op = request.case.op
        name = self._function_name(impl, op) or op
        return repro.files(self._subject(impl, op, bound_scale), name, self._setup, request)

    def record_launches(self, impl: str, case: Case) -> Any:
        from ..compiling import recorder

        return recorder.record(self._subject(impl, case.op), case)

    def compile_launch(self, launch: Any) -> Any:
        from ..compiling import upstream

        return upstream.build(launch)

    def probe(self, name: str) -> str:
        from . import probes

        return probes.PROBES[name](self._adapter, self._modules[implementations.OURS])


def _located(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename[0] != "<"]
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    return f"{describe(error)} ({frames[-1].filename}, line {frames[-1].lineno})"


def serve(connection: Connection, setup: Setup) -> None:
    faulthandler.enable()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, the kernel takes this process first
    connection.send(("pid", os.getpid()))
    server = None
    while True:
        method, args = connection.recv()
        try:
            server = server or Server(setup, lambda event: connection.send((event, None)))
            connection.send(("result", getattr(server, method)(*args)))
        except HarnessError as error:
            connection.send(("refused", str(error)))
        except Exception as error:
            connection.send(("broke", _located(error)))

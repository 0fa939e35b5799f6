"""Writes the script for a fault in an aten operator: plain torch if that shows the fault.

A plain script calls aten on the CPU and the library's kernel on the device, and compares the two.
It lacks the harness's memory guards, so it may not show the fault that the harness found. A few
drafts are therefore run here, where the library is already imported, and the first that fails in
the right way is kept. If none does, the script replays the case through the harness.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
import sys
import textwrap
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jinja2
import torch

from ...frontends.aten import families, schemas
from ...frontends.aten.operands import BACKWARD_OF
from ...inputs.bits import same_bits
from ...judging.checks.calls import FunctionUnderTest, attempt, describe
from ...judging.checks.values import calls_to_make
from ...judging.prepared_case import PreparedCase
from ...model.case import Case
from ...model.errors import root_cause
from ...model.faults import CaseEndedError, FaultClass, Kind
from ...workers.setup import Setup
from ..repro import LONGEST_TIMEOUT_S, TRIES, TRIES_S, arguments_source
from ..requests import Script, WriteRepro
from . import importing, tensors
from .checks import Check, checks_for, worst_element_check

# Only the harness can show these faults, or tell them from a slow compile.
_KINDS_THAT_NEED_HARNESS = (Kind.MASKED_LOAD, Kind.STREAM, Kind.FALSE_HINT, Kind.SEEDING, Kind.HANG)
_TRYING_S = 10.0  # for the drafts of one finding
_MAX_SHOWN_ELEMENTS = 8
_SEEDING_LINE = "rng = torch.Generator().manual_seed(0)"
_FOLDERS = re.compile(r"(?<![\w.)\]])/(?:[\w.@+-]+/)+")  # of an absolute path in a message


class _Draft(NamedTuple):
    """A candidate for a plain script."""

    definition: str  # the source of the function `call`
    check: Check
    fills_new_memory: bool = False  # whether deterministic mode is on, so `torch.empty` holds NaN


class _DraftResult(NamedTuple):
    """How a draft ended. `actual` and `expected` are its variables, if it got as far as them."""

    error: BaseException | None
    actual: Any = None
    expected: Any = None


class ScriptWriter:
    """Writes the script of one finding.

    Parameters:
        kernel, module: The library's function for the op, and the module that `--impl` names.
        function: The name under which the harness finds that function.
    """

    def __init__(
        self,
        under_test: FunctionUnderTest,
        kernel: Any,
        module: ModuleType,
        function: str,
        setup: Setup,
        request: WriteRepro,
    ) -> None:
        self._under_test = dataclasses.replace(under_test, has_larger_budget=True)
        self._function, self._setup, self._request = function, setup, request
        self._finding, self._case = request.finding, Case.from_json(request.finding.case)
        self._library = importing.import_of(kernel, module, request)
        self._lost_device = False  # whether running a draft has broken the GPU context

    def script(self) -> Script:
        """Return a plain script that has shown the fault, or else one that uses the harness."""
        deadline = time.monotonic() + _TRYING_S
        for draft in self._drafts() if self._may_be_plain() else ():
            draft, tried = self._with_single_element_check(draft, self._try(draft))
            if self._shows_fault(tried):
                text = self._plain_text(*self._made_repeatable(draft, tried))
                return Script(text, False, has_shown_fault=True, lost_device=self._lost_device)
            if self._lost_device or time.monotonic() > deadline:
                break
        return Script(self._replay_text(), True, lost_device=self._lost_device)

    def _may_be_plain(self) -> bool:
        """Return whether the fault might be reproduced by a script that needs no harness."""
        finding, case = self._finding, self._case
        return not (
            self._request.needs_harness
            or self._library is None  # the kernel cannot be imported by name
            or finding.kind in _KINDS_THAT_NEED_HARNESS
            or finding.may_race  # the kernel's programs may race with each other
            or self._request.after  # the fault depends on earlier calls
            or case.scenario  # not a plain forward call
            or case.config  # an autotune config is forced
        )

    def _drafts(self) -> Iterator[_Draft]:
        """Yield each distinct way to write the call with each check, the shortest first."""
        kind, original = self._finding.kind, self._under_test.prepared(self._case)
        variables = list(map(tensors.variable_of, original.call.tensors))
        arguments = arguments_source(original.call, variables)
        # `may_raise` means that aten refuses these layouts, but takes contiguous copies.
        if arguments is None or original.call.takes_generator or original.contract.may_raise:
            return
        for inputs in self._input_lines(original):
            prepared = original.with_case(self._case)
            made = tensors.evaluate(inputs)
            prepared.values = [made[name].contiguous().clone() for name in variables]
            if prepared.contract.raises:
                continue

            # A check has the expression that `call` returns, and the lines to run before that.
            def define(check: Check, inputs: list[str] = inputs) -> str:
                uses_result = re.search(r"\bresult\b", check.returned)
                call = f"{'result = ' if uses_result else ''}function({arguments})"
                body = [*inputs, call, *check.after_call, f"return {check.returned}"]
                return "def call(function, device):\n" + textwrap.indent("\n".join(body), "    ")

            def on_aten(expression: str) -> Any:
                call = tensors.evaluate([define(Check(expression, ()))])["call"]
                return call(schemas.overload(self._case.op), "cpu")

            with contextlib.suppress(CaseEndedError):  # these values cannot be judged
                for check in checks_for(kind, prepared, self._under_test, on_aten):
                    yield _Draft(define(check), check, fills_new_memory=kind == Kind.UNWRITTEN)

    def _input_lines(self, prepared: PreparedCase) -> Iterator[list[str]]:
        """Yield each distinct way to make the call's tensors.

        The ways differ in their values, in the most elements that are written out as a literal, and
        in the `filler`, which is the value in memory that the call must not read.
        """
        args, seen = prepared.call.tensors, []
        # aten's own kernels may write past an `out` (an argument with no `values`) that is strided.
        has_strided_out = any(not arg.values and not tensors.is_dense(arg) for arg in args)
        padded = has_strided_out or self._finding.kind in (Kind.STRAY_READ, Kind.STRAY_WRITE)
        lengths = [
            n
            for n in (tensors.SHORT_LITERAL, tensors.LONG_LITERAL)
            if self._allows_random(prepared, n)
        ]
        variants = [variant for variant, _ in calls_to_make(self._under_test, prepared)]
        for variant, length, filler in itertools.product(variants, lengths, tensors.FILLERS):
            style = tensors.TensorStyle(length, filler, padded)
            pairs = zip(args, variant.values, strict=True)
            lines = [line for arg, x in pairs for line in tensors.statements(arg, x, style)]
            if any("generator=rng" in line for line in lines):
                lines.insert(0, _SEEDING_LINE)
            if lines not in seen:
                seen.append(lines)
                yield lines

    def _allows_random(self, prepared: PreparedCase, max_literal_elements: int) -> bool:
        """Return whether random values may replace those of the tensors too long to write out.

        They may not if the tensor is sorted, or if it is something that a forward op has saved.
        """
        forward = self._case.arg(BACKWARD_OF)  # the forward op, if this is a backward op
        # What a forward op saves must agree with its inputs, and a kernel may rely on that.
        is_derived = forward and families.family_of(forward) != families.Family.POINTWISE
        for arg, values in zip(prepared.call.tensors, prepared.values, strict=True):
            if arg.values and arg.numel > max_literal_elements:
                rows = values.double()
                is_sorted = bool((rows.diff() >= 0).all() and (rows.diff() > 0).sum() > 8)
                if is_sorted or (is_derived and not arg.name.startswith("grad")):
                    return False
        return True

    def _try(self, draft: _Draft) -> _DraftResult:
        """Run a draft's whole text in this process."""
        # The fake GPU is hidden from modules of the harness. Under such a name the draft sees the
        # real machine, as the script will in a new process.
        variables = {"__name__": f"{__package__}.draft", "__file__": self._request.script_path}
        code = compile(self._plain_text(draft), self._request.script_path, "exec")
        path, was_deterministic = list(sys.path), torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        error: BaseException | None = None
        try:
            with attempt(self._under_test):
                try:
                    exec(code, variables)
                except (Exception, SystemExit) as raised:
                    error = raised
        except CaseEndedError:
            self._lost_device = True
        finally:
            sys.path[:] = path
            if draft.fills_new_memory:
                torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)
        return _DraftResult(error, variables.get("actual"), variables.get("expected"))

    def _shows_fault(self, tried: _DraftResult) -> bool:
        """Return whether a trial run of the script failed in the way that the finding did.

        A crash must have lost the device. A wrong result must fail the script's assertion. An
        exception must be of the finding's type, and any other failure of the call, such as a
        compile error, must be raised outside the script's own lines.
        """
        error, actual, expected = tried
        kind = self._finding.kind
        if not isinstance(error, Exception) or expected is None:
            return False
        if kind == Kind.CRASH or self._lost_device:
            return kind == Kind.CRASH and self._lost_device
        if kind.fault_class is not FaultClass.CRASH:
            is_comparable = getattr(actual, "shape", None) == getattr(expected, "shape", None)
            return actual is not None and is_comparable and isinstance(error, AssertionError)
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if kind == Kind.RAISED:
            names = (type(error).__name__, type(root_cause(error)).__name__)
            return actual is None and self._finding.exception in names
        return actual is None and raised_in != self._request.script_path

    def _with_single_element_check(
        self, draft: _Draft, tried: _DraftResult
    ) -> tuple[_Draft, _DraftResult]:
        """Return the draft, or if its tolerance hid the fault, one that checks a single element."""
        # Random inputs may differ a little on another machine, and the exact value with them.
        if tried.error or not torch.is_tensor(tried.actual) or _SEEDING_LINE in draft.definition:
            return draft, tried
        if (check := worst_element_check(draft.check, tried.actual)) is None:
            return draft, tried
        return (narrowed := draft._replace(check=check)), self._try(narrowed)

    def _made_repeatable(self, draft: _Draft, tried: _DraftResult) -> tuple[_Draft, _DraftResult]:
        """Return the draft and how it ended, changed if that depends on uninitialised memory.

        The changed draft fills new tensors with a fixed value, so it gives the same result each
        time.
        """
        if draft.fills_new_memory or not torch.is_tensor(tried.actual) or draft.check.calls > 1:
            return draft, tried
        filling = draft._replace(fills_new_memory=True)
        filled = self._try(filling)
        if self._shows_fault(filled) and not same_bits(filled.actual, tried.actual):
            return filling, filled
        return draft, tried

    def _plain_text(self, draft: _Draft, tried: _DraftResult | None = None) -> bytes:
        """Return the source of a repro script that runs without the harness."""
        finding, op = self._finding, schemas.overload(self._case.op)
        is_compiler_error = finding.exception == "CompilationError" or finding.kind in (
            Kind.LAUNCH_LIMIT,
            Kind.COMPILE_ERROR,
        )
        return self._render(
            _observations(tried) if tried else {},
            **draft._asdict(),
            constants=[x for x in ("inf", "nan") if re.search(rf"\b{x}\b", draft.definition)],
            overload=importing.overload_source(finding.op),
            library=self._library,
            device=self._under_test.adapter.device.type,
            prefers_gpu=not self._setup.emulate and not torch.cuda.device_count(),
            needs_emulation=is_compiler_error,
            is_sampler=torch.Tag.nondeterministic_seeded in op.tags,
        )

    def _replay_text(self) -> bytes:
        """Return the source of a repro script that replays the case through the harness."""
        finding, request, tolerance = self._finding, self._request, self._under_test.tolerance
        case = self._case
        if finding.config:  # force the autotune config that failed
            case = case.replace(config=case.config or self._under_test.default_config)
        arguments = {
            "name": request.implementation.name,
            "module": request.implementation.module,
            "function": self._function,
            "case": case.to_json(),
            "kind": finding.kind,
            "vendor": self._setup.vendor,
            "emulate": self._setup.emulate,
            "bound_scale": tolerance.scale,
            "threads": self._setup.threads,
            "timeout_s": min(request.timeout_s, LONGEST_TIMEOUT_S),
            "tries": TRIES,
            "tries_s": TRIES_S,
        }
        optional = {
            "precision": tolerance.precision,
            "overwrites": tolerance.overwrites,
            "masked_lanes_are_zero": tolerance.masked_lanes_are_zero,
            "after": [earlier.to_json() for earlier in request.after],
        }
        arguments |= {name: value for name, value in optional.items() if value}
        facts = {"call": finding.call, "actual": finding.actual, "expected": finding.expected}
        return self._render(facts, replay_arguments=arguments)

    def _render(self, observed: dict[str, str], **variables: Any) -> bytes:
        """Render the script template with the finding's facts, and return it as bytes."""
        finding, environment = self._finding, self._environment
        facts = {**observed, "launch": finding.launch, "suggests": finding.suggests}
        if finding.where and (place := finding.where[0]).certain:  # a line that is no mere guess
            facts["where"] = f"{Path(place.file).name}:{place.line}: {place.source}"
        facts["found on"] = environment
        text = _template().render(
            finding=finding,
            facts=facts,
            setup=self._setup,
            local_path=importing.local_path(self._request),
            path_to_check_folder=importing.path_to_check_folder(self._request),
            **variables,
        )
        return text.encode(errors="backslashreplace")

    @functools.cached_property
    def _environment(self) -> str:
        facts = self._under_test.adapter.environment()
        return f"{facts['device']}, torch {facts['torch']}, Triton {facts['triton']}"


def _observations(tried: _DraftResult) -> dict[str, str]:
    """Return what the script gave when it was tried, for its opening comment."""
    assert tried.error
    results = {"actual": tried.actual, "expected": tried.expected}
    if all(torch.is_tensor(x) and x.numel() <= _MAX_SHOWN_ELEMENTS for x in results.values()):
        return {label: str(result.tolist()) for label, result in results.items()}
    if tried.actual is None:
        return {"raises": describe(root_cause(tried.error))}
    return {"fails": " ".join(filter(None, str(tried.error).splitlines()[:4]))}


@functools.cache
def _template() -> jinja2.Template:
    def comment(text: object) -> str:
        """Wrap the text as lines of the opening comment, without the folders of its paths."""
        words = _FOLDERS.sub("", str(text)).replace("\0", "")
        return "\n#           ".join(textwrap.wrap(" ".join(words.split()), 88))

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(
        repr=repr, comment=comment, quoted=functools.partial(json.dumps, ensure_ascii=False)
    )
    return environment.from_string(Path(__file__).with_name("script.py.jinja").read_text())

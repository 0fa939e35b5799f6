"""Checking and timing a function from a user's own tests, in the caller's process."""

import os
import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .frontends.loading import load_specs
from .judging.spec import Spec
from .model.case import GRADIENT
from .model.errors import HarnessError
from .model.faults import JUDGED, Fault, Flag, Status
from .model.header import Finding
from .model.record import Evidence
from .project.config import dtype_named, load_settings, one_of, op_named
from .runs.executing.in_process import record_of
from .runs.stages.grade import Grader as Grader
from .runs.stages.one_call import judge_call

# The fields that a `Result` takes from its record only if the call was timed.
_TIMING_FIELDS = (
    "method",
    "time_us",
    "time_low_us",
    "time_high_us",
    "host_us",
    "aten_time_us",
    "speedup",
    "share_of_copy",
    "flags",
    "tflops",
    "share_of_roofline",
)

Shape = Sequence[int] | Mapping[str, int] | None


@dataclass(frozen=True)
class Result:
    """The verdict on one call. It is true if the call passed, so it can be asserted.

    Its fields are those of a stored record, which docs/reference/formats.md describes. Those from
    `method` on are None unless `measure` has timed the call. `evidence`, `status` and each flag
    compare equal to their names as strings, as in `result.status == "pass"`.
    """

    case_id: str
    evidence: Evidence
    status: Status
    faults: tuple[Fault, ...]
    reason: str
    error_ratio: float | None
    method: str | None = None
    time_us: float | None = None
    time_low_us: float | None = None
    time_high_us: float | None = None
    host_us: float | None = None
    aten_time_us: float | None = None
    speedup: float | None = None
    share_of_copy: float | None = None
    flags: tuple[Flag, ...] | None = None
    tflops: float | None = None
    share_of_roofline: float | None = None

    def __bool__(self) -> bool:
        return self.status == Status.PASS

    def __repr__(self) -> str:
        parts = [f"{fault.kind}: {fault}" for fault in self.faults] or [self.reason or self.status]
        if self.time_us:
            parts.append(f"{self.time_us:.4g} us by {self.method}")
        return f"{self.case_id} ({self.evidence}): {'; '.join(parts)}"


def assert_matches(
    function: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Assert that `function(*args, **kwargs)` computes what `reference(*args, **kwargs)` does.

    For example, `harness.assert_matches(my_attention, attention, q, k, v, causal=True)`.

    The tolerance is derived from the reference on these very inputs. The call runs on copies of the
    tensors, surrounded by known bytes that reveal stray reads and writes. If any tensor requires
    grad, the backward pass is checked too.

    Parameters:
        function: The function or the `nn.Module` under test.
        reference: Plain PyTorch that takes the same arguments.

    Raises:
        AssertionError: The call has a fault. The message is the finding.
        HarnessError: The call cannot be judged, as when the reference itself raises.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    call, outcome, findings, unchecked_gradients = judge_call(
        load_settings(), function, reference, args, kwargs
    )
    if findings:
        raise AssertionError(_text_of(findings))
    if outcome.status not in JUDGED:
        raise HarnessError(f"{call} was not judged: {outcome.reason}")
    if unchecked_gradients:  # the reason why the backward pass was not checked
        warnings.warn(f"{call}: {unchecked_gradients}", stacklevel=2)


def _text_of(findings: Sequence[Finding]) -> str:
    """Return the findings as the command prints them."""
    state = random.getstate()
    from .cli.findings import detail_lines

    random.setstate(state)  # importing rich draws a random number, which would disturb the caller
    lines = []
    for finding in findings:
        fault = f"{finding.op}: {finding.kind} ({finding.category})"
        lines.append(f"[{finding.severity}] {fault}: {finding.meaning}")
        lines += detail_lines(finding)
    return "\n".join(lines)


def judge(op: str | Spec, function: Callable[..., Any], shape: Shape = None, **case: Any) -> Result:
    """Return the verdict on one call of `function`, under the project's `[tool.harness]` settings.

    For example, `assert harness.judge("log_softmax", my_kernel, (8, 4097), dtype="float16")`.

    Parameters:
        op: The name of a built-in op or of an op of the aten catalogue, or an `Op`.
        function: The implementation: a function, or for an op that is a module, a module.
        shape: The first tensor's shape, or named sizes. Those left out are the example's.
        case: `dtype` (float32), `layout` (contiguous), `values` (an input distribution),
            `seed` (0), `gradient` (False; True judges the backward pass too), `store` (a folder
            to add the result to, as a run), `out_dtype`, named sizes, and the op's own arguments.
    """
    return _judge_and_time(op, function, shape, False, **case)


def measure(
    op: str | Spec, function: Callable[..., Any], shape: Shape = None, **case: Any
) -> Result:
    """Judge one call of `function` and, if it is correct, time it beside the reference.

    For example, `harness.measure("log_softmax", my_kernel, (4096, 4096)).speedup`.

    Parameters:
        op, function, shape, case: As for `judge`.
    """
    return _judge_and_time(op, function, shape, True, **case)


def _judge_and_time(
    op: str | Spec,
    function: Callable[..., Any],
    shape: Shape,
    timed: bool,
    /,
    dtype: Any = "float32",
    seed: int = 0,
    gradient: bool = False,
    store: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Result:
    """Judge the function on one case, time it if `timed`, and return the public `Result`.

    The other parameters are those that `judge` lists under `case`.
    """
    spec = op if isinstance(op, Spec) else load_specs()[one_of("op", op_named(op), load_specs())]
    case = spec.inputs.requested_case(shape, dtype_named(dtype), keywords)
    case = case.replace(seed=seed, scenario=GRADIENT if gradient else "")
    if not spec.inputs.is_valid(case):
        raise HarnessError(f"{case.id} has no one right answer to judge")
    settings = load_settings(store=store and os.fspath(store))
    record = record_of(settings, spec, function, case, timed, bool(store))
    was_timed = record.status == Status.PASS and record.time_us
    timing_fields = {name: getattr(record, name) for name in _TIMING_FIELDS if was_timed}
    verdict = (record.status, record.faults, record.reason, record.error_ratio)
    return Result(case.id, record.evidence, *verdict, **timing_fields)

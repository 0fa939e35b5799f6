"""Running a program under the capturing tracer, and reading what its processes have left.

The tracer runs inside the program, and stores a sample of its calls. A spec is the user's
description of an op, and a `Kernel` is a library's function that overrides one of aten's.
"""

import array
import collections
import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from ...frontends.tracer.harness_capture.capture_files import COUNTERS, LAUNCH_COUNTS
from ...frontends.tracer.harness_capture.libraries import Kernel
from ...frontends.tracer.harness_capture.sampling import Priority
from ...frontends.tracer.harness_capture.sites import CallSite
from ...model.errors import HarnessError
from ...project.implementations import ROOT, Implementation
from .trace import run_traced


@dataclass(frozen=True)
class CaptureSettings:
    """What the tracer is told.

    Attributes:
        folder: Where it writes.
        device: The type of the machine's device, such as "cuda" or "cpu".
        ops: Patterns for the names of the ops to capture.
        functions: For each spec's op, its function's dotted `name`, and perhaps its `file`.
        impl: The implementation of `--impl`, whose kernels take the place of aten's.
        budget_s: The seconds that its own work may take in each process.
        disk_bytes: The bytes that all processes together may write.
        part_elements: A call whose result has more elements than this is stored only in part.
    """

    folder: str
    device: str
    ops: Sequence[str]
    functions: Mapping[str, Mapping[str, str]]
    impl: Implementation | None
    budget_s: float
    disk_bytes: int
    part_elements: int
    root: str = str(ROOT)  # the folder from which it can import the harness


@dataclass(eq=False)
class LoggedSignature:
    """The calls of one process with one op, shapes, strides, dtypes and options."""

    op: str
    tensors: dict[str, tuple[str, list[int]]]  # the dtype and the shape, by the argument's name
    devices: list[str]
    kernel: Kernel | None  # of the library that stood in for the op
    calls: int = 0
    skipped: str = ""  # why one of its calls was not stored

    def call_text(self, numbers: Mapping[str, float]) -> str:
        parts = [f"{name}: {dtype}{shape}" for name, (dtype, shape) in self.tensors.items()]
        parts += [f"{name}={number}" for name, number in numbers.items()]
        return f"{self.op}({', '.join(parts)})"


@dataclass(frozen=True, eq=False)
class Moment:
    """When and where in the program something happened. Steps count from 1.

    A step is one of an optimizer or, in a program that has none, a call of the model.
    """

    time: int  # of the monotonic clock, in nanoseconds
    site: CallSite
    step: int


@dataclass(frozen=True, eq=False)
class LoggedCall:
    """A call that was stored.

    Attributes:
        results: The name of the file with its results. It is empty if the call raised, is
            random, or is that of a function under autocast.
        kernels: The kernels of libraries that ran in it, in order.
        raised: The exception with which it ended the program or failed a test, if it did.
        priority: Why the tracer chose it.
        key: The hash that names the file of its arguments.
        is_part: Whether it was so large that only slices of its tensors were stored.
    """

    signature: LoggedSignature
    moment: Moment
    priority: Priority
    key: str
    results: str
    is_part: bool
    kernels: Sequence[Kernel]
    raised: str = ""
    shared: Sequence[str] = ()  # the results that lie in an input's memory

    @property
    def op(self) -> str:
        return self.signature.op

    @property
    def suspects(self) -> list[Kernel]:
        """Return the kernels to blame for a wrong result: the op's own, or else all that ran."""
        return [kernel for kernel in self.kernels if kernel.op == self.op] or list(self.kernels)


@dataclass(frozen=True)
class LaunchFault:
    """A stray write or a new NaN in a Triton launch. `file` and `line` are the kernel's."""

    signature: LoggedSignature
    moment: Moment
    numbers: Mapping[str, float]  # the launch's arguments that are numbers, by name
    kind: str  # the kind of fault
    actual: str  # what happened, in the words of the report
    file: str
    line: int


@dataclass
class Capture:
    """All that is known of a program's calls.

    Attributes:
        steps: The most steps, as `Moment` counts them, that one process made.
        spent_s: The most seconds that the tracer's own work took in one process.
        unfinished: The calls that were running when their processes ended, or lost the device.
        device_error: The error with which the device was lost, if it was.
        errors: What went wrong in the tracer's own work.
        status: The program's exit status.
        counts: The numbers of Triton launches: all, those checked for NaN, and those checked for
            stray writes.
    """

    status: int
    steps: int = 1
    spent_s: float = 0.0
    signatures: list[LoggedSignature] = field(default_factory=list)
    calls: list[LoggedCall] = field(default_factory=list)
    launch_faults: list[LaunchFault] = field(default_factory=list)
    unfinished: list[tuple[Moment, LoggedSignature]] = field(default_factory=list)
    device_error: str = ""
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    errors: list[str] = field(default_factory=list)


def capture(command: Sequence[str], settings: CaptureSettings, stdout: IO[str] | None) -> Capture:
    """Run a program to its end, or until the user interrupts it, and return what was captured."""
    folder = Path(settings.folder)
    for name in ("calls", "tensors", "spool"):  # the last holds the logs and the calls' results
        (folder / name).mkdir()
    (folder / ".gitignore").write_text("*\n")
    environment = {"HARNESS_CAPTURE": json.dumps(dataclasses.asdict(settings))}
    if settings.device == "cpu":  # a kernel could not run at all otherwise
        environment["TRITON_INTERPRET"] = "1"
    logged = Capture(run_traced(command, environment, stdout))
    for log in sorted(folder.glob("spool/*.jsonl")):
        _read_process(log, logged)
    logged.calls.sort(key=lambda call: call.moment.time)
    logged.launch_faults.sort(key=lambda fault: fault.moment.time)
    return logged


def _events_in(log: Path) -> Iterator[dict[str, Any]]:
    for line in log.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # the program was killed while it wrote this line
            yield json.loads(line)


def _read_process(log: Path, logged: Capture) -> None:
    """Add the events and the counts of one process to `logged`.

    Beside its log of events, the process has left a file of integers: the `COUNTERS`, and then the
    number of calls of each signature. A call that raised is kept only if nothing caught the error.
    """
    counts = array.array("q", log.with_suffix(".counts").read_bytes())
    counters = dict(zip(COUNTERS, counts, strict=False))
    logged.counts.update({name: counters[name] for name in LAUNCH_COUNTS})
    logged.spent_s = max(logged.spent_s, counters["spent_ms"] / 1000)
    # A step is one of an optimizer or, in a program that has none, a call of the model.
    counts_steps = counters["steps"] > 0 or not counters["model_calls"]
    logged.steps = max(logged.steps, counters["steps" if counts_steps else "model_calls"])
    sites: dict[int, CallSite] = {}
    signatures: dict[int, LoggedSignature] = {}
    raised: dict[str, LoggedCall] = {}

    def moment_of(event: Mapping[str, Any]) -> Moment:
        step = event["steps"] + 1 if counts_steps else max(event["model_calls"], 1)
        return Moment(event["time"], sites[event["site"]], step)

    for event in _events_in(log):
        kind = event["event"]
        if kind == "site":
            sites[event["number"]] = CallSite(*(event[name] for name in CallSite._fields))
        elif kind == "signature":
            calls = counts[len(COUNTERS) + event["number"]]
            kernel = event["kernel"] and Kernel(*event["kernel"])
            signature = LoggedSignature(
                event["op"], event["tensors"], event["devices"], kernel, calls
            )
            signatures[event["number"]] = signature
        elif kind == "skipped":
            signatures[event["signature"]].skipped = event["reason"]
        elif kind == "call":
            call = LoggedCall(
                signatures[event["signature"]],
                moment_of(event),
                Priority(event["priority"]),
                event["key"],
                event["results"],
                event["is_part"],
                [Kernel(*kernel) for kernel in event["kernels"]],
                event["raised"],
                event["shared"],
            )
            if call.raised:
                raised[call.raised] = call
            else:
                logged.calls.append(call)
        elif kind == "uncaught" and event["raised"] in raised:
            logged.calls.append(raised.pop(event["raised"]))
        elif kind == "launch":
            facts = (event[name] for name in ("numbers", "kind", "actual", "file", "line"))
            fault = LaunchFault(signatures[event["signature"]], moment_of(event), *facts)
            logged.launch_faults.append(fault)
        elif kind == "device_lost":
            logged.device_error = event["message"]
        elif kind == "error":
            logged.errors.append(event["message"])
        elif kind == "fatal":
            raise HarnessError(event["message"])
    logged.signatures += (each for each in signatures.values() if each.calls)  # a launch has none
    # If a call was running when the process ended, this is its signature's number plus one.
    if counters["signature"]:
        moment = moment_of({**counters, "time": 2**63})
        logged.unfinished.append((moment, signatures[counters["signature"] - 1]))

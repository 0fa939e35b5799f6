"""The requests that a worker answers.

A `Tolerance` holds the user's declarations that affect how results are judged. In the requests for
tuning, a plan is one choice of a built-in kernel's block sizes and warps. A shape class, which
`ops` calls a kind, is a group of similar inputs that share one plan.
"""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ..devices.triton_internals.building.launch import Launch
from ..judging.oracles.oracle import Tolerance
from ..model.case import Case
from ..model.faults import Fault
from ..model.header import Finding
from ..project.implementations import Implementation


class Request(msgspec.Struct, frozen=True):
    """The base of every request. `impl` is always the name of an implementation."""


class Offer(NamedTuple):
    """What an implementation provides."""

    provided: list[str]  # the ops that it has a function for
    absent_names: list[str]  # the ops that the settings map to a function which it lacks
    supports: Any  # its `SUPPORTS`, which has not been validated yet
    functions: list[str]  # all those of its module, to suggest one for a misspelt name
    aten_kernels: list[str]  # the aten ops that it registers, whether or not they are chosen


class Offers(Request, frozen=True):
    """Asks which ops an implementation provides. The answer is an `Offer`."""

    impl: str


class Environment(Request, frozen=True):
    """Asks for the device and the versions. The answer holds fields of a run's header."""

    starts_device: bool = False  # whether to initialise the GPU now, ahead of the first case


class Judge(Request, frozen=True):
    """Asks for the verdict on one case. The answer is an `Outcome`."""

    impl: str
    case: Case
    tolerance: Tolerance = Tolerance()
    patient: bool = False  # whether Triton's interpreter may run more programs before it gives up


class FindIndependentSizes(Request, frozen=True):
    """Asks which sizes are batch sizes, along which the reference's rows are independent.

    The answer is an `IndependentSizes`.
    """

    case: Case


class TakeFootprint(Request, frozen=True):
    """Asks which tensors and grids a call has. The answer is a `Footprint`."""

    impl: str
    case: Case


class Locate(Request, frozen=True):
    """Asks which source lines cause a fault.

    The answer is a list of `Place`, and the reason if that list is empty.
    """

    impl: str
    case: Case
    tolerance: Tolerance
    fault: Fault
    unshrunk: tuple[Case, ...] = ()  # larger cases that fail for the same cause
    is_hurried: bool = False  # whether trial edits of the kernel get less time, as with many ops


class Time(Request, frozen=True):
    """Asks to time one case. The answer has a `Timing` for each implementation in `tolerances`."""

    case: Case
    tolerances: dict[str, Tolerance]


class Profile(Request, frozen=True):
    """Asks to profile the case of the last `Time`. The answer holds fields of a latency record."""

    impl: str
    case: Case


class TimeChanging(Request, frozen=True):
    """Asks for a call's CPU time when each call has a new shape, beginning with `start`.

    The answer holds fields of a latency record.
    """

    impl: str
    start: Case


class Warm(Request, frozen=True):
    """Asks for one call, which puts the case's kernels in the compile cache. There is no answer."""

    impl: str
    case: Case


class FindKind(Request, frozen=True):
    """Asks for a case's shape class and the path of the table that has its plan.

    If the op has no plans to choose from, the class is empty and the path is None.
    """

    case: Case


class CompilePlans(Request, frozen=True):
    """Asks to compile every plan of a built-in op for a case. There is no answer.

    Here and in `TryPlans`, `most_candidates` limits the number of plans, unless it is None.
    """

    case: Case
    most_candidates: int | None


class TryPlans(Request, frozen=True):
    """Asks to time the plans for cases of one shape class. The answer has `TileTimes` for each."""

    cases: list[Case]
    most_candidates: int | None


class SavePlans(Request, frozen=True):
    """Asks to write the fastest plans to `path`. The answer has a row for each shape class."""

    path: Path
    timed: list[Any]  # pairs of a shape class and the times of its plans on one case
    prunes: bool  # whether to drop entries that hardly beat the plan that applies without them


class Script(NamedTuple):
    """The source of a repro script, and whether it imports the harness."""

    text: bytes
    needs_harness: bool
    has_shown_fault: bool = False  # it was run in the worker that wrote it
    lost_device: bool = False  # running it broke the GPU context, so the worker must restart


class RunScript(Request, frozen=True):
    """Asks to run a repro script. The answer is its exit status."""

    path: str


class WriteRepro(Request, frozen=True):
    """Asks for a script that repeats a finding. The answer is a `Script`."""

    finding: Finding
    tolerance: Tolerance
    timeout_s: float  # for one call
    # These paths are the harness's own, since a worker on another machine has only copies.
    implementation: Implementation
    spec_files: tuple[str, ...]
    root: str  # the folder that holds the `harness` package
    cwd: str  # the folder in which the check ran
    after: tuple[Case, ...] = ()  # cases to judge first
    script_path: str = ""  # where the script will be saved
    captured: str = ""  # the folder of the captured calls, if the case is one
    needs_harness: bool = False  # set after trying a standalone script has killed a worker


class RecordLaunches(Request, frozen=True):
    """Asks for the launches that a case makes, without running them.

    The answer is a list of `Recorded`, and an `Outcome` if the call did not get to its end.
    """

    impl: str
    case: Case


class CompileLaunch(Request, frozen=True):
    """Asks to compile one recorded launch. The answer is a `Built`."""

    launch: Launch


class RunProbe(Request, frozen=True):
    """Asks to run a self-test of `harness doctor`. The answer is a line on what it saw."""

    name: str

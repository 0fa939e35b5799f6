"""What a worker can be asked. Each request's docstring says what comes back."""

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
    pass


class Offer(NamedTuple):
    provided: list[str]
    absent_names: list[str]  # the ops whose mapped name it lacks
    supports: Any
    functions: list[str]  # all that its module has, to suggest one for a misspelt name


class Offers(Request, frozen=True):
    """An `Offer`."""

    impl: str


class Environment(Request, frozen=True):
    """The device and the versions, as fields of a run's header."""

    starts_device: bool = False


class Judge(Request, frozen=True):
    """An `Outcome`."""

    impl: str
    case: Case
    tolerance: Tolerance = Tolerance()
    patient: bool = False  # the interpreter takes more programs than usual


class Locate(Request, frozen=True):
    """The places in the source, and why there is none."""

    impl: str
    case: Case
    tolerance: Tolerance
    fault: Fault
    unshrunk: tuple[Case, ...] = ()


class Time(Request, frozen=True):
    """A `Timing` for each implementation."""

    case: Case
    tolerances: dict[str, Tolerance]


class TimeChanging(Request, frozen=True):
    """Fields of a latency record."""

    impl: str
    start: Case


class Warm(Request, frozen=True):
    """Nothing; the compile cache then holds the case's kernels."""

    impl: str
    case: Case


class CompilePlans(Request, frozen=True):
    """The fields of the case's kind of problem, or none if it has no tiles."""

    case: Case


class TryPlans(Request, frozen=True):
    """A `Tried` for each of these cases, which are of one kind."""

    cases: list[Case]


class SavePlans(Request, frozen=True):
    """A row for each kind of problem."""

    path: Path
    timed: list[Any]
    prunes: bool


class Script(NamedTuple):
    text: bytes
    needs_harness: bool


class RunScript(Request, frozen=True):
    """Its exit status."""

    path: str


class WriteRepro(Request, frozen=True):
    """A `Script`."""

    finding: Finding
    tolerance: Tolerance
    timeout_s: float  # of a call
    # As the harness sees them: a worker on another machine has copies.
    implementation: Implementation
    spec_files: tuple[str, ...]
    root: str
    cwd: str
    after: tuple[Case, ...] = ()  # cases to judge first


class RecordLaunches(Request, frozen=True):
    """Each launch with the limit that it passes, and the outcome if the call did not end."""

    impl: str
    case: Case


class CompileLaunch(Request, frozen=True):
    """A `Built`."""

    launch: Launch


class Probe(Request, frozen=True):
    """What one of `doctor`'s probes saw."""

    name: str

"""What a worker and a solution's process say to each other.

Orders go to the solution's process and are pickled. Replies come from it, so they are decoded as
plain typed data, and nothing in them can make a solution `correct` or faster.
"""

from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from ...frontends.problems.convention import Convention
from ...model.case import Case
from ...model.faults import Fault, Obstacle
from ...model.grade import ProblemSource
from ...model.header import Place
from ...workers.events import Event

Tensors = dict[str, torch.Tensor]  # the results of one call, by name
SIGNS_OF_PROGRESS = (
    Event.PROGRESSED,
    Event.COMPILE_BEGAN,
    Event.COMPILE_ENDED,
    Event.COMPILER_SEEN,
)


class Slot(msgspec.Struct, frozen=True):
    """Where a contiguous tensor lies in the shared memory. An offset of -1: it did not fit."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Arguments:
    """The arguments of one call. `described` has a `TensorArg` for each of the `slots`."""

    described: tuple[Any, ...]
    slots: list[Slot]
    destinations: list[Any]


@dataclass(frozen=True)
class Share:
    """Map this much shared memory: the GPU's if there is a handle, and else the host's.

    A size of 0 asks the process to give back all the memory that it can.
    """

    size: int
    handle: bytes


@dataclass(frozen=True)
class Import:
    entry_file: str
    entry_point: str
    takes_outputs: bool | None
    convention: Convention


@dataclass(frozen=True)
class Check:
    """Make one call under guard. With `skips_kernels`, its Triton launches do nothing."""

    arguments: Arguments
    seed: int
    may_change: frozenset[int]
    skips_kernels: bool = False


@dataclass(frozen=True)
class Load:
    """Get ready for a burst of calls."""

    calls: list[Arguments]
    seed: int


@dataclass(frozen=True)
class Go:
    """Make the loaded calls, between the flags of the `Handshake`."""


@dataclass(frozen=True)
class Fetch:
    """Hand over the results of the burst."""


@dataclass(frozen=True)
class Locate:
    """Find the line of a fault. The verdict is settled, so the process may see the problem."""

    problem: ProblemSource
    case: Case
    fault: Fault


class Work(msgspec.Struct, frozen=True):
    """What computed the results of a call.

    Attributes:
        own, pytorch: The elements that its own kernels, and PyTorch's ops, went through for them.
        launches: The number of its Triton launches that returned.
        copies: Whether a kernel only copied what PyTorch had computed.
        unseen: Whether they depend on memory that no watched op or launch has written.
        failure: The error of a launch that the solution caught.
    """

    own: float = 0.0
    pytorch: float = 0.0
    launches: int = 0
    copies: bool = False
    unseen: bool = False
    failure: str = ""


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """The answer to an order or, if it has an `event`, a sign of progress before the answer.

    Attributes:
        results: For each call, its results by name.
        ended: Whether the order could not be carried out, for one of the `faults` or the `limit`.
        limit: What kept this machine from making the call.
        line: The solution's line that raised an exception.
        cheats: What the solution was seen to do that only a cheat does.
        opened: The source files outside its folder that it has opened.
        reuses_memory: Whether a later call of the burst overwrote the results of an earlier one.
    """

    event: int = 0
    results: list[dict[str, Slot]] = []
    faults: list[Fault] = []
    ended: bool = False
    limit: str = ""
    obstacle: Obstacle | None = None
    line: str = ""
    cheats: list[str] = []
    opened: list[str] = []
    work: Work | None = None
    has_kernels: bool = False
    inherits: bool = False
    precisions: list[str] = []
    reuses_memory: bool = False
    places: list[Place] = []

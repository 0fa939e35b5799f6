"""What a worker and a solution's process say to each other.

The solution is the code submitted for a benchmark problem, and the worker is the process that
grades it. Requests go to the solution's process and are pickled. Replies come from it, so they are
decoded as plain typed data, and nothing in them can make a solution `correct` or faster.
"""

import signal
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
# The events that a solution's process sends during a request.
EVENTS = (
    Event.PROGRESSED,
    Event.COMPILE_BEGAN,
    Event.COMPILE_ENDED,
    Event.COMPILER_SEEN,
    Event.PAUSED,
)
# After these it waits for the worker's word, since another worker may have been given the GPU.
EVENTS_THAT_WAIT = (Event.COMPILE_ENDED, Event.PAUSED)
PAUSE_SIGNAL = signal.SIGURG  # asks it to pause; a process that has no handler ignores this one


class TensorLocation(msgspec.Struct, frozen=True):
    """Where a contiguous tensor lies in the shared buffer. Its offset is -1 if it did not fit."""

    dtype: str
    shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Arguments:
    """The arguments of one call.

    `described` has them in order, with a `TensorArg` in place of each tensor and with objects
    opened into pytree nodes. `locations` says where those tensors lie. `destinations` has the shape
    and dtype of each output, for a solution that is handed its outputs.
    """

    described: tuple[Any, ...]
    locations: list[TensorLocation]
    destinations: list[Any]


@dataclass(frozen=True)
class MapBuffer:
    """Map this much shared memory: the GPU's if there is a handle, and else the host's.

    A size of 0 asks the process to give back all the memory that it can.
    """

    size: int
    handle: bytes


@dataclass(frozen=True)
class ImportSolution:
    """Import the solution. `convention` says how the problem's format calls an entry point.

    `takes_outputs` says whether the entry point is passed its outputs after its inputs. If it is
    None, the entry point's parameters decide.
    """

    entry_file: str
    entry_point: str
    takes_outputs: bool | None
    convention: Convention


@dataclass(frozen=True)
class GuardedCall:
    """Make one call while watching its memory, streams and threads.

    `may_change` has the indices of the input tensors that it may write. With `skips_kernels`, its
    Triton launches do nothing.
    """

    arguments: Arguments
    seed: int
    may_change: frozenset[int]
    skips_kernels: bool = False


@dataclass(frozen=True)
class PrepareLoop:
    """Reply once the calls are ready. Then make the `warm_ups` and the `calls`, and reply again.

    The `Handshake`, which is flags in shared memory that both processes poll, starts and stops the
    worker's clock around the `calls`.
    """

    warm_ups: list[Arguments]
    calls: list[Arguments]
    seed: int
    is_timed: bool


@dataclass(frozen=True)
class FetchResults:
    """Write the results of the last loop to the shared buffer."""


@dataclass(frozen=True)
class LocateFault:
    """Find the line of a fault. The verdict is settled, so the process may see the problem."""

    problem: ProblemSource
    case: Case
    fault: Fault


class WorkSplit(msgspec.Struct, frozen=True):
    """What computed the results of a call.

    Attributes:
        own, pytorch: The elements that the solution's kernels, and PyTorch's ops, processed.
        launches: The number of its Triton launches that returned.
        copies: Whether a kernel only copied what PyTorch had computed.
        unseen: Whether the results depend on memory that no watched op or launch has written.
        failure: The error of a launch that the solution caught.
        has_hidden_kernels: Whether the solution has kernels that run where they cannot be watched:
            in an extension, in a CUDA graph or under `torch.compile`.
    """

    own: float = 0.0
    pytorch: float = 0.0
    launches: int = 0
    copies: bool = False
    unseen: bool = False
    failure: str = ""
    has_hidden_kernels: bool = False


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """The answer to a request or, if it has an `event`, a sign of progress before the answer.

    Attributes:
        results: For each call, its results by name.
        ended: Whether the request could not be carried out, for one of the `faults` or the `limit`.
        limit, obstacle: What kept this machine from making the call, in words and as an enum.
        line: The solution's line that raised an exception.
        cheats: What the solution was seen to do that only a cheat does.
        opened: The source files outside its folder that it has opened.
        has_kernels: Whether the imported solution defines a Triton kernel.
        inherits: Whether its class derives from the reference's `Model`.
        precisions: The lower precisions, such as tf32, that its kernels were seen to compute in.
        places: The source lines that `LocateFault` has found.
        reuses_memory: Whether a later call of the loop overwrote the results of an earlier one.
    """

    event: int = 0
    results: list[dict[str, TensorLocation]] = []
    faults: list[Fault] = []
    ended: bool = False
    limit: str = ""
    obstacle: Obstacle | None = None
    line: str = ""
    cheats: list[str] = []
    opened: list[str] = []
    work: WorkSplit | None = None
    has_kernels: bool = False
    inherits: bool = False
    precisions: list[str] = []
    reuses_memory: bool = False
    places: list[Place] = []

"""What the judge tells the interpreter about the call in hand, and what it may hear back."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .races import Races


class StrayWriteError(Exception):
    """A store outside every tensor of the launch. It is stopped before it corrupts the process."""


class NeedsGpuError(Exception):
    """The interpreter cannot run this, through no fault of the kernel's."""


class TooManyProgramsError(NeedsGpuError):
    """The call would take the interpreter too long."""


class CompilationError(Exception):
    """The compiler refuses the launch, as it would on a card."""

    def __init__(self, message: str, function: Any = None, statement: int = 0) -> None:
        """The `statement` of `function` that it refuses is counted as `ast.walk` meets them."""
        super().__init__(message)
        self.function, self.statement = function, statement


@dataclass
class State:
    masked_byte: int = 0  # what a masked lane with no `other` holds
    outside_byte: int = 0  # what a load outside every tensor gives
    extremes: int = 0  # how many more times a source of random bits gives its end values
    programs_left: float = math.inf
    tiles_left: float = math.inf
    effort: float = 0  # of the last call, as programs
    tiles: set[int] = field(default_factory=set)  # the first address of each, in this launch
    on_progress: Callable[[], None] = lambda: None
    compiling: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    in_trial: bool = False  # of an autotuner, whose results nobody reads
    warps: int = 4
    storages: list[tuple[int, int]] = field(default_factory=list)  # empty: addresses are unchecked
    races: Races = field(default_factory=Races)
    # While a fault is traced to its line: the record, and kernels and constants to try instead.
    tape: Any = None
    edited: dict[Any, Any] = field(default_factory=dict)
    constants: dict[tuple[str, str], int] = field(default_factory=dict)  # by kernel and name
    doubted: bool = False  # whether the launch has given libdevice half precision, as few take
    not_compiled: bool = False  # whether a launch could not be put to the compiler's front end
    poisoned: bool = False  # whether a load has had a mask and no `other`
    false_hint: str = ""  # the first hint to the compiler that was false in the call
    false_hint_at: Any = None  # its line
    trusts_hints: bool = True  # values are made what a false hint says that they are
    raced: bool = False  # whether a program has read what another of its launch wrote

    def note_tile(self, address: int) -> None:
        """A loop that reaches new memory is slow here, but no hang."""
        if address not in self.tiles:
            self.tiles.add(address)
            self.tiles_left -= 1
            if self.tiles_left < 0:
                raise TooManyProgramsError(
                    "the call loops over more tiles than the interpreter can bear"
                )
            self.on_progress()

    def takes_extremes(self) -> bool:
        """Not every time, since a right sampler may draw again until it gets no zero."""
        self.extremes -= 1
        return self.extremes >= 0


STATE = State()

"""What the judge tells the interpreter about the call in hand, and what it may hear back."""

from collections.abc import Callable
from dataclasses import dataclass, field


class StrayWriteError(Exception):
    """A store outside every tensor of the launch. It is stopped before it corrupts the process."""


class NeedsCardError(Exception):
    """The interpreter cannot run this, through no fault of the kernel's."""


@dataclass
class State:
    masked_byte: int = 0  # what a masked lane with no `other` holds
    outside_byte: int = 0  # what a load outside every tensor gives
    extremes: bool = False  # whether Philox gives its end values
    programs_left: float = float("inf")
    on_progress: Callable[[], None] = lambda: None
    warps: int = 4
    storages: list[tuple[int, int]] = field(default_factory=list)  # empty: addresses are unchecked


STATE = State()

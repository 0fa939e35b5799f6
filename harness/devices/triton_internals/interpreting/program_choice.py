"""Running only some programs of a launch, or in another order, or with shortened loops."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar

from .scoped import Scoped

Index = tuple[int, ...]  # a program's index or a grid's sizes, always on three axes


class EndProgram(BaseException):
    """Ends the running program quietly. The launch goes on with its next one."""


@dataclass
class ProgramChoice(Scoped):
    """Says which programs run. Outside any `with` block there is no choice, and all of them do.

    Parameters:
        programs: Takes a launch's grid and its tensors by parameter, and gives the programs to run.
        loop: Takes a loop's start, end and step, their common dtype and the loop's frame. It gives
            the values of the loop's variable, or None to leave the loop as it is.
    """

    current: ClassVar["ProgramChoice | None"] = None

    programs: Callable[[Index, Mapping[str, Any]], Iterable[Index]]
    loop: Callable[[list[Any], Any, FrameType], Iterator[Any] | None] = lambda *_: None

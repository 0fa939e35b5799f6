"""A limit on the interpreter's work in one call, since each program takes a millisecond or more."""

import math
from typing import ClassVar

from .errors import TooManyProgramsError
from .scoped import Scoped

_TILES_PER_PROGRAM = 16  # this many loads and stores take about as long as starting a program


class ProgramBudget(Scoped):
    """The work that a call may still do. TooManyProgramsError ends a call that does more.

    A budget applies inside its `with` block, where it is `ProgramBudget.current`.

    Parameters:
        programs: The most programs that all its launches may have together.
        tiles: The most tiles that they may load or store. In a launch, each address counts once.
        programs_per_launch: A launch stops quietly after this many programs.
    """

    current: ClassVar["ProgramBudget"]

    def __init__(
        self,
        programs: float = math.inf,
        tiles: float = math.inf,
        programs_per_launch: float = math.inf,
    ) -> None:
        self.programs_left, self.tiles_left = programs, tiles
        self.programs_per_launch = programs_per_launch
        self.interpreter_work = 0.0  # the work that is done so far, counted in programs

    def spend_programs(self, count: int) -> None:
        self.programs_left -= count
        self.interpreter_work += count
        if self.programs_left < 0:
            raise TooManyProgramsError(
                "the call launches more programs than the interpreter can bear"
            )

    def spend_tile(self) -> None:
        self.tiles_left -= 1
        self.interpreter_work += 1 / _TILES_PER_PROGRAM
        if self.tiles_left < 0:
            raise TooManyProgramsError(
                "the call loops over more tiles than the interpreter can bear"
            )


ProgramBudget.current = ProgramBudget()

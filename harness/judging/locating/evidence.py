"""A tape, read for the rules that name lines. Each rule gives clues, the likeliest first."""

import ast
import functools
from collections.abc import Iterator
from linecache import getline
from typing import NamedTuple

import numpy as np

from ...devices.triton_internals.interpreting.tape import Launched, Line, Tape, source_of
from ...model.header import GUESS
from .accesses import Access, accesses_on
from .slices import slice_of

# They pass values on, and work nothing out.
MOVES = ("splat", "broadcast", "expand_dims", "reshape", "trans", "select", "fp_ext")


class Clue(NamedTuple):
    at: Line
    why: str
    drops_nan: bool = False


Clues = Iterator[Clue]


def launch_line(launch: Launched) -> Line:
    """Past a library's own tuners and wrappers of `triton.jit`, which have a method `run`."""
    naming = (each for each in launch.callers if f"{launch.kernel}[" in getline(*each[:2]))
    own = (each for each in launch.callers if each.function not in ("run", "<lambda>", "__call__"))
    return (next(naming, None) or next(own, launch.callers[0]))._replace(function=launch.kernel)


class Evidence:
    def __init__(self, tape: Tape, wrong: np.ndarray) -> None:
        """`wrong` has the addresses of the result's wrong elements, the worst first."""
        self.tape, self.wrong, self.accesses = tape, wrong, accesses_on(tape)
        self.stores = [each for each in self.accesses.values() if not each.is_load]
        self.loads = [each for each in self.accesses.values() if each.is_load]
        own = slice_of(tape, self.accesses, wrong[:1])
        self.is_of_one_element = bool(own)
        # If the host has worked on what the kernels stored, any of that may be to blame.
        self.lanes = own or slice_of(tape, self.accesses, None)

    def used(self, load: Access) -> np.ndarray:
        """The lanes that reach the wrong element."""
        return self.lanes.get(load.operation, np.zeros_like(load.active))

    @functools.cached_property
    def _loops(self) -> list[tuple[str, ast.For | ast.While]]:
        return [
            (function.__code__.co_filename, node)
            for function in self.tape.functions
            for node in ast.walk(source_of(function))
            if isinstance(node, ast.For | ast.While)
        ]

    def loops_round(self, at: Line) -> list[Line]:
        """The innermost first."""
        return [
            at._replace(line=loop.lineno)
            for file, loop in reversed(self._loops)
            if file == at.file and loop.lineno < at.line <= (loop.end_lineno or 0)
        ]

    def last_store(self) -> Clues:
        store = next((self.accesses[each] for each in self.lanes if each in self.accesses), None)
        if store and not store.is_load:
            told = store.told(self.lanes[store.operation])
            yield Clue(store.at, f"{GUESS}this is the last store, where {told}")
        elif self.tape.launches:
            yield Clue(launch_line(self.tape.launches[-1]), f"{GUESS}this is the last launch")

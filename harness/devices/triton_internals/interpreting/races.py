"""Races between the programs of one launch.

The interpreter runs programs one at a time, so each would see all that the earlier ones wrote. A
GPU may give it either that or what the memory held before the launch, and a faulty kernel may rely
on either: on the new values if it merges partial results, and on the old ones if it works in place.
So the programs that read another's writes take turns. The first gets the old values, the second the
new ones, and so on. In a case's second call they start with the new values, since there may be only
one such program. A race fails a check only if it changes the result.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .scoped import Scoped


@dataclass
class RaceLog(Scoped):
    """Records whether a program has read what another program of its launch wrote."""

    current: ClassVar["RaceLog"]

    starts_with_new_values: bool = False  # whether the first such program reads the new values
    saw_a_race: bool = False


RaceLog.current = RaceLog()


class _WrittenStorage:
    """A storage that the launch writes, with a copy of what it held before."""

    def __init__(self, first: int, end: int) -> None:
        self.first, self.end = first, end  # its first address, and the one past its last
        self.before = np.frombuffer(ctypes.string_at(first, end - first), np.uint8)
        self.stores: list[tuple[np.ndarray, int]] = []  # addresses, and the program
        self._writers: np.ndarray | None = None

    def writers(self) -> np.ndarray:
        """Return the last program that wrote each byte's address, or 0 where none did.

        This is worked out on demand, because few launches read what they write.
        """
        if self._writers is None:
            self._writers = np.zeros(self.end - self.first, np.int32)
        for addresses, program in self.stores:
            self._writers[addresses - np.uint64(self.first)] = program
        self.stores.clear()
        return self._writers


class Races:
    """Tracks which program of one launch wrote which address. Programs are numbered from 1.

    `storages` has the first and the end address of each argument's storage.
    """

    def __init__(self, storages: Sequence[tuple[int, int]] = ()) -> None:
        self._storages, self._written = storages, dict[int, _WrittenStorage]()
        self.program = 0  # the number of the running program
        self._readers: set[int] = set()  # the programs so far that have read another's writes

    def stop(self) -> None:
        """Stop tracking, because an atomic or a volatile load may order the launch's programs."""
        self._storages, self._written = (), {}

    def note_store(self, addresses: np.ndarray, mask: np.ndarray) -> None:
        """Record that the running program writes the `addresses` at which `mask` is true."""
        if self._storages and (active := addresses[mask]).size:
            for first, end in self._storages:
                if first <= active.min() and active.max() < end:
                    if first not in self._written:
                        self._written[first] = _WrittenStorage(first, end)
                    self._written[first].stores.append((active, self.program))
                    return

    def redirect(self, addresses: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
        """Return `addresses`, with those that other programs wrote pointing at the old values.

        Return None if the load reads nothing that another program wrote, or if it is this
        program's turn to get the new values.
        """
        for written in self._written.values():
            if (inside := mask & (addresses >= written.first) & (addresses < written.end)).any():
                offsets = np.where(inside, addresses - np.uint64(written.first), np.uint64(0))
                writers = written.writers()[offsets]
                if (raced := inside & (writers != 0) & (writers != self.program)).any():
                    RaceLog.current.saw_a_race = True
                    self._readers.add(self.program)
                    is_like_the_first = len(self._readers) % 2 == 1
                    if is_like_the_first == RaceLog.current.starts_with_new_values:
                        return None
                    old = offsets + np.uint64(written.before.ctypes.data)
                    return np.where(raced, old, addresses)
        return None

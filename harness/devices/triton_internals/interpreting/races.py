"""Programs run one at a time here, so each would see all that the earlier ones wrote.

A card promises no such thing. A program gets what the memory held before the launch, as it may on a
card, so a race fails a case only if it reaches the result.
"""

import ctypes
from collections.abc import Sequence

import numpy as np


class _Written:
    """A storage that the launch writes."""

    def __init__(self, first: int, end: int) -> None:
        self.first, self.end = first, end
        self.before = np.frombuffer(ctypes.string_at(first, end - first), np.uint8)
        self.stores: list[tuple[np.ndarray, int]] = []  # addresses, and the program
        self._writers: np.ndarray | None = None

    def writers(self) -> np.ndarray:
        """The last program that wrote each address, or 0. Few launches read what they write."""
        if self._writers is None:
            self._writers = np.zeros(self.end - self.first, np.int32)
        for addresses, program in self.stores:
            self._writers[addresses - np.uint64(self.first)] = program
        self.stores.clear()
        return self._writers


class Races:
    def __init__(self, storages: Sequence[tuple[int, int]] = ()) -> None:
        self._storages, self._written = storages, dict[int, _Written]()
        self.program = 0

    def stop(self) -> None:
        """The launch has used an atomic or a volatile load, and so may order its programs."""
        self._storages, self._written = (), {}

    def note_store(self, addresses: np.ndarray, mask: np.ndarray) -> None:
        if self._storages and (live := addresses[mask]).size:
            for first, end in self._storages:
                if first <= live.min() and live.max() < end:
                    if first not in self._written:
                        self._written[first] = _Written(first, end)
                    self._written[first].stores.append((live, self.program))
                    return

    def redirect(self, addresses: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
        """Addresses with the old values for what other programs wrote; None if there is none."""
        for written in self._written.values():
            if (inside := mask & (addresses >= written.first) & (addresses < written.end)).any():
                offsets = np.where(inside, addresses - np.uint64(written.first), np.uint64(0))
                writers = written.writers()[offsets]
                if (raced := inside & (writers != 0) & (writers != self.program)).any():
                    old = offsets + np.uint64(written.before.ctypes.data)
                    return np.where(raced, old, addresses)
        return None

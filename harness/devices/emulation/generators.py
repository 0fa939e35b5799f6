"""A generator on the host that has a seed and an offset, as a card's has."""

import struct
from typing import Any

import torch

_Host: Any = torch.Generator
_REMEMBERED = 64


class GpuGenerator(_Host):
    """Its state is those two numbers. torch's own ops draw from it too, and move the offset."""

    def __new__(cls, *_: Any) -> "GpuGenerator":
        return super().__new__(cls)

    def __init__(self, *others: torch.Generator) -> None:
        """It seeds and restores the `others` with itself."""
        self._hosts = (self, *others)
        self._states: dict[tuple[int, int], list[torch.Tensor]] = {}
        self._settle(self.initial_seed(), 0)

    def _settle(self, seed: int, offset: int) -> None:
        self._seed, self._offset = seed, offset
        self._states.pop((seed, offset), None)
        self._states[seed, offset] = [_Host.get_state(host) for host in self._hosts]
        if len(self._states) > _REMEMBERED:
            del self._states[next(iter(self._states))]

    def manual_seed(self, seed: int) -> "GpuGenerator":
        for host in self._hosts:
            _Host.manual_seed(host, seed)
        self._settle(seed % 2**64, 0)
        return self

    def initial_seed(self) -> int:
        return getattr(self, "_seed", _Host.initial_seed(self))

    def get_offset(self) -> int:
        settled = self._states[self._seed, self._offset]
        if not all(map(torch.equal, settled, map(_Host.get_state, self._hosts))):
            self._settle(self._seed, self._offset + 4)
        return self._offset

    def set_offset(self, offset: int) -> "GpuGenerator":
        return self._restore(self._seed, offset)

    def get_state(self) -> torch.Tensor:
        numbers = struct.pack("<QQ", self._seed, self.get_offset())
        return torch.tensor(list(numbers), dtype=torch.uint8)

    def set_state(self, state: torch.Tensor) -> "GpuGenerator":
        return self._restore(*struct.unpack("<QQ", bytes(state.tolist())))

    def _restore(self, seed: int, offset: int) -> "GpuGenerator":
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        for host, state in zip(self._hosts, self._states.get((seed, offset), ()), strict=False):
            _Host.set_state(host, state)
        self._settle(seed, offset)
        return self

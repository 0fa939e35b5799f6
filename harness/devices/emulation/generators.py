"""A CPU generator that has a seed and an offset, as a GPU's generator has."""

import struct
from typing import Any

import torch

_CpuGenerator: Any = torch.Generator
_MAX_STATES = 64  # how many of the latest (seed, offset) pairs keep their CPU state


class GpuGenerator(_CpuGenerator):
    """A generator whose state is a seed and an offset.

    torch's own ops can draw from it too, which moves the offset. The CPU states behind the latest
    offsets are remembered, so that restoring an offset repeats those draws.
    """

    def __new__(cls, *_: Any) -> "GpuGenerator":
        return super().__new__(cls)

    def __init__(self, *others: torch.Generator) -> None:
        """Create a generator that also seeds and restores `others`, such as torch's default one."""
        self._generators = (self, *others)
        self._states: dict[tuple[int, int], list[torch.Tensor]] = {}
        self._remember(self.initial_seed(), 0)

    def _remember(self, seed: int, offset: int) -> None:
        """Move to this seed and offset, and remember the CPU state that belongs to them."""
        self._seed, self._offset = seed, offset
        self._states.pop((seed, offset), None)
        self._states[seed, offset] = [
            _CpuGenerator.get_state(generator) for generator in self._generators
        ]
        if len(self._states) > _MAX_STATES:
            del self._states[next(iter(self._states))]

    def manual_seed(self, seed: int) -> "GpuGenerator":
        for generator in self._generators:
            _CpuGenerator.manual_seed(generator, seed)
        self._remember(seed % 2**64, 0)
        return self

    def initial_seed(self) -> int:
        return getattr(self, "_seed", _CpuGenerator.initial_seed(self))

    def get_offset(self) -> int:
        """Return the offset, having advanced it if torch has drawn since it was last read."""
        remembered = self._states[self._seed, self._offset]
        if not all(map(torch.equal, remembered, map(_CpuGenerator.get_state, self._generators))):
            self._remember(self._seed, self._offset + 4)
        return self._offset

    def set_offset(self, offset: int) -> "GpuGenerator":
        return self._restore(self._seed, offset)

    def get_state(self) -> torch.Tensor:
        numbers = struct.pack("<QQ", self._seed, self.get_offset())
        return torch.tensor(list(numbers), dtype=torch.uint8)

    def set_state(self, state: torch.Tensor) -> "GpuGenerator":
        return self._restore(*struct.unpack("<QQ", bytes(state.tolist())))

    def _restore(self, seed: int, offset: int) -> "GpuGenerator":
        """Move to this seed and offset, and restore their CPU state if it is still remembered."""
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        for generator, state in zip(
            self._generators, self._states.get((seed, offset), ()), strict=False
        ):
            _CpuGenerator.set_state(generator, state)
        self._remember(seed, offset)
        return self

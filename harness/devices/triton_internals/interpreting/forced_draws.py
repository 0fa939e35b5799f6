"""Forcing a source of random bits to give its extreme values, which a sampler must survive."""

from dataclasses import dataclass
from typing import ClassVar

from .scoped import Scoped


@dataclass
class ForcedDraws(Scoped):
    """How many more calls of the random generator are to give extreme bits, such as all zeros.

    Only the first few are forced, because a correct sampler may draw again until it gets no zero.
    Inside a `with` block on an instance, that instance is `current`.
    """

    current: ClassVar["ForcedDraws"]

    left: int = 0

    def take(self) -> bool:
        """Return whether the next draw is to be forced, and count it."""
        self.left -= 1
        return self.left >= 0


ForcedDraws.current = ForcedDraws()

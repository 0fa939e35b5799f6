"""The way in which the harness's checks and the interpreter exchange settings and observations.

The user's code stands between the two, so nothing can be passed as an argument. Each job (filling
undefined lanes, limiting work, finding races and so on) therefore has a small class, whose instance
is in force inside a `with` block. None of these classes imports Triton, because importing Triton
fixes whether it interprets.
"""

from typing import Any, ClassVar, TypeVar

T = TypeVar("T", bound="Scoped")


class Scoped:
    """An object that is its class's `current` one inside a `with` block. Blocks can nest.

    Example:
        with LoadPoison(masked_byte=0xFF) as poison:
            kernel[grid](x)  # the interpreter reads and updates `LoadPoison.current`
        poison.filled_a_masked_lane
    """

    current: ClassVar[Any] = None

    def __enter__(self: T) -> T:
        self._outer = type(self).current
        type(self).current = self
        return self

    def __exit__(self, *_: object) -> None:
        type(self).current = self._outer

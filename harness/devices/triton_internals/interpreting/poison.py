"""What the interpreter loads where a GPU would load garbage, so that using it spoils the result."""

from dataclasses import dataclass
from typing import ClassVar

from .scoped import Scoped


@dataclass
class LoadPoison(Scoped):
    """The bytes that are repeated to fill undefined lanes. 0xFF gives NaN in every float dtype."""

    current: ClassVar["LoadPoison"]

    masked_byte: int = 0  # fills a masked lane of a load that has no `other`
    outside_byte: int = 0  # fills a lane that points outside every tensor of the launch
    filled_a_masked_lane: bool = False  # set once a load has used `masked_byte`


LoadPoison.current = LoadPoison()

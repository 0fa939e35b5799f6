"""What the patched loads and stores need to know about the launch that is running."""

from collections.abc import Sequence
from typing import ClassVar

from .budget import ProgramBudget
from .progress import InterpreterProgress
from .races import Races
from .scoped import Scoped


class RunningLaunch(Scoped):
    """One launch in the interpreter.

    Parameters:
        warps: Its `num_warps`.
        storages: The first and the end address of each argument's storage. With none, no address
            is checked.
        programs: The size of its grid.
    """

    current: ClassVar["RunningLaunch"]

    def __init__(
        self, warps: int = 4, storages: Sequence[tuple[int, int]] = (), programs: int = 1
    ) -> None:
        self.warps, self.storages = warps, storages
        self.races = Races(storages if programs > 1 else ())
        # Whether a libdevice function was given float16 or bfloat16, for which few of them compile.
        self.gave_libdevice_half_precision = False
        # If this is not None, stores outside every tensor are counted here, and not refused.
        self.stray_stores: int | None = None
        # The real grid and the program's index in it, while only chosen programs are being run.
        self.chosen: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        self._tile_addresses: set[int] = set()

    def note_tile(self, address: int) -> None:
        """Count a load or a store that starts at a new address as work done, and as progress.

        A loop that keeps reaching new memory is slow, but not hung.
        """
        if address not in self._tile_addresses:
            self._tile_addresses.add(address)
            ProgramBudget.current.spend_tile()
            InterpreterProgress.current.on_step()


RunningLaunch.current = RunningLaunch()

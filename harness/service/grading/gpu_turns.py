"""Taking turns on a GPU: any number of workers may check on it, or one may time."""

import contextlib
import fcntl
from collections.abc import Iterator

from ...devices.vendors.adapters import Adapter
from ...model.grade import digest
from ...project.config import cache_folder


class GpuTurns:
    """A lock on one GPU for all of this user's graders. Those who wait to time go first."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._held = adapter, fcntl.LOCK_UN
        if adapter.on_gpu:
            properties = adapter.module.get_device_properties(adapter.module.current_device())
            path = cache_folder() / f"gpu-{digest(str(getattr(properties, 'uuid', '')))}"
            path.parent.mkdir(parents=True, exist_ok=True)
            self._gate, self._lock = (path.with_suffix(end).open("a") for end in (".gate", ".lock"))

    def _take(self, mode: int) -> None:
        if not self._adapter.on_gpu or mode == self._held:
            return
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        if mode == fcntl.LOCK_EX:  # the gate stays shut for as long as anyone wants to time
            fcntl.flock(self._gate, fcntl.LOCK_SH)
            fcntl.flock(self._lock, mode)
        elif mode == fcntl.LOCK_SH:
            fcntl.flock(self._gate, fcntl.LOCK_EX)
            fcntl.flock(self._lock, mode)
            fcntl.flock(self._gate, fcntl.LOCK_UN)
        self._held = mode

    @contextlib.contextmanager
    def turn(self, alone: bool = False) -> Iterator[None]:
        before = self._held
        self._take(fcntl.LOCK_EX if alone or before == fcntl.LOCK_EX else fcntl.LOCK_SH)
        try:
            yield
            self._adapter.synchronize()
        finally:
            self._take(before)

    def step_aside(self) -> int:
        """Give up the turn, as during a compile. Return what `resume` needs to take it again."""
        held = self._held
        self._take(fcntl.LOCK_UN)
        return held

    def resume(self, held: int) -> None:
        self._take(held)

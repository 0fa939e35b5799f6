"""Whether a case needs more extra GPU memory than at its baseline.

*Extra* memory is what a call needs beyond its inputs and results. The *baseline* is the earlier
record that each nightly run (a *night*) is compared with.
"""

from ...model.record import Record
from .baseline import LASTING_NIGHTS
from .verdicts import Assessment, CaseVerdict, Night

# A growth must exceed all of these.
_SHARE_OF_BASELINE = 0.1
_SHARE_OF_BYTES_MOVED = 0.01
_LEAST_BYTES = 2**20


def is_markedly_more(more: int, less: int, record: Record) -> bool:
    """Return whether `more` bytes of extra memory exceed `less` by enough to matter in a case."""
    of_case = _SHARE_OF_BYTES_MOVED * (record.bytes_moved or 0)
    return more - less > max(_SHARE_OF_BASELINE * less, of_case, _LEAST_BYTES)


class MemoryTrack:
    """Follows one case's extra memory from night to night.

    The baseline moves down after a saving that comes with a change of the source, or that lasts.
    """

    def __init__(self) -> None:
        self.growth: Assessment | None = None  # while the case needs more than at its baseline
        self._baseline: Record | None = None
        self._last_good: Night | None = None
        self._smaller_nights = 0  # in a row

    def restart(self, record: Record, night: Night) -> None:
        """Make this record the baseline, and forget any growth."""
        self._baseline = None if record.extra_bytes is None else record
        self.growth, self._last_good, self._smaller_nights = None, night, 0

    def step(self, record: Record, confirmation: Record | None, night: Night) -> None:
        """Compare tonight's extra memory with the baseline, and set or clear `growth`.

        `confirmation` is a second measurement, if there was one. A record with no figure for its
        memory changes nothing. If aten's extra memory grew by as much, the verdict is "unsure".
        """
        if (now := record.extra_bytes) is None:
            return
        if (baseline := self._baseline) is None:
            self.restart(record, night)
            return
        before, reason = baseline.extra_bytes or 0, "measured once"
        if confirmation and confirmation.extra_bytes is not None:
            # An autotuner may choose a config with more scratch in one process than in another.
            now, reason = min(now, confirmation.extra_bytes), "measured twice"
        if not is_markedly_more(now, before, record):
            is_smaller = is_markedly_more(before, record.extra_bytes or 0, record)
            self._smaller_nights = self._smaller_nights + 1 if is_smaller else 0
            edited = night.source_hash != (self._last_good or night).source_hash
            if is_smaller and (edited or self._smaller_nights == LASTING_NIGHTS):
                self.restart(record, night)
            self.growth, self._last_good = None, night
            return
        verdict, since = CaseVerdict.MORE_MEMORY, self.growth and self.growth.since
        if record.aten_extra_bytes is not None and baseline.aten_extra_bytes is not None:
            aten_growth = record.aten_extra_bytes - baseline.aten_extra_bytes
            if abs(now - before - aten_growth) < _SHARE_OF_BASELINE * aten_growth:
                verdict, reason = CaseVerdict.UNSURE, "aten's extra memory grew as much"
        self._smaller_nights = 0
        self.growth = Assessment(
            verdict,
            reason,
            since=since or night,
            last_good=self._last_good,
            extra_bytes=(before, now),
        )

"""Taking back the store's report, when it may no longer be true."""

import contextlib
from pathlib import Path

from ...model.faults import Status
from ...model.record import Record
from ...store.folder import Run, taking_turns


def withdraw(store: Path, why: str) -> None:
    if (out := store / "report").is_dir():
        from reports.notice import write_notice  # it imports pandas

        with contextlib.suppress(OSError), taking_turns(out):
            write_notice(out, why)


def withdraw_for(run: Run, record: Record) -> bool:
    """Whether `record`, which `run` has just stored, was a reason."""
    if is_news := record.status in (Status.FAULT, Status.ERROR):
        found = f"{record.status} in {record.op} of {record.impl}"
        withdraw(run.folder.parent, f"Run {run.id} has found a new {found} since this report")
    return is_news

"""Replacing the store's report by a notice, when the report may no longer be true."""

import contextlib
from pathlib import Path

from ...model.faults import Status
from ...model.record import Record
from ...store.folder import Run, locked


def withdraw_report(store: Path, reason: str) -> None:
    """Replace the store's report, if it has one, by a notice that gives `reason`."""
    if (folder := store / "report").is_dir():
        from reports.notice import write_notice  # it imports pandas

        with contextlib.suppress(OSError), locked(folder):
            write_notice(folder, reason)


def withdraw_report_if_failing(run: Run, record: Record) -> bool:
    """Withdraw the report if `record` is a fault or an error, and return whether it is one."""
    if record.status not in (Status.FAULT, Status.ERROR):
        return False
    failure = f"{record.status} in {record.op} of {record.impl}"
    withdraw_report(run.folder.parent, f"Run {run.id} has found a new {failure} since this report")
    return True

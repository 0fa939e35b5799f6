"""`harness known-failures`."""

from pathlib import Path

from reports.verdict import counted

from ..model.errors import HarnessError
from ..model.record import Measure
from ..project.config import load_settings
from ..project.implementations import BASE
from ..runs.planning import known_failures
from ..store.folder import find_run, runs_in, writing_to
from .streams import print_json
from .terminal import say, warn


def write(as_json: bool, run: str | None, out: Path, store: str | None) -> int:
    """Write a run's faults to a known-failures file, and return the exit status."""
    folder = Path(load_settings(store=store).store)
    checks = [
        stored
        for stored in runs_in(folder, [])
        if any(Measure.ACCURACY in measures for measures in stored.header.ops.values())
    ]
    source = find_run(folder, run) if run else next(reversed(checks), None)
    if source is None:
        raise HarnessError(f"{folder} has no {f'run {run}' if run else 'check'}")
    is_partial = not source.complete or source.has_users_cases
    if is_partial:
        warn([f"run {source.id} judged only some cases, so more may fail, and no entry is removed"])
    # The base version of `--against` is not the code whose failures are to be listed.
    records = (record for record in source.records([]) if not record.impl.endswith(BASE))
    earlier = known_failures.read(out) if out.is_file() else []
    entries = known_failures.entries_of(records, earlier, is_partial)
    with writing_to(out):
        known_failures.write(out, entries)
    if as_json:
        file = str(out.resolve())
        print_json({"file": file, "run": source.id, "entries": len(entries), "exit_status": 0})
    else:
        say(f"{counted(len(entries), 'known failure')}, from run {source.id}: {out}")
        say("Give it as --known-failures-file, or under that key of [tool.harness].")
    return 0

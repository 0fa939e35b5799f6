"""`harness known-failures`."""

from pathlib import Path

from ..model.errors import HarnessError
from ..model.record import Measure
from ..project.config import load_settings
from ..project.implementations import BASE
from ..runs.planning import known_failures
from ..store.folder import find_run, runs_in, writing_to
from .reporting import warn
from .streams import print_json
from .terminal import say


def write(as_json: bool, run: str | None, out: Path, store: str | None) -> int:
    folder = Path(load_settings(store=store).store)
    checks = [
        each
        for each in runs_in(folder, [])
        if any(Measure.ACCURACY in own for own in each.header.ops.values())
    ]
    if (found := find_run(folder, run) if run else next(reversed(checks), None)) is None:
        raise HarnessError(f"{folder} has no {f'run {run}' if run else 'check'}")
    if not found.complete or found.settings.failed:
        warn([f"run {found.id} did not judge all its cases, so more may fail"])
    records = (record for record in found.records([]) if not record["impl"].endswith(BASE))
    entries = known_failures.entries_of(records, known_failures.read(out) if out.is_file() else ())
    with writing_to(out):
        known_failures.write(out, entries)
    if as_json:
        print_json(
            {"file": str(out.resolve()), "run": found.id, "entries": len(entries), "exit_status": 0}
        )
    else:
        say(f"{len(entries):,} known failures, from run {found.id}: {out}")
        say("Give it as --known-failures-file, or under that key of [tool.harness].")
    return 0

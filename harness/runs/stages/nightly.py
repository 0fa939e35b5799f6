"""What `nightly` and `--against` add to a run: a history, and a second timing of each suspect.

A *suspect* is a case whose time or memory seems to have changed. A case *gates* if it makes the run
fail.
"""

from pathlib import Path

from ...model.errors import HarnessError
from ...model.record import Measure
from ...store.folder import Run
from ..executing.job import Job
from ..planning.plan import Progress
from ..regression import reviews
from .sweep import Sweep


def _is_undamaged(run: Run) -> bool:
    _, damage = run.read([])
    return not damage


def prepare_from_history(job: Job, progress: Progress) -> None:
    """Enforce `--require-history`, and add the cases that gated last night to the plan.

    This comes before anything is stored, so that a refused run does not become a history itself.
    """
    settings, store = job.plan.settings, Path(job.plan.settings.store)
    runs = reviews.nightly_runs(store, [])
    if not runs and not settings.require_history:
        return
    # This is the run as it would begin now, without anything being written.
    tonight = job.journal.preview()
    for name in job.plan.names_under_test:
        earlier = reviews.nights_before(runs, tonight, name)
        last = next(filter(_is_undamaged, reversed(earlier)), None)
        if last is None and settings.require_history:
            raise HarnessError(
                f"--require-history: {store} has no nightly run of {name} on "
                f"{tonight.header.device}. Was the store lost?"
            )
        if last and not settings.has_users_cases:
            # `latest` has each case of the night `last`: its record, its assessment, and whether it
            # gates.
            for record, _, gates in reviews.nightly_series(runs, last, name, []).latest:
                if gates:
                    job.plan.cases_to_rerun[record.measure].append(record.to_case())


def confirm_suspects(job: Job, progress: Progress) -> None:
    """Time the suspects a second time, in a new process."""
    if not job.executor.on_gpu:
        return
    run = job.journal.run
    if job.plan.settings.against:
        all_series = [reviews.against_series(run, [])]
    else:
        runs = reviews.nightly_runs(Path(job.plan.settings.store), [])
        names = (impl.name for impl in job.plan.implementations)
        all_series = [reviews.nightly_series(runs, run, name, []) for name in names]
    suspects = (record.to_case() for series in all_series for record in series.suspects())
    if cases := list(dict.fromkeys(suspects)):
        with Sweep(job, Measure.CONFIRMATION) as sweep:
            sweep.time_all(cases, progress("measure the suspects again", len(cases)))

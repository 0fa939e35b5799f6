"""What `nightly` and `--against` add to a run: a history, and a second look at each suspect."""

from pathlib import Path

from ..errors import HarnessError
from ..model.case import Case
from ..model.record import CONFIRMATION
from ..regression import reviews
from .job import Job, Progress
from .sweep import Sweep


def require_history(job: Job, progress: Progress) -> None:
    """Before any work, and before tonight's run could become a history itself."""
    store, tonight = Path(job.plan.settings.store), job.journal.preview()
    runs = reviews.nightly_runs(store, [])
    for each in job.plan.implementations:
        if not any(run.records([]) for run in reviews.nights_before(runs, tonight, each.name)):
            raise HarnessError(
                f"--require-history: {store} has no nightly run of {each.name} on "
                f"{tonight.header.device}. Was the store lost?"
            )


def confirm(job: Job, progress: Progress) -> None:
    """Time each case that seems to have changed again, in a new process."""
    if not job.executor.on_card:
        return
    run = job.journal.run
    if job.plan.settings.against:
        all_series = [reviews.head_and_base(run, [])]
    else:
        runs = reviews.nightly_runs(Path(job.plan.settings.store), [])
        all_series = [reviews.follow(runs, run, each.name, []) for each in job.plan.implementations]
    suspects = [record for series in all_series for record in series.suspects()]
    if cases := list(dict.fromkeys(Case.from_json(record["case"]) for record in suspects)):
        with Sweep(job, CONFIRMATION) as sweep:
            sweep.time_all(cases, progress("measure the suspects again", len(cases)))

"""What `nightly` and `--against` add to a run: a history, and a second look at each suspect."""

from pathlib import Path

from ...model.case import Case
from ...model.errors import HarnessError
from ...model.record import Measure
from ..executing.job import Job
from ..planning.plan import Progress
from ..regression import reviews
from .sweep import Sweep


def look_back(job: Job, progress: Progress) -> None:
    """Before tonight's run could become a history itself. What still fails is tried again."""
    settings, store = job.plan.settings, Path(job.plan.settings.store)
    if not (runs := reviews.nightly_runs(store, [])) and not settings.require_history:
        return
    tonight = job.journal.preview()
    for name in job.plan.subjects:
        earlier = reviews.nights_before(runs, tonight, name)
        last = next((run for run in earlier[::-1] if not run.read([])[1]), None)
        if last is None and settings.require_history:
            raise HarnessError(
                f"--require-history: {store} has no nightly run of {name} on "
                f"{tonight.header.device}. Was the store lost?"
            )
        if last and not settings.own_cases:
            failing = (
                each.record for each in reviews.follow(runs, last, name, []).last if each.gates
            )
            for record in failing:
                job.plan.again[record["measure"]].append(Case.from_json(record["case"]))


def confirm(job: Job, progress: Progress) -> None:
    """Time each case that seems to have changed again, in a new process."""
    if not job.executor.on_gpu:
        return
    run = job.journal.run
    if job.plan.settings.against:
        all_series = [reviews.head_and_base(run, [])]
    else:
        runs = reviews.nightly_runs(Path(job.plan.settings.store), [])
        all_series = [reviews.follow(runs, run, each.name, []) for each in job.plan.implementations]
    suspects = [record for series in all_series for record in series.suspects()]
    if cases := list(dict.fromkeys(Case.from_json(record["case"]) for record in suspects)):
        with Sweep(job, Measure.CONFIRMATION) as sweep:
            sweep.time_all(cases, progress("measure the suspects again", len(cases)))

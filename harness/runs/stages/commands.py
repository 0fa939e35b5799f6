"""The stages of each command that stores a run, and carrying them out on each kind of device.

A *stage* is one step of a command, such as the check or the timing. It works on a *job*, which
holds the command's cases, its workers and its stored run. A *site* is where the workers run: this
machine, or the nodes of a Ray cluster that have one model of device.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...model.errors import HarnessError
from ...model.header import Finding
from ...model.settings import Settings
from ...store.folder import Run, captured_folder
from ...workers.fleet.machine import Site
from ..executing.job import Job, open_job
from ..explaining.explain import add_unshrunk_findings
from ..planning.plan import Plan, Progress
from ..results.verdict import RunVerdict
from .check import check
from .sweep import bench

Stage = Callable[[Job, Progress], None]

STAGES: dict[str, tuple[Stage, ...]] = {
    "check": (check,),
    "bench": (bench,),
    "run": (check, bench),
    "nightly": (check, bench),
}


class Interrupted(KeyboardInterrupt):
    """The user has interrupted a job whose run is already in the store."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.so_far: dict[str, object] = {}  # what `--json` prints beside the error


def stages_of(command: str, settings: Settings) -> list[Stage]:
    """Return the command's stages, with those that `nightly` and `--against` add to them."""
    if command != "nightly" and not settings.against:
        return list(STAGES[command])
    from . import nightly  # it imports pandas, which a plain check does without

    first = [nightly.prepare_from_history] if command == "nightly" else []
    return [*first, *STAGES[command], nightly.confirm_suspects]


def _sites(settings: Settings) -> contextlib.AbstractContextManager[Sequence[Site | None]]:
    """Return a context that gives the cluster's sites, or `[None]` for this machine alone."""
    if not settings.ray:
        return contextlib.nullcontext([None])
    folder = captured_folder(Path(settings.store), settings.cases)
    if folder and not settings.share_tensors:
        raise HarnessError(
            f"the tensors in {folder} may be private, and --ray would send them to the cluster. "
            "To allow that, add --share-tensors"
        )
    from ...workers.fleet import cluster

    return cluster.connected(settings)


def carry_out(
    command: str,
    settings: Settings,
    stages: Sequence[Stage],
    progress: Progress,
    resumed: Run | None,
    announce: Callable[[Finding], None] = lambda finding: None,
) -> Iterator[tuple[Job, RunVerdict]]:
    """Run the stages on each kind of device, and yield each finished job with its verdict.

    `resumed` is an unfinished run to continue. `announce` is called with each early report of a
    bug, while the check goes on.
    """
    with _sites(settings) as sites:
        if resumed:  # of a cluster's kinds of device, only the run's own
            device = (resumed.vendor, resumed.header.device)
            sites = [site for site in sites if getattr(site, "kind", device) == device] or sites[:1]
        for site in sites:
            with open_job(Plan(settings, progress=progress), command, site, resumed) as job:
                job = dataclasses.replace(job, announce=announce)
                try:
                    for stage in stages:
                        stage(job, progress)
                except KeyboardInterrupt:
                    if job.journal.started:
                        add_unshrunk_findings(job)
                        raise Interrupted(job.journal.run) from None
                    raise
                verdict = job.finish()
            yield job, verdict

"""The commands that run an implementation and store a run.

A job makes one run on one kind of device, in stages such as checking and timing.
"""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from reports.verdict import worst_status

from ..devices.triton_internals.building import ascend
from ..model.errors import HarnessError
from ..model.settings import DEFAULT_IMPL, Settings
from ..project.config import load_settings, stored_settings
from ..project.implementations import resolve
from ..runs.stages.commands import STAGES, Interrupted, Stage, carry_out, stages_of
from ..runs.stages.compile import compile_all
from ..store.folder import Run, captured_folder, find_run, runs_in
from . import findings
from .streams import print_json
from .summary import JobSummary
from .summary_text import show_summary
from .terminal import progress_bars, say


def run_jobs(
    command: str, settings: Settings, stages: Sequence[Stage], resumed: Run | None = None
) -> list[JobSummary]:
    """Run the stages with progress bars, and return a summary for each kind of device."""
    try:
        with progress_bars() as bars:
            jobs = carry_out(command, settings, stages, bars, resumed, findings.announce)
            return [JobSummary(job, verdict) for job, verdict in jobs]
    except Interrupted as interrupted:
        note_findings_so_far(interrupted)
        raise


def note_findings_so_far(interrupted: Interrupted) -> None:
    """Print the findings of an interrupted run, and keep them for `--json`."""
    run = interrupted.run
    found = findings.findings_of(run)
    faults = msgspec.to_builtins(found)
    interrupted.so_far = {"run": run.id, "folder": str(run.folder), "faults": faults}
    findings.show(found)


def conclude(summaries: Sequence[JobSummary], as_json: bool, **more_json: Any) -> int:
    """Write the report if the command has one, print the results, and return the exit status.

    If the report has reviews, which compare these runs with earlier nights or with a base version,
    the reviews decide the status.
    """
    runs = [summary.run for summary in summaries]
    command, settings = runs[0].header.command, runs[0].settings
    all_findings = [finding for summary in summaries for finding in summary.findings]
    status = worst_status(summary.exit_status for summary in summaries)
    report = None
    if command in ("run", "nightly") or settings.against:
        from .reporting import show_verdicts, write_report  # it imports pandas

        report = write_report(runs[0].folder.parent, None, runs)
        if report["reviews"]:
            status = worst_status(review["status"] for review in report["reviews"])
    if settings.annotate:
        for finding in all_findings:
            print(findings.annotation(finding))
    if as_json:
        answer = {**summaries[0].to_json(), **more_json, "exit_status": status}
        if settings.ray:  # a cluster gives a run for each kind of device
            answer["runs"] = [summary.to_json() for summary in summaries]
            answer["faults"] = msgspec.to_builtins(all_findings)
        if report:
            answer |= {k: report[k] for k in ("report", "markdown", "junit", "reviews", "verdicts")}
        print_json(answer)
        return status
    for summary in summaries:
        show_summary(summary)
    if report:
        show_verdicts(report, include_passing=False)
    return status


def _start(command: str, as_json: bool, **flags: Any) -> int:
    """Carry out `run`, `check` or `bench` with these flags, and return the exit status."""
    settings = load_settings(**flags)
    if flags["impl"] == [DEFAULT_IMPL] and captured_folder(Path(settings.store), settings.cases):
        # For captured calls the default is aten, so the built-in kernels go by their path.
        settings = msgspec.structs.replace(settings, impl=(resolve([DEFAULT_IMPL])[0].path,))
    return conclude(run_jobs(command, settings, stages_of(command, settings)), as_json)


run = functools.partial(_start, "run")
check = functools.partial(_start, "check")
bench = functools.partial(_start, "bench")


def resume(as_json: bool, run: str | None, store: str | None, jobs: int | None) -> int:
    """Continue the named run, or the latest unfinished one, and return the exit status."""
    folder = Path(load_settings(store=store).store)
    unfinished = [r for r in runs_in(folder, []) if not r.complete and r.header.command in STAGES]
    # `header.program` marks a run of `harness check -- COMMAND`, which cannot be resumed.
    unfinished = [r for r in unfinished if not r.header.program]
    resumed = find_run(folder, run) if run else next(reversed(unfinished), None)
    if resumed is None:
        raise HarnessError(f"{folder} has no {f'run {run}' if run else 'unfinished run'}")
    command, stored = resumed.header.command, resumed.header.settings
    if resumed.header.program:
        raise HarnessError(f"{resumed.id} cannot be resumed: check its program again")
    if resumed.complete or command not in STAGES or not stored:
        why = "it is complete" if resumed.complete else f"only {', '.join(STAGES)} can be"
        raise HarnessError(f"{resumed.id} cannot be resumed: {why}")
    resumed = Run(resumed.folder.resolve(), resumed.header)
    with contextlib.suppress(OSError):  # its paths are relative to where it began
        os.chdir(resumed.header.cwd or ".")
    settings = stored_settings(stored, store=str(resumed.folder.parent), jobs=jobs)
    return conclude(run_jobs(command, settings, stages_of(command, settings), resumed), as_json)


def compile_(as_json: bool, arch: list[str] | None, setup: bool, **flags: Any) -> int:
    """Compile the kernels without running them, or install Ascend's compiler if `setup`."""
    if not setup:
        settings = msgspec.structs.replace(load_settings(**flags), ray="", devices="", against="")
        stage = functools.partial(compile_all, arch or ())
        return conclude(run_jobs("compile", settings, [stage]), as_json)
    if flags["vendor"] != "ascend":
        raise HarnessError("only ascend needs --setup: Triton's wheel has the other compilers")
    folder = ascend.set_up()
    if as_json:
        print_json({"compiler": str(folder), "exit_status": 0})
    else:
        say(f"Huawei's compiler is in {folder}")
    return 0

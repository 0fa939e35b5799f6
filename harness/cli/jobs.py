"""The commands that run an implementation and store a run."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from reports.verdict import gravest

from ..devices.triton_internals.building import ascend
from ..model.errors import HarnessError
from ..model.settings import Settings
from ..project.config import load_settings, stored_settings
from ..runs.stages.commands import STAGES, Interrupted, Stage, carry_out, stages_of
from ..runs.stages.compile import compile_all
from ..store.folder import Run, find_run, runs_in
from . import findings, summary
from .streams import print_json
from .terminal import progress_bars, say


def carried_out(
    command: str, settings: Settings, stages: Sequence[Stage], resumed: Run | None = None
) -> tuple[list[dict[str, Any]], list[Run]]:
    """An answer and a run for each kind of device."""
    answers, runs = [], []
    try:
        with progress_bars() as bars:
            for job, status in carry_out(
                command, settings, stages, bars, resumed, findings.announce
            ):
                answers.append({**summary.describe(job), "exit_status": status})
                runs.append(job.journal.run)
    except Interrupted as stop:
        faults = [findings.described(each, stop.run) for each in stop.run.header.findings]
        stop.so_far = {"run": stop.run.id, "folder": str(stop.run.folder), "faults": faults}
        findings.show(faults)
        raise
    return answers, runs


def conclude(
    answers: Sequence[dict[str, Any]], runs: Sequence[Run], as_json: bool, **more: Any
) -> int:
    """Write the report if the command has one, print the answer, and give the exit status."""
    command, settings = runs[0].header.command, runs[0].settings
    answer = {**answers[0], **more, "exit_status": gravest(a["exit_status"] for a in answers)}
    if settings.ray:
        answer |= {"runs": answers, "faults": [f for each in answers for f in each["faults"]]}
    if command in ("run", "nightly") or settings.against:
        from .reporting import show_verdicts, write_report

        written = write_report(runs[0].folder.parent, None, runs)
        answer |= {n: written[n] for n in ("report", "markdown", "junit", "reviews", "verdicts")}
        if answer["reviews"]:
            answer["exit_status"] = gravest(review["status"] for review in answer["reviews"])
    for line in findings.annotations(answer["faults"]) if settings.annotate else ():
        print(line)
    if as_json:
        print_json(answer)
        return answer["exit_status"]
    for each in answers:
        summary.show(each)
    if "report" in answer:
        show_verdicts(answer, good_too=False)
    return answer["exit_status"]


def _job(
    command: str,
    settings: Settings,
    stages: Sequence[Stage],
    as_json: bool,
    resumed: Run | None = None,
) -> int:
    return conclude(*carried_out(command, settings, stages, resumed), as_json)


def _start(command: str, as_json: bool, **flags: Any) -> int:
    settings = load_settings(**flags)
    return _job(command, settings, stages_of(command, settings), as_json)


run, check, bench = (functools.partial(_start, command) for command in ("run", "check", "bench"))


def resume(as_json: bool, run: str | None, store: str | None, jobs: int | None) -> int:
    folder = Path(load_settings(store=store).store)
    unfinished = [r for r in runs_in(folder, []) if not r.complete and r.header.command in STAGES]
    found = find_run(folder, run) if run else next(reversed(unfinished), None)
    if found is None:
        raise HarnessError(f"{folder} has no {f'run {run}' if run else 'unfinished run'}")
    command, stored = found.header.command, found.header.settings
    if found.complete or command not in STAGES or not stored:
        why = "it is complete" if found.complete else f"only {', '.join(STAGES)} can be"
        raise HarnessError(f"{found.id} cannot be resumed: {why}")
    found = Run(found.folder.resolve(), found.header)
    with contextlib.suppress(OSError):  # its paths are relative to where it began
        os.chdir(found.header.cwd or ".")
    settings = stored_settings(stored, store=str(found.folder.parent), jobs=jobs)
    return _job(command, settings, stages_of(command, settings), as_json, found)


def compile_(as_json: bool, arch: list[str] | None, setup: bool, **flags: Any) -> int:
    if not setup:
        settings = msgspec.structs.replace(load_settings(**flags), ray="", devices="", against="")
        return _job("compile", settings, [functools.partial(compile_all, arch or ())], as_json)
    if flags["vendor"] != "ascend":
        raise HarnessError("only ascend needs --setup: Triton's wheel has the other compilers")
    folder = ascend.set_up()
    if as_json:
        print_json({"compiler": str(folder), "exit_status": 0})
    else:
        say(f"Huawei's compiler is in {folder}")
    return 0

"""The commands that run an implementation and store a run."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..config import load_settings, stored_settings
from ..errors import HarnessError
from ..model.settings import Settings
from ..runner.compile import compile_all
from ..runner.stages import STAGES, Stage, carry_out, stages_of
from ..store import Run, find_run, runs_in
from ..triton_internals.building import ascend
from . import summary
from .terminal import print_json, progress_bars, say


def _job(
    command: str,
    settings: Settings,
    stages: Sequence[Stage],
    as_json: bool,
    resumed: Run | None = None,
) -> int:
    answers, runs = [], []
    with progress_bars() as bars:
        for job, status in carry_out(command, settings, stages, bars, resumed):
            answers.append({**summary.describe(job), "exit_status": status})
            runs.append(job.journal.run)
    answer = {**answers[0], "exit_status": _gravest([each["exit_status"] for each in answers])}
    if settings.ray:
        answer |= {"runs": answers, "faults": [f for each in answers for f in each["faults"]]}
    if command in ("run", "nightly") or settings.against:
        from .reporting import write_report

        written = write_report(Path(settings.store), None, runs)
        answer |= {name: written[name] for name in ("report", "markdown", "junit", "reviews")}
        statuses = [0 if run.complete else 2 for run in runs]
        statuses += [2 for each in answers if each["nothing_compared"]]
        statuses += [1 for review in answer["reviews"] if review["failing"]]
        if not settings.against:
            statuses.append(answer["exit_status"])
        answer["exit_status"] = _gravest(statuses)
    if as_json:
        print_json(answer)
    else:
        _show(answers, answer)
    return answer["exit_status"]


def _gravest(statuses: Sequence[int]) -> int:
    return 1 if 1 in statuses else max(statuses)


def _show(runs: Sequence[dict[str, Any]], answer: dict[str, Any]) -> None:
    for each in runs:
        summary.show(each)
    if "report" in answer:
        from .reporting import show_review

        for review in answer["reviews"]:
            show_review(review)
        say(f"report: {answer['report']}", "bold")


def _start(command: str, as_json: bool, **flags: Any) -> int:
    settings = load_settings(**flags)
    return _job(command, settings, stages_of(command, settings), as_json)


run, check, bench = (functools.partial(_start, command) for command in ("run", "check", "bench"))


def nightly(as_json: bool, **flags: Any) -> int:
    from .reporting import report_withdrawn

    settings = load_settings({"profile": "long", "against": ""}, **flags)
    with report_withdrawn(Path(settings.store)):
        return _job("nightly", settings, stages_of("nightly", settings), as_json)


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

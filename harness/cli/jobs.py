"""The commands that run an implementation and store a run."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..compiling import ascend
from ..config import Settings, load_settings, stored_settings
from ..errors import HarnessError
from ..fleet.machine import Site
from ..runner import sweep
from ..runner.compile import compile_all
from ..session import Progress, Session
from ..store import Run, find_run, runs_in
from . import summary
from .terminal import print_json, progress_bars, say

Stage = Callable[[Session, Progress], None]

_STAGES: dict[str, tuple[Stage, ...]] = {
    "check": (Session.check,),
    "bench": (sweep.bench,),
    "run": (Session.check, sweep.bench),
    "nightly": (Session.check, sweep.bench),
}


def _stages(command: str, settings: Settings) -> list[Stage]:
    if command != "nightly" and not settings.against:
        return list(_STAGES[command])

    from ..runner import nightly as stages

    first = [stages.require_history] * (command == "nightly" and settings.require_history)
    return [*first, *_STAGES[command], stages.confirm]


def _sites(settings: Settings) -> contextlib.AbstractContextManager[Sequence[Site | None]]:
    if not settings.ray:
        return contextlib.nullcontext([None])
    from ..fleet import cluster

    return cluster.connected(settings)


def _job(
    command: str,
    settings: Settings,
    stages: Sequence[Stage],
    as_json: bool,
    resumed: Run | None = None,
) -> int:
    answers, runs = [], []
    with _sites(settings) as sites, progress_bars() as bars:
        if resumed:  # of a cluster's kinds of device, only the run's own
            kind = (resumed.vendor, resumed.header.get("device"))
            own = [site for site in sites if getattr(site, "kind", kind) == kind]
            sites = own or sites[:1]
        for site in sites:
            with Session(settings, command, site, resumed) as session:
                for stage in stages:
                    stage(session, bars)
                status = session.finish()
            answers.append({**summary.describe(session), "exit_status": status})
            runs.append(session.writer.run)
    answer = {**answers[0], "exit_status": _gravest([each["exit_status"] for each in answers])}
    if settings.ray:
        answer |= {"runs": answers, "faults": [f for each in answers for f in each["faults"]]}
    if command in ("run", "nightly") or settings.against:
        from .reporting import write_report

        written = write_report(Path(settings.store), None, runs)
        answer |= {name: written[name] for name in ("report", "markdown", "junit", "reviews")}
        statuses = [0 if run.complete else 2 for run in runs]
        statuses += [1 for review in answer["reviews"] if review["failing"]]
        answer["exit_status"] = _gravest(
            statuses + [answer["exit_status"]] * (not settings.against)
        )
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
    return _job(command, settings, _stages(command, settings), as_json)


run, check, bench = (functools.partial(_start, command) for command in ("run", "check", "bench"))


def nightly(as_json: bool, **flags: Any) -> int:
    from .reporting import report_withdrawn

    settings = load_settings({"profile": "long", "against": ""}, **flags)
    with report_withdrawn(Path(settings.store)):
        return _job("nightly", settings, _stages("nightly", settings), as_json)


def resume(as_json: bool, run: str | None, store: str | None, jobs: int | None) -> int:
    folder = Path(load_settings(store=store).store)
    unfinished = [
        r for r in runs_in(folder, []) if not r.complete and r.header.get("command") in _STAGES
    ]
    found = find_run(folder, run) if run else next(reversed(unfinished), None)
    if found is None:
        raise HarnessError(f"{folder} has no {f'run {run}' if run else 'unfinished run'}")
    command, stored = found.header.get("command", ""), found.header.get("settings")
    if found.complete or command not in _STAGES or not stored:
        why = "it is complete" if found.complete else f"only {', '.join(_STAGES)} can be"
        raise HarnessError(f"{found.id} cannot be resumed: {why}")
    found = Run(found.folder.resolve(), found.header)
    with contextlib.suppress(OSError):  # its paths are relative to where it began
        os.chdir(found.header.get("cwd", "."))
    settings = stored_settings(stored, store=str(found.folder.parent), jobs=jobs)
    return _job(command, settings, _stages(command, settings), as_json, found)


def compile_(as_json: bool, arch: list[str] | None, setup: bool, **flags: Any) -> int:
    if not setup:
        settings = dataclasses.replace(load_settings(**flags), ray="", devices="", against="")
        return _job("compile", settings, [functools.partial(compile_all, arch or ())], as_json)
    if flags["vendor"] != "ascend":
        raise HarnessError("only ascend needs --setup: Triton's wheel has the other compilers")
    folder = ascend.set_up()
    if as_json:
        print_json({"compiler": str(folder), "exit_status": 0})
    else:
        say(f"Huawei's compiler is in {folder}")
    return 0

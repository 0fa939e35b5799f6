"""`harness bisect`: find the commit behind each regression of the last nightly run.

A `Culprit` is a commit with the cases that it made wrong or slower; its `commit` is None if the
search found none.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from reports.review import culprit_line

from ..model.errors import HarnessError
from ..model.settings import Settings
from ..project.config import load_settings
from ..project.implementations import name_of
from ..runs.regression import reviews
from ..runs.regression.culprits import Culprit, save
from ..runs.stages.bisect import Bisection
from ..store.folder import Run
from .reporting import write_report
from .streams import print_json
from .terminal import SHOWN_ROWS, progress_bars, say, warn


def _find_and_save(bisection: Bisection, run: Run) -> list[Culprit]:
    """Search the commits, and store the culprits with the nightly run."""
    with progress_bars() as bars:
        culprits = bisection.culprits(bars)
    save(run, culprits)
    return culprits


def _show(culprits: Sequence[Culprit]) -> None:
    """Print each commit that was found, with the first few cases that it made wrong or slower."""
    for culprit in culprits:
        say(culprit_line(msgspec.to_builtins(culprit)), "bold")
        for case in culprit.cases[:SHOWN_ROWS]:
            say(f"  {case}")
        if (more := len(culprit.cases) - SHOWN_ROWS) > 0:
            say(f"  and {more} more, on the page")


def bisect_after_night(runs: Sequence[Run], as_json: bool) -> list[Culprit]:
    """Return the culprits for `nightly --bisect`, and print them unless `as_json`.

    If the search fails, that is only a warning, so that the nightly run keeps its verdict.
    """
    culprits = []
    for run, impl in reviews.last_nights(runs):
        bisection = Bisection(run, impl, Settings(jobs=run.settings.jobs))
        if not bisection.regressions:
            continue
        try:
            culprits += _find_and_save(bisection, run)
        except HarnessError as error:
            warn([f"cannot bisect: {error}"])
            without_commits = bisection.without_commits(str(error))
            save(run, without_commits)
            culprits += without_commits
    if not as_json:
        _show(culprits)
    return culprits


def bisect(as_json: bool, impl: str | None, vendor: str | None, **flags: Any) -> int:
    """Find the commits behind the last nightly run's regressions, and return the exit status.

    The status is 0 if there is nothing to bisect, 1 if every regression has its commit, and 2 if a
    search failed or found no commit.
    """
    settings = load_settings(**flags)
    store = Path(settings.store)
    last_runs = [
        (run, name)
        for run, name in reviews.last_nights(reviews.nightly_runs(store, []))
        if vendor in (None, run.vendor) and (impl is None or name in (impl, name_of(impl)))
    ]
    if not last_runs:
        raise HarnessError(f"{store} has no such nightly run; `harness nightly` makes one")
    culprits: list[Culprit] = []
    errors = []
    for run, name in last_runs:
        if (bisection := Bisection(run, name, settings)).regressions:
            try:
                culprits += _find_and_save(bisection, run)
            except HarnessError as error:
                errors.append(f"cannot bisect {name}: {error}")
    if errors and not culprits:
        raise HarnessError("; ".join(errors))
    warn(errors)
    with_commit = [culprit for culprit in culprits if culprit.commit]
    without_commit = [culprit for culprit in culprits if not culprit.commit]
    status = 1 if with_commit else 0
    if errors or without_commit:
        status = 2
    page = write_report(store, None)["report"] if culprits else None
    if as_json:
        lists = msgspec.to_builtins({"culprits": with_commit, "not_found": without_commit})
        print_json({**lists, "report": page, "exit_status": status})
    else:
        _show(culprits)
        say(f"report: {page}" if page else "No case became wrong or slower: nothing to bisect.")
    return status

"""`harness bisect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from reports.review import culprit_line

from ..model.errors import HarnessError
from ..model.settings import Settings
from ..project.config import load_settings
from ..project.implementations import name_of
from ..runs.regression import culprits, reviews
from ..runs.regression.culprits import Culprit
from ..runs.stages.bisect import Bisection
from ..store.folder import Run
from .reporting import SHOWN_ROWS, warn, write_report
from .streams import print_json
from .terminal import progress_bars, say


def _find(bisection: Bisection, run: Run) -> list[Culprit]:
    with progress_bars() as bars:
        found = bisection.culprits(bars)
    culprits.keep(run, found)
    return found


def _show(found: Sequence[dict[str, Any]]) -> None:
    for culprit in found:
        say(culprit_line(culprit), "bold")
        for case in culprit["cases"][:SHOWN_ROWS]:
            say(f"  {case}")
        if (more := len(culprit["cases"]) - SHOWN_ROWS) > 0:
            say(f"  and {more} more, on the page")


def after_night(runs: Sequence[Run], as_json: bool) -> list[dict[str, Any]]:
    """A night's verdict stands, whether or not its commits can be found."""
    found = []
    for run, impl in reviews.last_nights(runs):
        if (bisection := Bisection(run, impl, Settings(jobs=run.settings.jobs))).changes:
            try:
                found += _find(bisection, run)
            except HarnessError as error:
                warn([f"cannot bisect: {error}"])
                culprits.keep(run, unfound := bisection.refused(str(error)))
                found += unfound
    if not as_json:
        _show(msgspec.to_builtins(found))
    return msgspec.to_builtins(found)


def bisect(as_json: bool, impl: str | None, vendor: str | None, **flags: Any) -> int:
    settings = load_settings(**flags)
    store = Path(settings.store)
    nights = [
        (run, name)
        for run, name in reviews.last_nights(reviews.nightly_runs(store, []))
        if vendor in (None, run.vendor) and (impl is None or name in (impl, name_of(impl)))
    ]
    if not nights:
        raise HarnessError(f"{store} has no such nightly run; `harness nightly` makes one")
    found, refusals = list[Culprit](), list[str]()
    for run, name in nights:
        if (bisection := Bisection(run, name, settings)).changes:
            try:
                found += _find(bisection, run)
            except HarnessError as error:
                refusals.append(f"cannot bisect {name}: {error}")
    if refusals and not found:
        raise HarnessError("; ".join(refusals))
    warn(refusals)
    named = [each for each in found if each.commit]
    status = 2 if refusals or len(named) < len(found) else 1 if named else 0
    page = write_report(store, None)["report"] if found else None
    if as_json:
        unfound = [each for each in found if not each.commit]
        lists = msgspec.to_builtins({"culprits": named, "not_found": unfound})
        print_json({**lists, "report": page, "exit_status": status})
    else:
        _show(msgspec.to_builtins(found))
        say(f"report: {page}" if found else "No case became wrong or slower: nothing to bisect.")
    return status

"""The commands that work on stored results: `report`, `accept` and `import`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reports.review import Review, times_of
from reports.verdict import gravest

from ..model.errors import HarnessError
from ..project.config import load_settings
from ..project.implementations import name_of
from ..runs.regression import reviews
from ..runs.regression.times import SLOWER, UNSURE
from ..runs.regression.track import ERROR_GROWN, MISSING
from ..runs.results import flaggems
from ..runs.results.sides import vendor_sides
from ..store.folder import Run, taking_turns, writing_to
from .streams import print_json
from .terminal import say

SHOWN_ROWS = 10


def warn(warnings: Sequence[str]) -> None:
    for warning in dict.fromkeys(warnings):
        print(f"harness: warning: {warning}", file=sys.stderr)


def write_report(store: Path, out: Path | None, own: Sequence[Run] = ()) -> dict[str, Any]:
    """If the command has made the runs in `own`, the answer's `reviews` are those of them."""
    from reports import index

    warnings: list[str] = []
    sides, untold = vendor_sides(store, warnings), reviews.untold(store)
    found = list(reviews.reviews_in(store, warnings, own))
    warnings = list(dict.fromkeys(warnings))
    warn(warnings)
    if not sides:
        raise HarnessError(f"{store} holds no run; make one with `harness run`")
    out = (out or store / "report").resolve()
    with writing_to(out), taking_turns(out):
        page, others = index.write_report(sides, found, out, untold, warnings)
    ids = {run.id for run in own}
    return {
        "report": str(page),
        "markdown": str(out / "summary.md"),
        "junit": str(out / "junit.xml"),
        "vendors": list(dict.fromkeys(side.label for side in sides)),
        "reviews": [described(review) for review in found if not own or review.run in ids],
        "other_verdicts": list(map(str, others)),
        "verdicts": [
            {"verdict": str(verdict), "status": verdict.status}
            for verdict in [*(review.verdict for review in found), *others]
        ],
        "warnings": warnings,
    }


def described(review: Review) -> dict[str, Any]:
    return {
        **{name: getattr(review, name) for name in ("impl", "earlier_runs", "version_changes")},
        **{"headline": str(review.verdict), "status": review.verdict.status},
        **{"failing": len(review.failing), "counts": review.counts, "changes": review.changed},
    }


def show_review(review: dict[str, Any]) -> None:
    """`review` is as `described`."""
    say(f"\n{review['headline']}", "bold red" if review["status"] else "bold green")
    for row in review["changes"][:SHOWN_ROWS]:
        details = "; ".join(filter(None, [times_of(row), row["with"], row["reason"]]))
        say(f"  {row['verdict']}: {row['case_id']}" + (f" ({details})" if details else ""))
    if (more := len(review["changes"]) - SHOWN_ROWS) > 0:
        say(f"  and {more} more, on the page")
    say(", ".join(f"{count:,} {verdict}" for verdict, count in review["counts"].items()))


def show_verdicts(answer: dict[str, Any], good_too: bool) -> None:
    """`answer` is as `write_report` gives it."""
    for review in answer["reviews"]:
        show_review(review)
    shown = {review["headline"] for review in answer["reviews"]}
    for each in answer["verdicts"]:
        if each["verdict"] not in shown and (each["status"] or good_too):
            lead = "" if good_too else "In the report too: "
            say(lead + each["verdict"], "bold red" if each["status"] else "bold green")
    say(f"report: {answer['report']}", "bold")


def report(as_json: bool, store: str | None, out: Path | None, gate: bool) -> int:
    answer = write_report(Path(load_settings(store=store).store), out)
    status = gravest(each["status"] for each in answer["verdicts"]) if gate else 0
    if as_json:
        print_json({**answer, "exit_status": status})
    else:
        show_verdicts(answer, good_too=True)
    return status


def import_(as_json: bool, file: Path, vendor: str | None, impl: str, store: str | None) -> int:
    writer = flaggems.import_file(file, Path(load_settings(store=store).store), vendor, impl)
    run = writer.run
    flagged = [{"case_id": r.case_id, "flags": list(r.flags)} for r in writer.records if r.flags]
    if as_json:
        facts = {
            "run": run.id,
            "folder": str(run.folder),
            "vendor": run.vendor,
            "evidence": "imported",
        }
        print_json({**facts, "records": len(writer.records), "flagged": flagged, "exit_status": 0})
        return 0
    say(f"imported {len(writer.records)} results of {impl} on {run.vendor}")
    say("\n".join(run.header.notes))
    for entry in flagged[:SHOWN_ROWS]:
        say(f"flagged {', '.join(entry['flags'])}: {entry['case_id']}", "yellow")
    if len(flagged) > SHOWN_ROWS:
        say(f"and {len(flagged) - SHOWN_ROWS} more; --json lists them", "yellow")
    say(f"run: {run.folder}")
    return 0


def accept(
    as_json: bool, reason: str, impl: str | None, case: list[str] | None, **flags: Any
) -> int:
    settings = load_settings(**flags)
    runs, accepted = reviews.nightly_runs(Path(settings.store), []), []
    for run, name in reviews.last_nights([run for run in runs if run.complete]):
        series = reviews.follow(runs, run, name, [])
        rows = [
            row
            for row in series.rows()
            if row["verdict"] in (SLOWER, ERROR_GROWN, UNSURE, MISSING)
            and (impl is None or name in (impl, name_of(impl)))
            and settings.vendor in ("", run.vendor)
            and (not settings.op or settings.chooses(row["op"]))
            and row["dtype"] in (settings.dtype or [row["dtype"]])
            and row["case_id"] in (case or [row["case_id"]])
        ]
        if rows:
            reviews.accept(run, name, rows, reason)
        accepted += [{"run": run.id, "impl": name, **row} for row in rows]
    if not accepted:
        raise HarnessError(
            "no such case is slower, unsure, missing or of a grown error in the last nightly run "
            f"in {settings.store}. To let a fault through, list it as a known failure"
        )
    if as_json:
        print_json({"accepted": accepted, "exit_status": 0})
        return 0
    for row in accepted:
        say(f"{row['impl']}: {row['verdict']}: {row['case_id']}")
    say(f"{len(accepted)} case(s) accepted.", "bold")
    return 0

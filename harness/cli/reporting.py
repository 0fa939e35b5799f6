"""The commands that work on stored results: `report`, `accept` and `import`.

A review compares one implementation's run with its earlier nightly runs or with a baseline, and
gives each case a verdict, such as "slower".
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reports.review import Review, bisected_to, times_of
from reports.verdict import worst_status

from ..model.errors import HarnessError
from ..model.record import Evidence
from ..project.config import load_settings
from ..project.implementations import name_of
from ..runs.regression import reviews
from ..runs.regression.track import ACCEPTABLE
from ..runs.regression.verdicts import CaseVerdict
from ..runs.results import flaggems
from ..runs.results.sides import vendor_sides
from ..store.folder import Run, locked, writing_to
from .streams import print_json
from .terminal import SHOWN_ROWS, say, warn


def write_report(store: Path, out: Path | None, new_runs: Sequence[Run] = ()) -> dict[str, Any]:
    """Write the store's report to `out` or into the store, and return the JSON of `harness report`.

    If the command has just made `new_runs`, then `reviews` in the JSON holds only their reviews.
    """
    from reports import index  # it imports matplotlib

    warnings: list[str] = []
    # `vendors` has a side for each device. `unreviewed` has a message for each problem that no
    # review would mention, such as a night that died.
    vendors, unreviewed = vendor_sides(store, warnings), reviews.unreviewed_failures(store)
    all_reviews = list(reviews.reviews_in(store, warnings, new_runs))
    warnings = list(dict.fromkeys(warnings))
    warn(warnings)
    if not vendors:
        raise HarnessError(f"{store} holds no run; make one with `harness run`")
    out = (out or store / "report").resolve()
    with writing_to(out), locked(out):
        page, other_verdicts = index.write_report(vendors, all_reviews, out, unreviewed, warnings)
    new_ids = {run.id for run in new_runs}
    return {
        "report": str(page),
        "markdown": str(out / "summary.md"),
        "junit": str(out / "junit.xml"),
        "vendors": list(dict.fromkeys(vendor.label for vendor in vendors)),
        "reviews": [review_json(r) for r in all_reviews if not new_runs or r.run in new_ids],
        "other_verdicts": list(map(str, other_verdicts)),
        "verdicts": [
            {"verdict": str(verdict), "status": verdict.status}
            for verdict in [*(review.verdict for review in all_reviews), *other_verdicts]
        ],
        "warnings": warnings,
    }


def review_json(review: Review) -> dict[str, Any]:
    """Return the review of one implementation as a dict for `--json`."""
    return {
        "impl": review.impl,
        "earlier_runs": review.earlier_runs,
        "version_changes": review.version_changes,
        "headline": str(review.verdict),
        "status": review.verdict.status,
        "failing": len(review.failing),
        "counts": review.counts,
        "changes": review.changed,
    }


def show_review(review: dict[str, Any]) -> None:
    """Print the result of `review_json`: its headline, its first changes, and its counts."""
    say(f"\n{review['headline']}", "bold red" if review["status"] else "bold green")
    for row in review["changes"][:SHOWN_ROWS]:
        # `what_changed` is about its kernels, and `with` names any new driver, torch or Triton.
        parts = [bisected_to(row), row["what_changed"], times_of(row), row["with"], row["reason"]]
        details = "; ".join(filter(None, parts))
        say(f"  {row['verdict']}: {row['case_id']}" + (f" ({details})" if details else ""))
    if (more := len(review["changes"]) - SHOWN_ROWS) > 0:
        say(f"  and {more} more, on the page")
    say(", ".join(f"{count:,} {verdict}" for verdict, count in review["counts"].items()))


def show_verdicts(answer: dict[str, Any], include_passing: bool) -> None:
    """Print the result of `write_report`: its reviews, then its other verdicts.

    A verdict's `status` is its exit status. Other verdicts of status 0 need `include_passing`.
    """
    for review in answer["reviews"]:
        show_review(review)
    shown = {review["headline"] for review in answer["reviews"]}
    prefix = "" if include_passing else "In the report too: "
    for entry in answer["verdicts"]:
        if entry["verdict"] not in shown and (entry["status"] or include_passing):
            say(prefix + entry["verdict"], "bold red" if entry["status"] else "bold green")
    say(f"report: {answer['report']}", "bold")


def report(as_json: bool, store: str | None, out: Path | None, gate: bool) -> int:
    """Write the report and print its verdicts. With `gate`, return the worst one's status."""
    answer = write_report(Path(load_settings(store=store).store), out)
    status = worst_status(entry["status"] for entry in answer["verdicts"]) if gate else 0
    if as_json:
        print_json({**answer, "exit_status": status})
    else:
        show_verdicts(answer, include_passing=True)
    return status


def import_(as_json: bool, file: Path, vendor: str | None, impl: str, store: str | None) -> int:
    """Import a FlagGems results file into the store as a run, and return the exit status."""
    writer = flaggems.import_file(file, Path(load_settings(store=store).store), vendor, impl)
    run = writer.run
    flagged = [{"case_id": r.case_id, "flags": list(r.flags)} for r in writer.records if r.flags]
    if as_json:
        print_json(
            {
                "run": run.id,
                "folder": str(run.folder),
                "vendor": run.vendor,
                "evidence": Evidence.IMPORTED,
                "records": len(writer.records),
                "flagged": flagged,
                "exit_status": 0,
            }
        )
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
    """Mark the chosen changes of the last nightly run as accepted, and return the exit status."""
    settings = load_settings(**flags)
    runs = reviews.nightly_runs(Path(settings.store), [])
    accepted = []
    for run, name in reviews.last_nights([run for run in runs if run.complete]):
        if (impl and name not in (impl, name_of(impl))) or settings.vendor not in ("", run.vendor):
            continue
        rows = [
            row
            for row in reviews.nightly_series(runs, run, name, []).rows()
            if row["verdict"] in (*ACCEPTABLE, CaseVerdict.MISSING)
            and (not settings.op or settings.chooses(row["op"]))
            and (not settings.dtype or row["dtype"] in settings.dtype)
            and (not case or row["case_id"] in case)
        ]
        if rows:
            reviews.accept(run, name, [(row["measure"], row["case_id"]) for row in rows], reason)
        accepted += [{"run": run.id, "impl": name, **row} for row in rows]
    if not accepted:
        raise HarnessError(
            "no such case is slower, unsure, missing, or of a grown error or memory in the last "
            f"nightly run in {settings.store}. To let a fault through, list it as a known failure"
        )
    if as_json:
        print_json({"accepted": accepted, "exit_status": 0})
        return 0
    for row in accepted:
        say(f"{row['impl']}: {row['verdict']}: {row['case_id']}")
    say(f"{len(accepted)} case(s) accepted.", "bold")
    return 0

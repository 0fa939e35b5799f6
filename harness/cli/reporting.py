"""The commands that work on stored results: `report`, `accept` and `import`. None needs torch."""

import contextlib
import datetime
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reports.review import Review, times_of

from ..config import load_settings
from ..errors import HarnessError
from ..implementations import name_of
from ..regression import reviews
from ..regression.times import SLOWER, UNSURE
from ..regression.track import ERROR_GROWN
from ..results import flaggems
from ..results.sides import vendor_sides
from ..store import Run, taking_turns, writing_to
from .terminal import print_json, say

SHOWN_ROWS = 10


def warn(warnings: Sequence[str]) -> None:
    for warning in dict.fromkeys(warnings):
        print(f"harness: warning: {warning}", file=sys.stderr)


def write_report(store: Path, out: Path | None, only: Sequence[Run] = ()) -> dict[str, Any]:
    """If the runs in `only` are judged against others, the verdict is about them alone."""
    from reports import index

    warnings: list[str] = []
    sides = vendor_sides(store, warnings)
    found = list(reviews.reviews_in(store, warnings, only))
    shown = list(reviews.reviews_in(store, warnings)) if only and not found else found
    warnings = list(dict.fromkeys(warnings))
    warn(warnings)
    if not sides:
        raise HarnessError(f"{store} holds no run; make one with `harness run`")
    if only and found:
        sides = [side for side in sides if any(side.label == run.vendor for run in only)]
    out = (out or store / "report").resolve()
    with writing_to(out), taking_turns(out):
        page, verdicts = index.write_report(sides, shown, out, bool(only and found), warnings)
    answer: dict[str, Any] = {"report": str(page), "vendors": [side.label for side in sides]}
    answer["other_verdicts"] = verdicts[len(shown) :]
    answer |= {"markdown": str(out / "summary.md"), "junit": str(out / "junit.xml")}
    return {**answer, "reviews": list(map(described, found)), "warnings": warnings}


@contextlib.contextmanager
def report_withdrawn(store: Path) -> Iterator[None]:
    """Round a night's work, so that yesterday's page cannot pass for that of a night that died."""
    from reports import index

    out, now = store / "report", datetime.datetime.now(datetime.timezone.utc)

    def withdraw(state: str) -> None:
        if out.is_dir():
            with contextlib.suppress(OSError), taking_turns(out):
                index.write_notice(out, f"The nightly run of {now:%Y-%m-%d %H:%M} UTC {state}")

    withdraw("has not finished.")
    try:
        yield
    except HarnessError as error:
        withdraw(f"failed: {error}")
        raise


def described(review: Review) -> dict[str, Any]:
    return {
        **{name: getattr(review, name) for name in ("impl", "earlier_runs", "version_changes")},
        **{"headline": review.headline(), "failing": len(review.failing)},
        **{"counts": review.counts, "changes": review.changed},
    }


def show_review(review: dict[str, Any]) -> None:
    """`review` is as `described`."""
    say(f"\n{review['headline']}", "bold red" if review["failing"] else "bold green")
    for row in review["changes"][:SHOWN_ROWS]:
        details = "; ".join(filter(None, [times_of(row), row["with"], row["reason"]]))
        say(f"  {row['verdict']}: {row['case_id']}" + (f" ({details})" if details else ""))
    if (more := len(review["changes"]) - SHOWN_ROWS) > 0:
        say(f"  and {more} more, on the page")
    say(", ".join(f"{count:,} {verdict}" for verdict, count in review["counts"].items()))


def report(as_json: bool, store: str | None, out: Path | None) -> int:
    answer = write_report(Path(load_settings(store=store).store), out)
    if as_json:
        print_json({**answer, "exit_status": 0})
    else:
        for review in answer["reviews"]:
            show_review(review)
        for line in answer["other_verdicts"]:
            say(line)
        say(f"report: {answer['report']}")
    return 0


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
    for entry in flagged:
        say(f"flagged {', '.join(entry['flags'])}: {entry['case_id']}", "yellow")
    say(f"run: {run.folder}")
    return 0


def accept(
    as_json: bool, reason: str, impl: str | None, case: list[str] | None, **flags: Any
) -> int:
    settings = load_settings(**flags)
    runs, accepted = reviews.nightly_runs(Path(settings.store), []), []
    for run, name in reviews.last_nights(runs):
        series = reviews.follow(runs, run, name, [])
        rows = [
            row
            for row in series.rows()
            if row["verdict"] in (SLOWER, ERROR_GROWN, UNSURE)
            and (impl is None or name in (impl, name_of(impl)))
            and settings.vendor in ("", run.vendor)
            and row["op"] in (settings.op or [row["op"]])
            and row["dtype"] in (settings.dtype or [row["dtype"]])
            and row["case_id"] in (case or [row["case_id"]])
        ]
        if rows:
            reviews.accept(run, name, rows, reason)
        accepted += [{"run": run.id, "impl": name, **row} for row in rows]
    if not accepted:
        raise HarnessError(
            f"no such case is slower, unsure or of a grown error in the last nightly run in "
            f"{settings.store}. To let a fault through, list it as a known failure"
        )
    if as_json:
        print_json({"accepted": accepted, "exit_status": 0})
        return 0
    for row in accepted:
        say(f"{row['impl']}: {row['verdict']}: {row['case_id']}")
    say(f"{len(accepted)} case(s) have a new baseline.", "bold")
    return 0

"""The verdict and the sections of a comparison, which the terminal and the page both show.

A comparison has two sides, the baseline and the target, each with the results of one device or run.
A side's `sources` are its runs. A case "breaks" if it passes on the baseline and fails on the
target, and a cause is a group of such faults with one bug behind them.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from .causes import cause_lines, causes_of
from .comparison import Change, Comparison
from .comparison_plots import PLOT_FILES, comparison_plots
from .grid import anchor
from .groups import MAX_OPS
from .kernels import without_empty_columns
from .page import MAX_ROWS, Section, write_page
from .review import Review
from .severity import rank_of
from .tables import FAILING, Side
from .text import NOT_MEASURED, write_csv
from .verdict import Verdict, counted
from .weighted import weighted_sections

_SPEED_COLUMNS = [
    "latency_ratio",
    "baseline_speedup",
    "target_speedup",
    "baseline_share_of_copy",
    "target_share_of_copy",
]
_CAUSES_ANCHOR = anchor("causes")
_MAX_REASONS = 3


def reference_lines(comparison: Comparison) -> list[str]:
    """Return a line that says which sides come from shipped reference runs, if any do."""
    sides = comparison.sides.values()
    labels = " and ".join(side.label for side in sides if any(s.reference for s in side.sources))
    if not labels:
        return []
    return [
        f"Reference runs shipped with the package stand in for {labels}; they were not made here."
    ]


def origin_lines(comparison: Comparison) -> list[str]:
    """Return the lines that name each side's runs, and then the warnings."""
    sides, lines = comparison.sides, []
    for role, side in sides.items():
        impl = ", ".join(side.table["impl"].unique())
        lines += [f"{role} {side.label}, {impl}: {source}" for source in side.sources]
        lines += [f"  {note}" for note in side.notes]
    return lines + [f"Warning: {warning}" for warning in comparison.warnings]


def verdict(comparison: Comparison, review: Review | None) -> Verdict:
    """Return the verdict on a comparison.

    If both sides are of one device, `review` has a verdict for each case, such as "slower", as in a
    nightly run, and those decide. Otherwise it is None, and the comparison fails if a cause gates.
    The worst cause is then quoted with its actual result, which has the key `came`.
    """
    sides = comparison.sides
    doubts = [
        f"{role.capitalize()}: {doubt}"
        for role, side in sides.items()
        for implementation in side.implementations
        for doubt in implementation.doubts
    ]
    doubts += comparison.doubts
    timed_on_both = (
        comparison.latency[["baseline_speedup", "target_speedup"]].notna().all(axis=1).any()
    )
    # `shared` is the number of cases that were judged on both sides.
    if not (comparison.shared or timed_on_both):
        doubts.append(_summary(comparison))
    if review:
        notes = [*_unjudged_notes(comparison), *review.verdict.notes]
        return dataclasses.replace(review.verdict, doubts=doubts, notes=notes)
    gating = [cause for cause in causes_of(comparison) if cause["gates"]]
    gating.sort(key=lambda cause: rank_of(cause["severity"], cause["class"]))
    worst = "{op}, {kind}: {came}".format(**gating[0])[:160] if gating else ""
    titles = [side.implementations[0].title for side in sides.values() if side.implementations]
    notes = [*_unjudged_notes(comparison), " against ".join(titles[::-1])]
    if failing_on_both := len(comparison.changed(Change.BOTH_FAIL)):
        notes.insert(0, f"{failing_on_both:,} fail on both")
    summary = _summary(comparison)
    return Verdict("", summary, len(gating), doubts, worst, link=_CAUSES_ANCHOR, notes=notes)


def _unjudged_notes(comparison: Comparison) -> list[str]:
    """Return a note on the cases that pass on the baseline but were not judged on the target."""
    reasons = comparison.unjudged_on_target["reason"].value_counts()
    if reasons.empty:
        return []
    shown = [f"{count:,} x {reason}" for reason, count in reasons[:_MAX_REASONS].items()]
    if others := reasons[_MAX_REASONS:].sum():
        shown.append(f"{others:,} for other reasons")
    return [
        f"Not judged on {comparison.target.label}: {counted(reasons.sum(), 'case')} that passed "
        f"on {comparison.baseline.label} ({'; '.join(shown)})"
    ]


def _summary(comparison: Comparison) -> str:
    """Return the one sentence that sums up the accuracy of the target."""
    baseline, target = comparison.baseline.label, comparison.target.label
    if not comparison.shared:
        return f"No case was judged on both {baseline} and {target}."
    evidence = ", ".join(sorted(set(comparison.cases["target_evidence"]) - {""}))
    where = f"{target} ({evidence})"
    if count := len(comparison.changed(Change.BREAKS)):
        breaks = "1 case breaks" if count == 1 else f"{count:,} cases break"
        return f"{breaks} on {where}, of {comparison.shared:,} that {baseline} has judged too."
    if causes_of(comparison):
        return f"Some launches are refused on {where}, and not on {baseline}."
    passing = len(comparison.changed(Change.BOTH_PASS))
    return f"Nothing breaks on {where}: {passing:,} cases pass on both."


def _failure_sections(comparison: Comparison) -> Iterator[Section]:
    """Yield a table for each way in which a case can fail on one side or both."""
    baseline, target = comparison.baseline.label, comparison.target.label
    for change, title, role in (
        (Change.BREAKS, f"Each case that passes on {baseline} and fails on {target}", "target"),
        (Change.FIXED, f"Fails on {baseline}, passes on {target}", "baseline"),
        (Change.BOTH_FAIL, "Fails on both", "target"),
        (Change.TARGET_ONLY, f"Fails on {target}, not judged on {baseline}", "target"),
    ):
        rows = comparison.changed(change)
        if not (rows := rows[rows[f"{role}_status"].isin(FAILING)]).empty:
            columns = {f"{role}_{name}": name for name in ("evidence", "kind", "detail")}
            yield Section(
                title,
                table=rows[["case_id", *columns]].rename(columns=columns),
                max_rows=MAX_ROWS,
            )


def _compile_sections(comparison: Comparison) -> Iterator[Section]:
    """Yield a section on how many launches compile for each architecture, if any were tried."""
    lines = []
    for side in comparison.sides.values():
        for architecture, rows in side.rows("compile").groupby("architecture"):
            built, refused = (rows["status"] == "pass").sum(), rows["status"].isin(FAILING).sum()
            # On Ascend, this is the on-chip memory that one program takes.
            largest = rows["buffer_bytes"].max()
            buffer_note = (
                f"; the largest uses {largest / 1024:.0f} KiB of buffer" if largest > 0 else ""
            )
            lines.append(
                f"{side.label}: {built} of {built + refused} distinct launches "
                f"compile for {architecture}, and were not run{buffer_note}."
            )
    if lines:
        yield Section("Compiled", lines)


def _resource_sections(target: Side) -> Iterator[Section]:
    """Yield the memory and registers that each kernel uses, for a target that was not timed.

    The column `kernel` has a kernel's name and then, in brackets, the launch's arguments.
    """
    rows = target.rows("compile")
    rows = rows[rows["kernel"] != ""]
    resources = ["buffer_bytes", "shared_bytes", "registers", "spill_bytes", "programs_per_core"]
    groups = rows.groupby(["op", rows["kernel"].str.replace(r"\(.*", "", regex=True)])
    table = groups[resources].max().assign(launches=groups.size()).dropna(axis=1, how="all")
    if not table.empty:
        lines = ["Each number is the maximum over the kernel's distinct launches."]
        yield Section(f"What the compiler reports for {target.label}", lines, table.reset_index())


def _speed_sections(comparison: Comparison) -> Iterator[Section]:
    """Yield the sections that compare speed by op and by case, or say that it was not timed."""
    table, lines = comparison.latency, []
    for role, side in comparison.sides.items():
        if not comparison.is_timed(role):
            line = f"{side.label}: {NOT_MEASURED}"
            if len(side.rows("latency")):
                line += " (the interpreter's times say nothing about a GPU)"
            lines.append(f"{line}.")
    if not comparison.is_timed("target"):
        yield Section("Speed", lines)
        yield from _resource_sections(comparison.target)
        return
    lines.append(
        "Geometric means, worst first. The ratio is the target's time over the baseline's; "
        "speedups and shares are relative to aten and to a copy on the same device."
    )
    yield Section("Speed", lines, comparison.latency_by_op()[["op", "cases", *_SPEED_COLUMNS]])
    cases = table[
        ["case_id", "what_changed", "baseline_time_us", "target_time_us", *_SPEED_COLUMNS]
    ]
    yield Section(
        "Speed of each case, worst first", table=without_empty_columns(cases), max_rows=MAX_ROWS
    )


def _cause_sections(comparison: Comparison) -> Iterator[Section]:
    """Yield what breaks on the target by cause: in full for a few ops, and as tables for many."""
    causes, target = causes_of(comparison), comparison.target.label
    if len({cause["op"] for cause in causes}) > MAX_OPS:
        table = pd.DataFrame(causes)
        ops = table.groupby("op", sort=False).agg(
            kinds=("kind", lambda kinds: " ".join(dict.fromkeys(kinds))), cases=("cases", "sum")
        )
        yield Section(f"{len(ops):,} ops break on {target}", table=ops.reset_index())
        table = table.rename(columns={"came": "actual", "due": "expected"})
        table = table.drop(columns=["gates", "class"]).fillna({"severity": ""})
        yield Section(f"What breaks on {target}, by cause", table=table, anchor=_CAUSES_ANCHOR)
    elif causes:
        lines = [line for cause in causes for line in cause_lines(cause)]
        yield Section(f"What breaks on {target}, by cause", lines, anchor=_CAUSES_ANCHOR)


def sections(comparison: Comparison) -> list[Section]:
    """Return the comparison's sections, with what breaks first."""
    parts = [*_cause_sections(comparison), *weighted_sections(comparison)]
    parts += [Section("The runs", origin_lines(comparison)), *_failure_sections(comparison)]
    if not comparison.errors.empty:
        parts.append(
            Section(
                "Worst errors in the shared cases, as a share of the bound",
                table=comparison.errors,
                max_rows=MAX_ROWS,
            )
        )
    parts += [*_compile_sections(comparison), *_speed_sections(comparison)]
    if not (one_sided := comparison.one_sided(for_page=True)).empty:
        parts.append(Section("Judged on one side only", table=one_sided))
    return parts


def write_comparison(comparison: Comparison, review: Review | None, out: Path) -> Path:
    """Write the page, the CSV files and the plots to `out`, and return the page's path."""
    out.mkdir(parents=True, exist_ok=True)
    for stale in (*PLOT_FILES, "verdicts.csv"):  # this comparison may not overwrite them
        (out / stale).unlink(missing_ok=True)
    tables = {"cases": comparison.cases, "errors": comparison.errors, "latency": comparison.latency}
    tables |= {"verdicts": review.table()} if review else {}
    files = [write_csv(table, out / f"{name}.csv") for name, table in tables.items()]
    parts = [
        *(review.sections({}) if review else ()),
        *sections(comparison),
        Section("Plots and data", plots=list(comparison_plots(comparison, out)), links=files),
    ]
    title = f"{comparison.target.label} against {comparison.baseline.label}"
    verdicts = [verdict(comparison, review)]
    return write_page(out / "index.html", title, verdicts, reference_lines(comparison), parts)

"""A comparison as sections, which the terminal and the page both show; and its files."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from .causes import cause_lines, causes_of
from .comparison import Comparison
from .grid import anchor
from .groups import MOST_OPS
from .page import MOST_ROWS, Section, write_page
from .review import Review
from .scatter import Scatter, draw_scatter
from .spots import Picture
from .tables import FAILING, Side
from .text import NOT_MEASURED, title_of, write_csv
from .verdict import Verdict, counted

_FIGURES = [
    "latency_ratio",
    "baseline_speedup",
    "target_speedup",
    "baseline_share_of_copy",
    "target_share_of_copy",
]
_CAUSES = anchor("causes")
_MOST_REASONS = 3


def _sides(comparison: Comparison) -> dict[str, Side]:
    return {"baseline": comparison.baseline, "target": comparison.target}


def reference_lines(comparison: Comparison) -> list[str]:
    sides = _sides(comparison).values()
    shipped = " and ".join(side.label for side in sides if any(s.reference for s in side.sources))
    said = (
        f"Reference runs shipped with the package stand in for {shipped}; they were not made here."
    )
    return [said] if shipped else []


def origin_lines(comparison: Comparison) -> list[str]:
    sides, lines = _sides(comparison), []
    for role, side in sides.items():
        impl = ", ".join(side.table["impl"].unique())
        lines += [f"{role} {side.label}, {impl}: {source}" for source in side.sources]
        lines += [f"  {note}" for note in side.notes]
    return lines + [f"Warning: {warning}" for warning in comparison.warnings]


def verdict(comparison: Comparison, review: Review | None) -> Verdict:
    """`review` is there for two runs of one device."""
    sides = _sides(comparison)
    doubts = [
        f"{role.capitalize()}: {doubt}"
        for role, side in sides.items()
        for subject in side.subjects
        for doubt in subject.doubts
    ]
    doubts += comparison.doubts
    timed = comparison.latency[["baseline_speedup", "target_speedup"]].notna().all(axis=1).any()
    if not (comparison.shared or timed):
        doubts.append(_summary(comparison))
    if review:
        notes = [*_left_out(comparison), *review.verdict.notes]
        return dataclasses.replace(review.verdict, doubts=doubts, notes=notes)
    gating = [cause for cause in causes_of(comparison) if cause["gates"]]
    worst = "".join("{op}, {kind}: {came}".format(**cause)[:160] for cause in gating[:1])
    titles = [side.subjects[0].title for side in sides.values() if side.subjects]
    notes = [*_left_out(comparison), " against ".join(titles[::-1])]
    if both := len(comparison.changed("both_fail")):
        notes.insert(0, f"{both:,} fail on both")
    return Verdict("", _summary(comparison), len(gating), doubts, worst, _CAUSES, notes)


def _left_out(comparison: Comparison) -> list[str]:
    reasons = comparison.left_on_target["reason"].value_counts()
    if reasons.empty:
        return []
    shown = [f"{count:,} x {reason}" for reason, count in reasons[:_MOST_REASONS].items()]
    if others := reasons[_MOST_REASONS:].sum():
        shown.append(f"{others:,} for other reasons")
    return [
        f"Not judged on {comparison.target.label}: {counted(reasons.sum(), 'case')} that passed "
        f"on {comparison.baseline.label} ({'; '.join(shown)})"
    ]


def _summary(comparison: Comparison) -> str:
    baseline, target = comparison.baseline.label, comparison.target.label
    if not comparison.shared:
        return f"No case was judged on both {baseline} and {target}."
    evidence = ", ".join(sorted(set(comparison.cases["target_evidence"]) - {""}))
    where = f"{target} ({evidence})"
    if count := len(comparison.changed("breaks")):
        breaks = "1 case breaks" if count == 1 else f"{count:,} cases break"
        return f"{breaks} on {where}, of {comparison.shared:,} that {baseline} has judged too."
    if causes_of(comparison):
        return f"Some launches are refused on {where}, and not on {baseline}."
    return (
        f"Nothing breaks on {where}: {len(comparison.changed('both_pass')):,} cases pass on both."
    )


def _failures(comparison: Comparison) -> Iterator[Section]:
    baseline, target = comparison.baseline.label, comparison.target.label
    for change, title, side in (
        ("breaks", f"Each case that passes on {baseline} and fails on {target}", "target"),
        ("mended", f"Fails on {baseline}, passes on {target}", "baseline"),
        ("both_fail", "Fails on both", "target"),
        ("target_only", f"Fails on {target}, not judged on {baseline}", "target"),
    ):
        rows = comparison.changed(change)
        if not (rows := rows[rows[f"{side}_status"].isin(FAILING)]).empty:
            columns = {f"{side}_{name}": name for name in ("evidence", "kind", "detail")}
            yield Section(
                title,
                table=rows[["case_id", *columns]].rename(columns=columns),
                most_rows=MOST_ROWS,
            )


def _compiled(comparison: Comparison) -> Iterator[Section]:
    lines = []
    for side in _sides(comparison).values():
        for architecture, rows in side.rows("compile").groupby("architecture"):
            built, refused = (rows["status"] == "pass").sum(), rows["status"].isin(FAILING).sum()
            largest = rows["buffer_bytes"].max()
            use = f"; the largest uses {largest / 1024:.0f} KiB of buffer" if largest > 0 else ""
            lines.append(
                f"{side.label}: {built} of {built + refused} distinct launches "
                f"compile for {architecture}, and were not run{use}."
            )
    if lines:
        yield Section("Compiled", lines)


def _kernels(target: Side) -> Iterator[Section]:
    rows = target.rows("compile")
    rows = rows[rows["kernel"] != ""]
    figures = ["buffer_bytes", "shared_bytes", "registers", "spill_bytes", "programs_per_core"]
    groups = rows.groupby(["op", rows["kernel"].str.replace(r"\(.*", "", regex=True)])
    table = groups[figures].max().assign(launches=groups.size()).dropna(axis=1, how="all")
    if not table.empty:
        lines = ["The most over each kernel's distinct launches."]
        yield Section(f"What the compiler knows for {target.label}", lines, table.reset_index())


def _latency(comparison: Comparison) -> Iterator[Section]:
    table, lines = comparison.latency, []
    for role, side in _sides(comparison).items():
        if not (table[f"{role}_evidence"] != "").any():
            why = " (the interpreter's times are no card's)" if len(side.rows("latency")) else ""
            lines.append(f"{side.label}: {NOT_MEASURED}{why}.")
    if not (table["target_evidence"] != "").any():
        yield Section("Speed", lines)
        yield from _kernels(comparison.target)
        return
    lines.append(
        "Geometric means, worst first. The ratio is the target's time over the baseline's; "
        "speedups and shares are of each side's own aten and copy."
    )
    yield Section("Speed", lines, comparison.latency_by_op()[["op", "cases", *_FIGURES]])
    each = table[["case_id", "baseline_time_us", "target_time_us", *_FIGURES]]
    yield Section(
        "Speed of each case, worst first", table=each.dropna(axis=1, how="all"), most_rows=MOST_ROWS
    )


def _breaks(comparison: Comparison) -> Iterator[Section]:
    causes, target = causes_of(comparison), comparison.target.label
    if len({cause["op"] for cause in causes}) > MOST_OPS:
        table = pd.DataFrame(causes)
        ops = table.groupby("op", sort=False).agg(
            kinds=("kind", lambda kinds: " ".join(dict.fromkeys(kinds))), cases=("cases", "sum")
        )
        yield Section(f"{len(ops):,} ops break on {target}", table=ops.reset_index())
        table = table.rename(columns={"came": "actual", "due": "expected"}).drop(columns="gates")
        yield Section(f"What breaks on {target}, by cause", table=table, anchor=_CAUSES)
    elif causes:
        lines = [line for cause in causes for line in cause_lines(cause)]
        yield Section(f"What breaks on {target}, by cause", lines, anchor=_CAUSES)


def sections(comparison: Comparison) -> list[Section]:
    found = list(_breaks(comparison))
    found += [Section("The runs", origin_lines(comparison)), *_failures(comparison)]
    if not comparison.errors.empty:
        found.append(
            Section(
                "Worst errors in the shared cases, as a share of the bound",
                table=comparison.errors,
                most_rows=MOST_ROWS,
            )
        )
    found += [*_compiled(comparison), *_latency(comparison)]
    if not (one_sided := comparison.one_sided()).empty:
        found.append(Section("Judged on one side only", table=one_sided))
    return found


def _plots(comparison: Comparison, out: Path) -> Iterator[Picture]:
    """Each has its points written beside it."""
    sides = _sides(comparison)

    def caption(rows: pd.DataFrame) -> str:
        """Of the sides that have points."""
        evidence = {
            role: sorted(
                set((rows[rows["side"] == role] if "side" in rows else rows)[f"{role}_evidence"])
            )
            for role in ("target", "baseline")
        }
        named = (f"{sides[role].label} ({', '.join(own)})" for role, own in evidence.items() if own)
        return " against ".join(named)

    def plot(name: str, title: str, rows: pd.DataFrame, x: str, y: str) -> Iterator[Picture]:
        series = "side" if "side" in rows else "dtype"
        columns = list(dict.fromkeys(["op", "dtype", "case_id", series, x, y]))
        rows = rows.dropna(subset=[x, y])
        if not (rows := rows[rows[x] > 0] if x == "bytes_moved" else rows).empty:
            if rows["op"].nunique() > MOST_OPS:  # the worst of each
                rows = rows.sort_values(y, ascending=y.endswith(("copy", "speedup")))
                rows = rows.drop_duplicates(["op", series])
            write_csv(rows[columns], out / f"{name}_plot.csv")
            rows = rows.assign(text=rows["case_id"] + rows[y].map(": {:.4g}".format))
            if rows["op"].nunique() > MOST_OPS:
                rows = rows.assign(op="the worst of each op")
            shown = rows.assign(
                **{n: rows[n].clip(1e-4, 1e4) for n in (x, y) if n != "bytes_moved"}
            ).groupby(["op", series])
            points = {
                key: list(zip(own[x], own[y], own["text"], strict=True)) for key, own in shown
            }
            labels = (title_of(x), title_of(y))
            scatter = Scatter(f"{title}\n{caption(rows)}", labels, points, x != "bytes_moved")
            yield draw_scatter(scatter, out / f"{name}_plot.png")

    errors, x = comparison.cases, "baseline_error_over_bound"
    errors = errors[errors["dtype"].str.contains("float")]
    title = "Error against the bound: above the line, the target errs more"
    yield from plot("error", title, errors, x, "target_error_over_bound")

    table = comparison.latency
    if not (table["target_evidence"] != "").any():
        return
    table = table.assign(
        bytes_moved=table["baseline_bytes_moved"].fillna(table["target_bytes_moved"])
    )
    shares = pd.concat(
        table.assign(side=role, share_of_copy=table[f"{role}_share_of_copy"])
        for role in _sides(comparison)
    )
    title = "Share of each card's own copy bandwidth"
    yield from plot("share", title, shares, "bytes_moved", "share_of_copy")
    title = "Latency ratio: above the line, the target is slower"
    yield from plot("ratio", title, table, "bytes_moved", "latency_ratio")
    title = "Speedup over each side's own aten"
    yield from plot("speedup", title, table, "baseline_speedup", "target_speedup")


def write_comparison(comparison: Comparison, review: Review | None, out: Path) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    for stale in out.glob("*_plot.*"):
        stale.unlink(missing_ok=True)
    tables = {"cases": comparison.cases, "errors": comparison.errors, "latency": comparison.latency}
    tables |= {"verdicts": review.table()} if review else {}
    files = [write_csv(table, out / f"{name}.csv") for name, table in tables.items()]
    parts = [
        *(review.sections({}) if review else ()),
        *sections(comparison),
        Section("Plots and data", plots=list(_plots(comparison, out)), links=files),
    ]
    title = f"{comparison.target.label} against {comparison.baseline.label}"
    verdicts = [verdict(comparison, review)]
    return write_page(out / "index.html", title, verdicts, reference_lines(comparison), parts)

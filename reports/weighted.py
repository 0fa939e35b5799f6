"""A comparison weighted by how often a program makes each call.

The comparison has two sides, the results of a baseline and of a target. A case's `count` is how
often the program makes that call in one step. A case "breaks" if it passes on the baseline and
fails on the target. The "program" is the user's script, such as a training loop, and a step is one
iteration of it.
"""

from collections.abc import Iterator

import pandas as pd

from .comparison import Change, Comparison
from .page import MAX_ROWS, Section

_COLUMNS = ["op", "calls", "calls_that_break", "baseline_ms", "target_ms", "added_ms"]


def _counts(comparison: Comparison, measure: str) -> pd.Series:
    """Return the count of each case that has one, on either side, in "accuracy" or "latency"."""
    rows = pd.concat([side.rows(measure) for side in comparison.sides.values()])
    return rows.dropna(subset=["count"]).groupby("case_id")["count"].max().astype(float)


def by_op(comparison: Comparison) -> pd.DataFrame:
    """Return, for each op, its calls that break and its time in one step. The worst comes first.

    A case is in the times only if both sides have a credible time for it.
    """
    cases, timed = comparison.cases, comparison.latency.dropna(subset=["latency_ratio"])
    calls = cases["case_id"].map(_counts(comparison, "accuracy")).astype(float)
    breaks = calls.where(cases["change"] == Change.BREAKS.value, 0)
    weights = timed["case_id"].map(_counts(comparison, "latency")).astype(float) / 1e3
    times = {f"{role}_ms": timed[f"{role}_time_us"] * weights for role in comparison.sides}
    cases = cases.assign(calls=calls, calls_that_break=breaks).dropna(subset=["calls"])
    timed = timed.assign(**times).dropna(subset=["target_ms"])
    calls_by_op = cases.groupby("op")[["calls", "calls_that_break"]].sum()
    times_by_op = timed.groupby("op")[["baseline_ms", "target_ms"]].sum()
    table = calls_by_op.astype(int).join(times_by_op, how="outer")
    table["added_ms"] = table["target_ms"] - table["baseline_ms"]
    table = table.rename_axis("op").reset_index()[_COLUMNS]
    return table.sort_values(["calls_that_break", "added_ms", "calls"], ascending=False)


def weighted_sections(comparison: Comparison) -> Iterator[Section]:
    """Yield a section that weights breakages and times by the program's call counts."""
    if (table := by_op(comparison)).empty:
        return
    baseline, target, lines = comparison.baseline.label, comparison.target.label, []
    if calls := table["calls"].sum():
        breaking = table["calls_that_break"].sum()
        lines.append(
            f"The cases stand for {calls:,.0f} of the program's calls. Those that break on "
            f"{target} stand for {breaking:,.0f}."
        )
    if baseline_ms := table["baseline_ms"].sum():
        lines.append(
            f"The calls of one step that were timed on both take {table['target_ms'].sum():.4g} ms "
            f"on {target}, and {baseline_ms:.4g} ms on {baseline}."
        )
    shown = table[(table["calls_that_break"] > 0) | table["added_ms"].notna()]
    yield Section(
        "Weighted by the number of calls",
        lines,
        None if shown.empty else shown.dropna(axis=1, how="all"),
        max_rows=MAX_ROWS,
    )

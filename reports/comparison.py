"""Lines up the results of two sides, a baseline and a target, case by case.

A `Side` holds the results of one device or one run, with a row for each record. A row's `measure`
is "accuracy", "latency" or "compile". A case was "judged" if it passed or failed.
"""

import enum
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd

from .grid import OPS, parts_column
from .groups import MAX_OPS, abbreviated_list
from .tables import FAILING, MEASURES, Side, geomean

_JUDGED = ("pass", *FAILING)
_KEY = ["op", "dtype", "case_id"]
_REAL_TIMINGS = ("measured", "imported")  # The interpreter's times say nothing about a GPU.


class Change(enum.Enum):
    """How a case's status differs between the sides. The column `change` holds the values."""

    BOTH_PASS = "both_pass"
    BOTH_FAIL = "both_fail"
    BREAKS = "breaks"  # it passes on the baseline and fails on the target
    FIXED = "mended"  # it fails on the baseline and passes on the target
    BASELINE_ONLY = "baseline_only"  # only the baseline judged it
    TARGET_ONLY = "target_only"
    NEITHER = "neither"


@dataclass(frozen=True, eq=False)
class _WhatWasRun:
    """What one side ran: the ops and dtypes that it has accuracy results for, and its profiles."""

    side: Side
    ops: set[str]
    dtypes: set[str]
    profiles: str

    @classmethod
    def of(cls, side: Side) -> "_WhatWasRun":
        rows = side.rows("accuracy")
        return cls(side, set(rows["op"]), set(rows["dtype"]), _profiles(side))


@dataclass(frozen=True, eq=False)
class Comparison:
    """Two sides, lined up by `compare`.

    Attributes:
        cases: A row for each case of either side, with its status on both and its `change`. A case
            with `baseline_status="pass"` and `target_status="fault"` has `change="breaks"`.
        errors: Each side's worst error over the bound in the shared cases, by op and dtype.
        latency: A row for each timed case, with both times and their ratio, the worst first.
            Its column `what_changed` is left for the caller to fill.
        warnings: Differences between the sides that a reader should know of.
        doubts: Reasons why the comparison proves too little, besides each side's own doubts.
    """

    baseline: Side
    target: Side
    cases: pd.DataFrame
    errors: pd.DataFrame
    latency: pd.DataFrame
    warnings: list[str]
    doubts: list[str] = field(default_factory=list)

    @property
    def sides(self) -> dict[str, Side]:
        return {"baseline": self.baseline, "target": self.target}

    def is_timed(self, role: str) -> bool:
        """Return whether the "baseline" or the "target" has any time from a real device."""
        return bool((self.latency[f"{role}_evidence"] != "").any())

    def changed(self, *changes: Change) -> pd.DataFrame:
        """Return the cases that have one of these changes."""
        return self.cases[self.cases["change"].isin([change.value for change in changes])]

    @property
    def shared(self) -> int:
        """The number of cases that were judged on both sides."""
        return len(self.changed(Change.BOTH_PASS, Change.BOTH_FAIL, Change.BREAKS, Change.FIXED))

    def latency_by_op(self) -> pd.DataFrame:
        """Return each op's geometric means, the worst op first.

        Two means share a row only if they are over the same cases. An op with no case that both
        sides timed gets a row for each side.
        """
        table = self.latency
        ratios = [
            column
            for column in table.columns
            if column.endswith(("ratio", "speedup", "share_of_copy"))
        ]
        is_timed = [table[f"{role}_speedup"].notna() for role in ("baseline", "target")]
        timed_on_both = is_timed[0] & is_timed[1]
        table = table[timed_on_both | ~timed_on_both.groupby(table["op"]).transform("any")]
        groups = table.groupby([table["op"], *is_timed])
        means = groups[ratios].agg(geomean).assign(cases=groups.size())
        return _worst_first(means.droplevel([1, 2]).reset_index())

    def _why_absent(self, rows: pd.DataFrame) -> pd.Series:
        """For cases that one side alone has judged, guess why the other has no record of each."""
        if rows.empty:
            return pd.Series(dtype=object)
        baseline, target = (_WhatWasRun.of(side) for side in (self.baseline, self.target))

        def why(change: str, op: str, dtype: str, case_id: str) -> str:
            """Return why only one side of the comparison has this case."""
            on_baseline = Change(change) is Change.BASELINE_ONLY
            judging, other = (baseline, target) if on_baseline else (target, baseline)
            label, judging_label = other.side.label, judging.side.label
            if missing_dtype := other.side.missing_dtype_for(case_id):
                return f"{label} has no {missing_dtype}"
            if op not in other.ops:
                return f"{label} has no verdicts on the op"
            if dtype not in other.dtypes:
                return f"{label} did not run the dtype"
            if judging.profiles != other.profiles:
                return f"{label} ran {other.profiles}, and {judging_label} {judging.profiles}"
            return f"only {judging_label} drew, timed or compiled it, or replayed it from a finding"

        reasons = map(why, rows["change"], rows["op"], rows["dtype"], rows["case_id"])
        return pd.Series(list(reasons), rows.index, dtype=object)

    def _why_one_sided(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return which side judged each case, and the other side's status and reason."""
        on_baseline = rows["change"] == Change.BASELINE_ONLY.value
        other = rows["target_status"].where(on_baseline, rows["baseline_status"])
        reason = rows["target_detail"].where(on_baseline, rows["baseline_detail"])
        return pd.DataFrame(
            {
                "judged_on": on_baseline.map({True: "baseline", False: "target"}),
                "on_the_other_side": other,
                "reason": reason.mask(other == "absent", self._why_absent(rows)),
            }
        )

    @functools.cached_property
    def unjudged_on_target(self) -> pd.DataFrame:
        """The cases that pass on the baseline and were not judged on the target, with a reason."""
        rows = self.changed(Change.BASELINE_ONLY)
        rows = rows[rows["baseline_status"] == "pass"]
        return rows.assign(reason=self._why_one_sided(rows)["reason"])

    def one_sided(self, for_page: bool = False) -> pd.DataFrame:
        """Count the cases that only one side judged, by side and reason.

        `for_page` adds the hidden columns that let a filter and a download see all of the ops.
        """
        rows = self.changed(Change.BASELINE_ONLY, Change.TARGET_ONLY)
        explained = self._why_one_sided(rows)
        summary = explained.assign(op=rows["op"]).groupby(list(explained.columns))["op"]
        counts = summary.agg(cases="size", ops=lambda ops: sorted(set(ops)))
        all_ops = counts["ops"]
        counts["ops"] = all_ops.map(lambda ops: abbreviated_list(ops, MAX_OPS))
        if for_page:
            counts[OPS] = all_ops
            counts[parts_column("ops")] = all_ops.map(lambda ops: {"": " ".join(ops)})
        return counts.reset_index().sort_values("cases", ascending=False)


def _profiles(side: Side) -> str:
    """Name the profiles of a side's accuracy runs, as in "the quick profile"."""
    runs = set(side.rows("accuracy")["run"])
    names = {source.profile for source in side.sources if source.run in runs}
    return " and ".join(f"the {name} profile" if name else "chosen cases" for name in sorted(names))


def _side_by_side(baseline: pd.DataFrame, target: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    """Outer-join two tables on `key`, with `baseline_` or `target_` before the other columns."""
    sides = (("baseline", baseline), ("target", target))
    left, right = (
        table.set_index(key).add_prefix(f"{name}_").reset_index() for name, table in sides
    )
    return left.merge(right, on=key, how="outer")


def _worst_results(side: Side) -> pd.DataFrame:
    """Return the worst result of each case over all measures.

    A failure to compile counts, but a kernel that only compiles has not passed. A timing that was
    imported from another tool does not count, since its values were never checked.
    """
    rows = side.table[
        (side.table["status"] != "not_provided") & side.table["measure"].isin(MEASURES)
    ]
    failing = rows["status"].isin(FAILING)
    imported_timing = (rows["measure"] == "latency") & (rows["evidence"] == "imported")
    rows = rows[~imported_timing & (failing | (rows["measure"] != "compile"))]
    rank = rows["status"].map({"fault": 0, "known_failure": 1, "pass": 2}).fillna(3)
    worst = (
        rows.assign(rank=rank)
        .sort_values(["rank", "measure"], kind="stable")
        .drop_duplicates("case_id")
    )
    return worst[[*_KEY, "status", "evidence", "kind", "detail", "error_ratio"]].rename(
        columns={"error_ratio": "error_over_bound"}
    )


def _change(baseline: str, target: str) -> Change:
    """Return the change of a case with these two statuses."""
    if baseline not in _JUDGED:
        return Change.TARGET_ONLY if target in _JUDGED else Change.NEITHER
    if target not in _JUDGED:
        return Change.BASELINE_ONLY
    if baseline == "pass":
        return Change.BOTH_PASS if target == "pass" else Change.BREAKS
    return Change.FIXED if target == "pass" else Change.BOTH_FAIL


def _cases(baseline: Side, target: Side) -> pd.DataFrame:
    """Return the table that is described as `Comparison.cases`."""
    cases = _side_by_side(_worst_results(baseline), _worst_results(target), _KEY)
    for role in ("baseline", "target"):
        texts = [f"{role}_{name}" for name in ("evidence", "kind", "detail")]
        cases[texts] = cases[texts].fillna("")
        cases[f"{role}_status"] = cases[f"{role}_status"].fillna("absent")
    changes = map(_change, cases["baseline_status"], cases["target_status"])
    values = [change.value for change in changes]
    cases.insert(3, "change", pd.Series(values, index=cases.index, dtype=object))
    return cases


def _timings(side: Side) -> pd.DataFrame:
    """Return a row for each case that the side timed on a real device."""
    rows = side.rows("latency")
    columns = ["evidence", "time_us", "speedup", "share_of_copy", "bytes_moved", "flags"]
    # `limit` is what keeps the call from being faster, `extra_bytes` the extra memory that it
    # takes, and `graph_time_us` its time in a CUDA graph.
    columns += ["limit", "extra_bytes", "graph_time_us"]
    return rows[rows["evidence"].isin(_REAL_TIMINGS)][[*_KEY, *columns]].drop_duplicates("case_id")


def _worst_first(table: pd.DataFrame) -> pd.DataFrame:
    """Sort rows by how much worse the target does than the baseline.

    The share of each device's own copy bandwidth is the fairest measure, so it decides where both
    sides have it. The speedup over aten comes next, and then one side's share alone.
    """
    order = {
        "by_share": table["target_share_of_copy"] / table["baseline_share_of_copy"],
        "by_speedup": table["target_speedup"] / table["baseline_speedup"],
        "by_one_share": table["target_share_of_copy"].fillna(table["baseline_share_of_copy"]),
    }
    return table.assign(**order).sort_values(list(order)).drop(columns=list(order))


def _latency(baseline: Side, target: Side) -> pd.DataFrame:
    """Return the table that is described as `Comparison.latency`."""
    table = _side_by_side(_timings(baseline), _timings(target), _KEY)
    # A time with no speedup is of a wrong result or is not credible, so it gets no ratio either.
    credible = table["baseline_speedup"].notna() & table["target_speedup"].notna()
    table.insert(
        3, "latency_ratio", (table["target_time_us"] / table["baseline_time_us"]).where(credible)
    )
    texts = [column for column in table.columns if column.endswith(("evidence", "flags", "limit"))]
    table[texts] = table[texts].fillna("")
    return _worst_first(table).assign(what_changed="")


def _source_hashes(side: Side) -> set[str]:
    """Return the hashes of all versions of the code that the side has results for."""
    impls = set(side.table["impl"])
    return {
        digest
        for source in side.sources
        for impl, digest in source.source_hashes.items()
        if digest and impl in impls
    }


def _warnings(baseline: Side, target: Side) -> Iterator[str]:
    """Yield a warning for each difference in method or version, and for flagged timings."""
    sides = (baseline, target)
    methods = [
        sorted({*side.rows("latency").query("evidence in @_REAL_TIMINGS")["method"]} - {""})
        for side in sides
    ]
    if all(methods) and methods[0] != methods[1]:
        yield f"The timing methods differ: {'; '.join(methods[0])} against {'; '.join(methods[1])}."
    names = [set(side.table["impl"]) for side in sides]
    hashes = [_source_hashes(side) for side in sides]
    listed = [", ".join(sorted(side_hashes)) for side_hashes in hashes]
    if names[0] == names[1] and all(hashes) and hashes[0] != hashes[1]:
        yield "The kernels' versions differ: source hash {} against {}.".format(*listed)
    elif names[0] == names[1] and len(hashes[0]) > 1:
        yield f"The runs are of several versions of the kernels: source hash {listed[0]}."
    for side in sides:
        for measure, rows in side.table[side.table["earlier_version"]].groupby("measure")["op"]:
            results = f"{len(rows):,} {measure} results of {abbreviated_list(list(rows.unique()))}"
            yield f"{side.label}: {results} are of an earlier version."
        flagged = side.rows("latency").query("flags != ''")
        for flags, group in flagged.groupby("flags"):
            ops = abbreviated_list(list(group["op"].unique()))
            yield f"{side.label}: {len(group)} timing(s) of {ops} are flagged {flags}."


def compare(baseline: Side, target: Side) -> Comparison:
    """Line up the accuracy and the speed of `target` against those of `baseline`."""
    cases = _cases(baseline, target)
    both = cases.dropna(subset=["baseline_error_over_bound", "target_error_over_bound"])
    errors = both.groupby(["op", "dtype"])[
        ["baseline_error_over_bound", "target_error_over_bound"]
    ].max()
    errors = errors.sort_values("target_error_over_bound", ascending=False).reset_index()
    warnings = list(_warnings(baseline, target))
    return Comparison(baseline, target, cases, errors, _latency(baseline, target), warnings)

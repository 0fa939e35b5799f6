"""Two sides lined up case by case."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd

from .groups import MOST_OPS, some_of
from .tables import FAILING, MEASURES, Side, geomean

_JUDGED = ("pass", *FAILING)
_KEY = ["op", "dtype", "case_id"]
_TIMED = ("measured", "imported")  # the interpreter's times are no card's


@dataclass(frozen=True, eq=False)
class _Judged:
    """The ops and dtypes that one side has accuracy results for, and the profiles that it ran."""

    side: Side
    ops: set[str]
    dtypes: set[str]
    profiles: str

    @classmethod
    def on(cls, side: Side) -> "_Judged":
        rows = side.rows("accuracy")
        return cls(side, set(rows["op"]), set(rows["dtype"]), _profiles(side))


@dataclass(frozen=True, eq=False)
class Comparison:
    baseline: Side
    target: Side
    cases: pd.DataFrame  # every case of either side, with its verdict on both
    errors: pd.DataFrame
    latency: pd.DataFrame
    warnings: list[str]
    doubts: list[str] = field(default_factory=list)  # beyond those of each side by itself

    def changed(self, change: str) -> pd.DataFrame:
        return self.cases[self.cases["change"] == change]

    @property
    def shared(self) -> int:
        return int(self.cases["change"].isin(["both_pass", "both_fail", "breaks", "mended"]).sum())

    def latency_by_op(self) -> pd.DataFrame:
        """Means stand side by side only if they are over the same cases."""
        table = self.latency
        figures = [c for c in table.columns if c.endswith(("ratio", "speedup", "share_of_copy"))]
        sides = [table[f"{side}_speedup"].notna() for side in ("baseline", "target")]
        both = sides[0] & sides[1]
        table = table[both | ~both.groupby(table["op"]).transform("any")]
        groups = table.groupby([table["op"], *sides])
        means = groups[figures].agg(geomean).assign(cases=groups.size())
        return _worst_first(means.droplevel([1, 2]).reset_index())

    def _why_absent(self, rows: pd.DataFrame) -> pd.Series:
        if rows.empty:
            return pd.Series(dtype=object)
        baseline, target = (_Judged.on(side) for side in (self.baseline, self.target))

        def why(change: str, op: str, dtype: str, case_id: str) -> str:
            judging, other = (baseline, target) if change == "baseline_only" else (target, baseline)
            label, judging_label = other.side.label, judging.side.label
            if lacked := other.side.dtype_lacked_for(case_id):
                return f"{label} has no {lacked}"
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
        on_baseline = rows["change"] == "baseline_only"
        other = rows["target_status"].where(on_baseline, rows["baseline_status"])
        reason = rows["target_detail"].where(on_baseline, rows["baseline_detail"])
        return pd.DataFrame(
            {
                "judged_on": rows["change"].str.removesuffix("_only"),
                "on_the_other_side": other,
                "reason": reason.mask(other == "absent", self._why_absent(rows)),
            }
        )

    @functools.cached_property
    def left_on_target(self) -> pd.DataFrame:
        """The cases that pass on the baseline and were not judged on the target, with a reason."""
        rows = self.changed("baseline_only")
        rows = rows[rows["baseline_status"] == "pass"]
        return rows.assign(reason=self._why_one_sided(rows)["reason"])

    def one_sided(self) -> pd.DataFrame:
        rows = self.cases[self.cases["change"].str.endswith("_only")]
        told = self._why_one_sided(rows)
        summary = told.assign(op=rows["op"]).groupby(list(told.columns))["op"]
        counted = summary.agg(cases="size", ops=lambda ops: some_of(sorted(set(ops)), MOST_OPS))
        return counted.reset_index().sort_values("cases", ascending=False)


def _profiles(side: Side) -> str:
    runs = set(side.rows("accuracy")["run"])
    names = {source.profile for source in side.sources if source.run in runs}
    return " and ".join(f"the {name} profile" if name else "chosen cases" for name in sorted(names))


def _beside(baseline: pd.DataFrame, target: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    sides = (("baseline", baseline), ("target", target))
    left, right = (
        table.set_index(key).add_prefix(f"{name}_").reset_index() for name, table in sides
    )
    return left.merge(right, on=key, how="outer")


def _verdicts(side: Side) -> pd.DataFrame:
    """One verdict a case. Any failure counts, but a kernel that only compiles has not passed."""
    rows = side.table[
        (side.table["status"] != "not_provided") & side.table["measure"].isin(MEASURES)
    ]
    failing = rows["status"].isin(FAILING)
    only_timed = (rows["measure"] == "latency") & (rows["evidence"] == "imported")
    rows = rows[~only_timed & (failing | (rows["measure"] != "compile"))]
    rank = rows["status"].map({"fault": 0, "known_failure": 1, "pass": 2}).fillna(3)
    first = (
        rows.assign(rank=rank)
        .sort_values(["rank", "measure"], kind="stable")
        .drop_duplicates("case_id")
    )
    return first[[*_KEY, "status", "evidence", "kind", "detail", "error_ratio"]].rename(
        columns={"error_ratio": "error_over_bound"}
    )


def _change(baseline: str, target: str) -> str:
    if baseline not in _JUDGED or target not in _JUDGED:
        return (
            "baseline_only"
            if baseline in _JUDGED
            else "target_only"
            if target in _JUDGED
            else "neither"
        )
    if baseline == "pass":
        return "both_pass" if target == "pass" else "breaks"
    return "mended" if target == "pass" else "both_fail"


def _cases(baseline: Side, target: Side) -> pd.DataFrame:
    cases = _beside(_verdicts(baseline), _verdicts(target), _KEY)
    for side in ("baseline", "target"):
        texts = [f"{side}_{name}" for name in ("evidence", "kind", "detail")]
        cases[texts] = cases[texts].fillna("")
        cases[f"{side}_status"] = cases[f"{side}_status"].fillna("absent")
    changes = map(_change, cases["baseline_status"], cases["target_status"])
    cases.insert(3, "change", pd.Series(list(changes), index=cases.index, dtype=object))
    return cases


def _timed(side: Side) -> pd.DataFrame:
    rows = side.rows("latency")
    columns = ["evidence", "time_us", "speedup", "share_of_copy", "bytes_moved", "flags"]
    return rows[rows["evidence"].isin(_TIMED)][[*_KEY, *columns]].drop_duplicates("case_id")


def _worst_first(table: pd.DataFrame) -> pd.DataFrame:
    """By the fairest measure that both sides have: the share of each card's own bandwidth."""
    order = {
        "by_share": table["target_share_of_copy"] / table["baseline_share_of_copy"],
        "by_speedup": table["target_speedup"] / table["baseline_speedup"],
        "by_own": table["target_share_of_copy"].fillna(table["baseline_share_of_copy"]),
    }
    return table.assign(**order).sort_values(list(order)).drop(columns=list(order))


def _latency(baseline: Side, target: Side) -> pd.DataFrame:
    table = _beside(_timed(baseline), _timed(target), _KEY)
    # A time without a speedup is wrong or not credible, and so gets no ratio either.
    believed = table["baseline_speedup"].notna() & table["target_speedup"].notna()
    table.insert(
        3, "latency_ratio", (table["target_time_us"] / table["baseline_time_us"]).where(believed)
    )
    texts = [column for column in table.columns if column.endswith(("evidence", "flags"))]
    table[texts] = table[texts].fillna("")
    return _worst_first(table)


def _warnings(baseline: Side, target: Side) -> Iterator[str]:
    sides = (baseline, target)
    methods = [
        sorted({*s.rows("latency").query("evidence in @_TIMED")["method"]} - {""}) for s in sides
    ]
    if all(methods) and methods[0] != methods[1]:
        yield f"The timing methods differ: {'; '.join(methods[0])} against {'; '.join(methods[1])}."
    names = [set(side.table["impl"]) for side in sides]
    hashes = [
        {
            digest
            for source in side.sources
            for name, digest in source.source_hashes.items()
            if digest and name in own
        }
        for side, own in zip(sides, names, strict=True)
    ]
    listed = [", ".join(sorted(each)) for each in hashes]
    if names[0] == names[1] and all(hashes) and hashes[0] != hashes[1]:
        yield "The kernels' versions differ: source hash {} against {}.".format(*listed)
    elif names[0] == names[1] and len(hashes[0]) > 1:
        yield f"The runs are of several versions of the kernels: source hash {listed[0]}."
    for side in sides:
        for measure, rows in side.table[side.table["earlier_version"]].groupby("measure")["op"]:
            results = f"{len(rows):,} {measure} results of {some_of(list(rows.unique()))}"
            yield f"{side.label}: {results} are of an earlier version."
        flagged = side.rows("latency").query("flags != ''")
        for flags, group in flagged.groupby("flags"):
            ops = some_of(list(group["op"].unique()))
            yield f"{side.label}: {len(group)} timing(s) of {ops} are flagged {flags}."


def compare(baseline: Side, target: Side) -> Comparison:
    cases = _cases(baseline, target)
    both = cases.dropna(subset=["baseline_error_over_bound", "target_error_over_bound"])
    errors = both.groupby(["op", "dtype"])[
        ["baseline_error_over_bound", "target_error_over_bound"]
    ].max()
    errors = errors.sort_values("target_error_over_bound", ascending=False).reset_index()
    warnings = list(_warnings(baseline, target))
    return Comparison(baseline, target, cases, errors, _latency(baseline, target), warnings)

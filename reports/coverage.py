"""What a check has covered: the ops that are safe to use, and all that was left unchecked.

A `Side` holds the results of one device or one run. A `Tally` counts the cases of one
implementation, op and dtype. A case "falls back" if the implementation let PyTorch do the work. A
dtype is well checked if the implementation's kernel passed enough varied cases and none failed.
`side.counted_cases()` is the accuracy rows, without the tests of invariants that did not fail.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from .grid import DTYPES, anchor
from .groups import abbreviated_list
from .matrix import MIN_CASES, State, Tally, dtype_order
from .page import MAX_ROWS, Section
from .tables import FAILING, Side
from .verdict import counted

_UNCHECKED = ("not_checked", "error", "unsupported")
_NO_REASON = "no reason was stored"


def _by_op(tallies: Sequence[Tally]) -> Iterator[tuple[tuple[str, str], list[Tally]]]:
    """Yield each (implementation, op) with its tallies, floats first. They must come sorted."""
    for key, op_tallies in itertools.groupby(tallies, lambda tally: (tally.impl, tally.op)):
        yield key, sorted(op_tallies, key=lambda tally: dtype_order(tally.dtype))


def _is_safe(op_tallies: Sequence[Tally]) -> bool:
    """Return whether an op was well checked in some dtype, and fails in none."""
    return any(tally.is_well_checked for tally in op_tallies) and not any(
        tally.failed for tally in op_tallies
    )


def safe_ops(side: Side, tallies: Sequence[Tally]) -> pd.DataFrame:
    """Return the ops with no failure in accuracy, timing or compiling, and a well checked dtype.

    An op is also left out if the harness had an error on it, or if its results are of older code.
    """
    table, rows = side.table, []
    excluded = table["status"].isin(("fault", "known_failure", "error")) | table["earlier_version"]
    unsafe = set(zip(table["impl"][excluded], table["op"][excluded], strict=True))
    for (impl, op), op_tallies in _by_op(tallies):
        if (impl, op) in unsafe or not _is_safe(op_tallies):
            continue
        well_checked = [tally.dtype for tally in op_tallies if tally.is_well_checked]
        others = [tally.dtype for tally in op_tallies if tally.passed and not tally.is_well_checked]
        passed = sum(tally.passed for tally in op_tallies)
        counts = {
            "fall back": sum(tally.fell_back for tally in op_tallies),
            "imprecise": sum(tally.imprecise for tally in op_tallies),
            "not checked": sum(tally.not_checked for tally in op_tallies),
        }
        remarks = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
        dtype_cells = ", ".join(well_checked), ", ".join(others)
        rows.append((impl, op, *dtype_cells, passed, remarks, well_checked))
    columns = ["impl", "op", "well_checked_in", "barely_checked_in", "cases_passed", "remarks"]
    # `DTYPES` is a hidden column, with the list of the dtypes that each row is about.
    return pd.DataFrame(rows, columns=[*columns, DTYPES])


def safe_section(side: Side, safe: pd.DataFrame, links: Sequence[Path]) -> Section:
    """Return the section that shows `safe`, the table from `safe_ops`."""
    evidence = " and ".join(sorted(set(side.counted_cases()["evidence"])))
    lines = [
        f"{counted(len(safe), 'op')} failed no case ({evidence}), and had at least {MIN_CASES} "
        "varied cases in some dtype. Rely on an op only in the dtypes in which it was well checked."
        if len(safe)
        else "None: each op fails a case, falls back on PyTorch, or was barely checked."
    ]
    title = f"Ops that are safe to use on {side.title}"
    return Section(title, lines, safe, links=links, label="Safe ops", in_markdown=True)


def unchecked_cases(side: Side) -> pd.DataFrame:
    """Return each accuracy case that got no verdict, with the reason."""
    rows = side.counted_cases()
    rows = rows[rows["status"].isin(_UNCHECKED)]
    reasons = rows["reason"].where(rows["reason"] != "", rows["detail"]).replace("", _NO_REASON)
    table = rows[["impl", "op", "dtype", "case_id", "status"]].assign(reason=reasons)
    return table.sort_values(["impl", "op", "case_id"])


def left_out_ops(side: Side) -> pd.DataFrame:
    """Return each aten op that a library has a kernel for and that has no result, with why."""
    rows = side.counted_cases()
    checked = set(zip(rows["impl"], rows["op"], strict=True))
    reasons = {
        (impl, op): reason
        for source in side.sources
        for impl, by_reason in source.left_out.items()
        for reason, ops in by_reason.items()
        for op in ops
        if (impl, op) not in checked
    }
    counts = collections.Counter(reasons.values())
    rarest_first = sorted(reasons.items(), key=lambda item: (counts[item[1]], item[1], item[0]))
    entries = [(impl, op, reason) for (impl, op), reason in rarest_first]
    return pd.DataFrame(entries, columns=["impl", "op", "reason"])


def _totals(side: Side, tallies: Sequence[Tally]) -> pd.DataFrame:
    """Count each implementation's ops by what is known of them, and its unchecked cases."""
    columns = ["ops_judged", "failing", "safe", "barely_checked", "only_fall_back"]
    columns += ["ops_not_checked", "cases_not_checked", "registered_but_left_out", "not_provided"]
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    safe = safe_ops(side, tallies)
    safe_keys = set(zip(safe["impl"], safe["op"], strict=True))
    # The tallies are of accuracy alone, but an op may also fail when it is timed or compiled.
    failures = side.table[side.table["status"].isin(FAILING)]
    failing_keys = set(zip(failures["impl"], failures["op"], strict=True))
    for (impl, op), op_tallies in _by_op(tallies):
        judged = [tally for tally in op_tallies if tally.state is not State.NO_VERDICT]
        if not judged:
            column = "ops_not_checked"
        elif (impl, op) in failing_keys:
            column = "failing"
        elif all(tally.fell_back == tally.passed for tally in judged):
            column = "only_fall_back"
        else:
            column = "safe" if (impl, op) in safe_keys else "barely_checked"
        counts[impl].update({column: 1, "ops_judged": bool(judged)})
    absent = side.table[side.table["status"] == "not_provided"].drop_duplicates(["impl", "op"])
    for column, table in (
        ("cases_not_checked", unchecked_cases(side)),
        ("registered_but_left_out", left_out_ops(side)),
        ("not_provided", absent),
    ):
        for impl, count in table["impl"].value_counts().items():
            counts[impl][column] = count
    rows = [[impl, *(int(counts[impl][name]) for name in columns)] for impl in sorted(counts)]
    return pd.DataFrame(rows, columns=["impl", *columns])


def summary_section(side: Side, tallies: Sequence[Tally], links: Sequence[Path]) -> Section:
    """Return a side's coverage section: its totals, and the ops that fall back on PyTorch."""
    fallbacks = collections.defaultdict(list)
    for (impl, op), op_tallies in _by_op(tallies):
        if any(tally.fell_back for tally in op_tallies):
            fallbacks[impl].append(op)
    lines = [
        f"In some cases these ops of {impl} fall back on PyTorch: {abbreviated_list(ops, 40)}."
        for impl, ops in fallbacks.items()
    ]
    title, totals = f"Coverage on {side.title}", _totals(side, tallies)
    return Section(title, lines, totals, links=links, label="Coverage", in_markdown=True)


def unchecked_anchor(side: Side, op: str) -> str:
    """Return the HTML id of the list of an op's unchecked cases."""
    return anchor(side.title, "unchecked", op)


def unchecked_by_op(side: Side) -> pd.DataFrame:
    """Count the unchecked cases by op and reason, the op that lost the largest share first."""
    keys = ["impl", "op"]
    totals = side.counted_cases().groupby(keys).size().rename("of_cases").reset_index()
    groups = unchecked_cases(side).groupby([*keys, "reason"])["dtype"]
    table = groups.agg(not_checked="size", dtypes=lambda x: sorted(set(x), key=dtype_order))
    table = table.reset_index().merge(totals, on=keys)
    table = table.assign(
        share=table["not_checked"] / table["of_cases"], **{DTYPES: table["dtypes"]}
    )
    table = table.sort_values("share", ascending=False, kind="stable")
    return table[[*keys, "not_checked", "of_cases", "reason", DTYPES]]


def unchecked_section(side: Side, links: Sequence[Path], anchor: str = "") -> Iterator[Section]:
    """Yield the table of each unchecked case, if there is any."""
    if not (cases := unchecked_cases(side)).empty:
        yield Section(
            f"Each case that was not checked on {side.title}",
            table=cases.drop(columns=["op", "dtype"]),
            links=links,
            anchor=anchor,
            label="Each unchecked case",
            max_rows=MAX_ROWS,
        )


def left_out_section(side: Side, links: Sequence[Path]) -> Iterator[Section]:
    """Yield the table of ops that are registered and have no result, if there is any."""
    if not (ops := left_out_ops(side)).empty:
        lines = ["The library registers a kernel for each of these, and no case has called it."]
        title = f"Registered ops that were left out on {side.title}"
        yield Section(title, lines, ops, links=links, label="Ops left out")

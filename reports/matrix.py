"""What is known of each op in each dtype, and the matrix that shows it.

A cell is green only if it can be relied on. One whose cases pass is still amber if PyTorch did the
work in some of them, or if it was barely checked: it has few cases, or lacks sorts of input that
the op was given in other dtypes.

The broad sorts of input are strided inputs, sizes past a tile, and unusual values. A `Side` holds
the results of one device or one run, and a finding is the report of one bug.
"""

import collections
import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from .grid import AMBER, GREEN, RED, colour_column, hint_column, link_column, parts_column
from .severity import ranked_findings
from .tables import BROAD_SORTS, FAILING, Side, detailed_statuses
from .verdict import counted

MIN_CASES = 3  # a cell whose own kernel passed fewer cases is barely checked
MIN_SORTS = 2  # so is one with fewer of the `BROAD_SORTS`, if the op was given that many
# A case's obstacle is why it got no verdict. With these, no machine or time budget would give one.
_NOTHING_TO_JUDGE = ("reference_refuses", "no_single_answer", "no_backward")


class State(enum.Enum):
    FAILS = "fails"
    FALLS_BACK = "falls back"
    BARELY_CHECKED = "barely checked"
    PASSES = "passes"
    NO_VERDICT = "no verdict"


@dataclass
class Tally:
    """The cases of one implementation, op and dtype.

    Attributes:
        passed: The cases that compared values and passed. They include `fell_back` and `imprecise`.
        fell_back: Those in which PyTorch did the work.
        imprecise: Those with a fault of severity `info`.
        cut: The cases that a limit, such as the budget, kept from a verdict.
        sorts, cut_sorts: The sorts of input of the cases that its own kernel passed, and of those
            that were cut although this machine could run them.
        other_status: The status of the first case that is in none of the counts.
        links: The HTML ids of the findings or rows that explain the failures.
        doubts: Why the passes prove little.
    """

    impl: str
    op: str
    dtype: str
    passed: int = 0
    fell_back: int = 0
    imprecise: int = 0
    failed: int = 0
    cut: int = 0
    other_status: str = ""
    links: set[str] = field(default_factory=set)
    sorts: set[str] = field(default_factory=set)
    cut_sorts: set[str] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)

    @property
    def state(self) -> State:
        if self.failed:
            return State.FAILS
        if self.fell_back:
            return State.FALLS_BACK
        if self.passed:
            return State.BARELY_CHECKED if self.doubts else State.PASSES
        return State.NO_VERDICT

    @property
    def is_reliable(self) -> bool:
        """Whether the implementation's own kernel has passed enough cases, and nothing fails."""
        return self.passed > self.fell_back and not (self.failed or self.doubts)

    @property
    def text(self) -> str:
        """Return the tally as a cell's text, such as "2 of 40 fail"."""
        if self.failed:
            return f"{self.failed} of {self.passed + self.failed} fail"
        if not self.passed:
            return "not checked" if self.cut else self.other_status.replace("_", " ")
        counts = {"pass": self.passed, "fall back": self.fell_back, "imprecise": self.imprecise}
        counts["not checked"] = self.cut
        words = [f"{count} {name}" for name, count in counts.items() if count]
        if self.state is State.BARELY_CHECKED:
            words.append(self.state.value)
        return ", ".join(words)

    @property
    def colour(self) -> str:
        if self.state is State.NO_VERDICT:
            return AMBER if self.cut else ""
        return {State.FAILS: RED, State.PASSES: GREEN}.get(self.state, AMBER)

    @property
    def explanation(self) -> str:
        """Why a cell whose cases pass is not green, or "" for any other cell."""
        if self.failed or not self.passed:
            return ""
        fallback = f"PyTorch did the work in {self.fell_back} of {counted(self.passed, 'case')}"
        return "; ".join(([fallback] if self.fell_back else []) + self.doubts)


def tallies_of(side: Side) -> list[Tally]:
    """Return a tally for each implementation, op and dtype. The table needs the column `link`."""
    rows = side.counted_cases()
    rows = rows.assign(status=detailed_statuses(rows))
    names = ["impl", "op", "dtype", "status", "obstacle", "kind", "fell_back", "sorts", "link"]
    cells: dict[tuple[str, str, str], Tally] = {}
    sorts_of_op: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for impl, op, dtype, status, obstacle, kind, fell_back, sorts, link in rows[names].to_numpy():
        if (cell := cells.get((impl, op, dtype))) is None:
            cell = cells[impl, op, dtype] = Tally(impl, op, dtype)
        sorts_of_op[impl, op] |= sorts
        if status in FAILING:
            cell.failed += 1
            cell.links.add(link)
        elif status == "pass":
            cell.passed += 1
            cell.imprecise += bool(kind)
            cell.fell_back += fell_back
            cell.sorts |= set() if fell_back else sorts
        elif status in ("not_checked", "error") and obstacle not in _NOTHING_TO_JUDGE:
            cell.cut += 1
            cell.cut_sorts |= set() if obstacle == "no_gpu" else sorts
        else:
            cell.other_status = cell.other_status or status
    findings = collections.defaultdict(list)
    for finding in ranked_findings(side):
        findings[finding["impl"], finding["op"]].append(finding)
    for (impl, op, _), cell in cells.items():
        if cell.passed > cell.fell_back and not cell.failed:
            cell.doubts = list(_doubts(cell, sorts_of_op[impl, op], findings[impl, op]))
    return [cells[key] for key in sorted(cells)]


def _doubts(
    cell: Tally, sorts_of_op: set[str], findings: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """Yield each reason why the cell's passes prove little.

    `sorts_of_op` are the sorts of input that the op was given in any dtype, and `findings` are the
    op's.
    """
    if (own := cell.passed - cell.fell_back) < MIN_CASES:
        yield f"only {counted(own, 'case')}"
    if cell.cut >= own:
        yield f"{cell.cut} of {cell.passed + cell.cut} cases were not checked"
    offered = [sort for sort in BROAD_SORTS if sort in sorts_of_op]
    lacking = [sort for sort in offered if sort not in cell.sorts]
    if len(offered) - len(lacking) >= min(MIN_SORTS, len(offered)):
        lacking = []
    if lacking := sorted({*lacking, *cell.cut_sorts} - cell.sorts):
        yield f"none with {' or '.join(lacking)}"
    is_float = "float" in cell.dtype
    untried = {
        sort
        for finding in findings
        if finding["severity"] != "info"
        if any(("float" in dtype) == is_float for dtype in finding["dtypes"])
        for sort in finding["sorts"]
    }
    if untried := untried - cell.sorts:
        yield f"the op fails in another dtype with {' and '.join(sorted(untried))}, not tried here"


def dtype_order(dtype: str) -> tuple[bool, str]:
    """Return a sort key that puts the floating-point dtypes first."""
    return "float" not in dtype, dtype


def verdict_matrix(
    side: Side, tallies: Sequence[Tally], explained_at: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """Return a row for each op and a column for each dtype, the ops with the worst findings first.

    A red cell links to its worst finding, and an amber one to the op's anchor in `explained_at`.
    """
    ranks = {finding["id"]: rank for rank, finding in enumerate(ranked_findings(side))}
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    worst: dict[tuple[str, str], int] = {}
    for cell in tallies:
        key, column = (cell.impl, cell.op), cell.dtype or "all dtypes"
        rank, link = min(((ranks.get(x, len(ranks)), x) for x in cell.links), default=(0, ""))
        if link:
            worst[key] = min(rank, worst.get(key, rank))
        elif cell.colour == AMBER:
            link = (explained_at or {}).get(cell.op, "")
        counts = {"passed": cell.passed, "failed": cell.failed, "not_checked": cell.cut}
        rows.setdefault(key, {"impl": cell.impl, "op": cell.op}).update(
            {
                column: cell.text,
                link_column(column): link,
                colour_column(column): cell.colour,
                hint_column(column): cell.explanation,
                parts_column(column): {"state": cell.state.value, **counts},
            }
        )
    dtypes = sorted({cell.dtype or "all dtypes" for cell in tallies}, key=dtype_order)
    table = pd.DataFrame(
        [rows[k] for k in sorted(rows, key=lambda k: worst.get(k, len(ranks) + 1))]
    )
    hidden = [column for column in table if column.startswith("_")]
    return table[["impl", "op", *dtypes, *hidden]].fillna("")


def doubts_table(tallies: Sequence[Tally]) -> pd.DataFrame:
    """Return a row for each cell that is amber although its cases pass, with the reason."""
    rows = [(t.impl, t.op, t.dtype, t.state.value, t.explanation) for t in tallies if t.explanation]
    return pd.DataFrame(rows, columns=["impl", "op", "dtype", "state", "why"])


def tallies_table(tallies: Sequence[Tally]) -> pd.DataFrame:
    """Return the contents of coverage.csv: a row for each cell."""
    counts = ["passed", "failed", "fell_back", "imprecise"]
    rows = [
        (
            t.impl,
            t.op,
            t.dtype,
            t.state.value,
            *(getattr(t, n) for n in counts),
            t.cut,
            t.explanation,
        )
        for t in tallies
    ]
    columns = ["impl", "op", "dtype", "state", *counts, "not_checked", "why"]
    return pd.DataFrame(rows, columns=columns)

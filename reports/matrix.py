"""What is known of each op in each dtype, and the matrix that shows it.

Each cell shows one `Tally`, and is green only if it can be relied on. One whose cases pass is still
amber if PyTorch did the work in some of them, or if it was barely checked: it has few cases, or
lacks classes of input that the op was given in other dtypes.

The key `sorts` of a row or a finding lists the classes of its input. The broad ones are strided
inputs, sizes past a tile, and unusual values. Others are narrower, such as NaN.
"""

import collections
import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from .grid import AMBER, GREEN, RED, colour_column, hint_column, link_column, parts_column
from .severity import ranked_findings
from .tables import BROAD_INPUT_CLASSES, FAILING, Side, detailed_statuses
from .verdict import counted

MIN_CASES = 3  # a cell in which the kernel passed fewer cases is barely checked
MIN_INPUT_CLASSES = 2  # so is one with fewer broad classes, if the op was given that many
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
        not_checked: The cases that a limit, such as the budget, kept from a verdict.
        input_classes: The classes of input on which the implementation's kernel passed.
        unchecked_input_classes: Those of the unchecked cases that this machine could have run.
        other_status: The status of the first case that is in none of the counts.
        links: The HTML ids of the findings or rows that explain the failures.
        doubts: Why the passes prove little. They make the cell amber, and change no exit status.
    """

    impl: str
    op: str
    dtype: str
    passed: int = 0
    fell_back: int = 0
    imprecise: int = 0
    failed: int = 0
    not_checked: int = 0
    other_status: str = ""
    links: set[str] = field(default_factory=set)
    input_classes: set[str] = field(default_factory=set)
    unchecked_input_classes: set[str] = field(default_factory=set)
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
    def is_well_checked(self) -> bool:
        """Whether the implementation's own kernel has passed enough cases, and nothing fails."""
        return self.passed > self.fell_back and not (self.failed or self.doubts)

    @property
    def text(self) -> str:
        """Return the tally as a cell's text, such as "2 of 40 fail"."""
        if self.failed:
            return f"{self.failed} of {self.passed + self.failed} fail"
        if not self.passed:
            return "not checked" if self.not_checked else self.other_status.replace("_", " ")
        counts = {"pass": self.passed, "fall back": self.fell_back, "imprecise": self.imprecise}
        counts["not checked"] = self.not_checked
        words = [f"{count} {name}" for name, count in counts.items() if count]
        if self.state is State.BARELY_CHECKED:
            words.append(self.state.value)
        return ", ".join(words)

    @property
    def colour(self) -> str:
        if self.state is State.NO_VERDICT:
            return AMBER if self.not_checked else ""
        return {State.FAILS: RED, State.PASSES: GREEN}.get(self.state, AMBER)

    @property
    def explanation(self) -> str:
        """Why a cell whose cases pass is not green, or "" for any other cell."""
        if self.failed or not self.passed:
            return ""
        fallback = f"PyTorch did the work in {self.fell_back} of {counted(self.passed, 'case')}"
        return "; ".join(([fallback] if self.fell_back else []) + self.doubts)


def tallies_of(side: Side) -> list[Tally]:
    """Return a tally for each implementation, op and dtype of one device's or run's results.

    `side` must come from `vendor.with_links`, which adds the HTML id of each failure as `link`.
    """
    rows = side.counted_cases()
    rows = rows.assign(status=detailed_statuses(rows))
    names = ["impl", "op", "dtype", "status", "obstacle", "kind", "fell_back", "sorts", "link"]
    cases = rows[names].to_numpy()
    tallies: dict[tuple[str, str, str], Tally] = {}
    classes_of_op: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    for impl, op, dtype, status, obstacle, kind, fell_back, input_classes, link in cases:
        if (tally := tallies.get((impl, op, dtype))) is None:
            tally = tallies[impl, op, dtype] = Tally(impl, op, dtype)
        classes_of_op[impl, op] |= input_classes
        if status in FAILING:
            tally.failed += 1
            tally.links.add(link)
        elif status == "pass":
            tally.passed += 1
            tally.imprecise += bool(kind)  # a passing case has a kind only for an `info` fault
            tally.fell_back += fell_back
            tally.input_classes |= set() if fell_back else input_classes
        elif status in ("not_checked", "error") and obstacle not in _NOTHING_TO_JUDGE:
            tally.not_checked += 1
            tally.unchecked_input_classes |= set() if obstacle == "no_gpu" else input_classes
        else:
            tally.other_status = tally.other_status or status
    findings = collections.defaultdict(list)
    for finding in ranked_findings(side):
        findings[finding["impl"], finding["op"]].append(finding)
    for (impl, op, _), tally in tallies.items():
        if tally.passed > tally.fell_back and not tally.failed:
            tally.doubts = list(_doubts(tally, classes_of_op[impl, op], findings[impl, op]))
    return [tallies[key] for key in sorted(tallies)]


def _doubts(
    tally: Tally, classes_of_op: set[str], findings: Sequence[Mapping[str, Any]]
) -> Iterator[str]:
    """Yield each reason why the tally's passes prove little.

    `classes_of_op` are the classes of input that the op was given in any dtype, and `findings` are
    the op's.
    """
    if (kernel_passes := tally.passed - tally.fell_back) < MIN_CASES:
        yield f"only {counted(kernel_passes, 'case')}"
    if tally.not_checked >= kernel_passes:
        yield f"{tally.not_checked} of {tally.passed + tally.not_checked} cases were not checked"
    broad = classes_of_op.intersection(BROAD_INPUT_CLASSES)
    has_enough_broad = len(broad & tally.input_classes) >= min(MIN_INPUT_CLASSES, len(broad))
    needed = tally.unchecked_input_classes | (set() if has_enough_broad else broad)
    if lacking := sorted(needed - tally.input_classes):
        yield f"none with {' or '.join(lacking)}"
    # A float dtype is compared only with other floats, and any other dtype with the rest.
    is_float = "float" in tally.dtype
    failing_classes = {
        input_class
        for finding in findings
        if finding["severity"] != "info"
        if any(("float" in dtype) == is_float for dtype in finding["dtypes"])
        for input_class in finding["sorts"]
    }
    if untried := failing_classes - tally.input_classes:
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
    for tally in tallies:
        key, column = (tally.impl, tally.op), tally.dtype or "all dtypes"
        rank, link = min(((ranks.get(x, len(ranks)), x) for x in tally.links), default=(0, ""))
        if link:
            worst[key] = min(rank, worst.get(key, rank))
        elif tally.colour == AMBER:
            link = (explained_at or {}).get(tally.op, "")
        counts = {"passed": tally.passed, "failed": tally.failed, "not_checked": tally.not_checked}
        rows.setdefault(key, {"impl": tally.impl, "op": tally.op}).update(
            {
                column: tally.text,
                link_column(column): link,
                colour_column(column): tally.colour,
                hint_column(column): tally.explanation,
                parts_column(column): {"state": tally.state.value, **counts},
            }
        )
    dtypes = sorted({tally.dtype or "all dtypes" for tally in tallies}, key=dtype_order)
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
    counts = ["passed", "failed", "fell_back", "imprecise", "not_checked"]
    rows = [
        (t.impl, t.op, t.dtype, t.state.value, *(getattr(t, n) for n in counts), t.explanation)
        for t in tallies
    ]
    columns = ["impl", "op", "dtype", "state", *counts, "why"]
    return pd.DataFrame(rows, columns=columns)

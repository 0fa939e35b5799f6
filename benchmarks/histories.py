"""Verdicts on simulated machines with planted changes: the figures of docs/nightly.md.

Run `python benchmarks/histories.py [HISTORIES [SEED]]`. No time here is of a card.
"""

import math
import pickle
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hypothesis
from hypothesis import strategies as st

from harness.model.header import Version
from harness.runs.regression.history import History as Plotted
from harness.runs.regression.series import Series
from harness.store.folder import new_run

NIGHTS, OPS, CASES = 30, 6, 24
_ODD_NIGHTS = ("slow machine", "fast aten", "slow aten", "other method")
_OTHER_METHOD = 1.15


@dataclass(frozen=True)
class Planted:
    ops: frozenset[int]
    factor: float
    begins: int
    ends: int


@dataclass(frozen=True)
class History:
    seed: int
    noise: float  # of one time, from process to process
    drift: float  # a night
    steps: dict[int, float]
    odd: dict[int, str]
    lost: set[int]
    other_host: float  # its time over the first's, on odd nights; 0 if there is one host
    planted: list[Planted]

    def __hash__(self) -> int:
        return self.seed


@st.composite
def histories(draw: st.DrawFn) -> History:
    nights, planted, free = st.integers(0, NIGHTS - 1), [], set(range(OPS))
    for _ in range(draw(st.integers(0, 2))):
        if free:
            ops = draw(st.frozensets(st.sampled_from(sorted(free)), min_size=1))
            factor = draw(st.sampled_from([1.05, 1.05, 1.07, 1.1, 1.3, 2.0, 0.8]))
            begins = draw(st.integers(4, NIGHTS - 2))
            ends = NIGHTS if factor < 1 else draw(st.integers(begins + 2, NIGHTS))
            planted.append(Planted(ops, factor, begins, ends))
            free -= ops
    return History(
        draw(st.integers(0, 2**32)),
        draw(st.sampled_from([0.001, 0.003, 0.005])),
        draw(st.sampled_from([0, 0, 0.003, 0.01, -0.005])),
        draw(st.dictionaries(nights, st.sampled_from([0.8, 0.95, 1.05, 1.1, 1.4]), max_size=2)),
        draw(st.dictionaries(nights, st.sampled_from(_ODD_NIGHTS), max_size=3)),
        draw(st.sets(st.integers(1, NIGHTS - 1), max_size=3)),
        draw(st.sampled_from([0, 0, 1.0, 1.04, 1.12])),
        planted,
    )


class _Machine:
    def __init__(self, history: History) -> None:
        self._history, self._draw = history, random.Random(history.seed)
        self._us = [math.exp(self._draw.uniform(3, 7)) for _ in range(CASES)]
        # No two hosts differ by quite the same factor in each case.
        self._quirks = [[self._draw.gauss(1, 0.003) for _ in range(3)] for _ in range(CASES)]

    def record(self, night: int, case: int, measure: str) -> dict[str, Any]:
        history, odd = self._history, self._history.odd.get(night)
        level = (1 + history.drift) ** night
        level *= math.prod(step for since, step in history.steps.items() if since <= night)
        level *= {"slow machine": 1.4, "other method": _OTHER_METHOD}.get(odd or "", 1)
        own = [
            p.factor for p in history.planted if case % OPS in p.ops and p.begins <= night < p.ends
        ]
        factors = (
            math.prod(own),
            1.5 * {"fast aten": 0.7, "slow aten": 1.3}.get(odd or "", 1),
            0.9,
        )
        kernel, aten, copy = (
            self._us[case]
            * level
            * factor
            * self._draw.gauss(1, history.noise)
            * (history.other_host * quirk if history.other_host and night % 2 else 1)
            for factor, quirk in zip(factors, self._quirks[case], strict=True)
        )
        return {
            **{"measure": measure, "impl": "ops", "op": f"op{case % OPS}", "case_id": str(case)},
            **{"evidence": "measured", "status": "pass", "aten_time_us": aten},
            **{"time_us": kernel, "time_low_us": kernel * 0.997, "time_high_us": kernel * 1.003},
            **{"copy_gbps": 1e5 / copy, "method": "wall" if odd == "other method" else "events"},
        }


def outcome(history: History) -> tuple[list[bool], bool]:
    """Whether each slowdown was reported on each of its nights, and whether anything else was.

    The first night of a timing method has nothing to be compared with, and is not counted.
    """
    machine, series, alarm = _Machine(history), Series(of_nights=True), False
    caught = {planted: True for planted in history.planted if planted.factor > 1}
    methods = set()
    for night in sorted(set(range(NIGHTS)) - history.lost):
        own = {"ops": Version(source_hash=str(night))}  # someone commits each day
        run = new_run(Path(), "cuda", implementations=own, complete=True)
        records = [machine.record(night, case, "latency") for case in range(CASES)]
        series.history = Plotted()  # it judges nothing, and is slow to copy
        (once := pickle.loads(pickle.dumps(series))).add(run, "ops", records)
        again = [machine.record(night, int(r["case_id"]), "confirmation") for r in once.suspects()]
        series.add(run, "ops", records + again)
        slower = {int(each.record["case_id"]) for each in series.last if each.gates}
        if records[0]["method"] not in methods:
            methods.add(records[0]["method"])
            continue
        due = set()
        for planted in (p for p in caught if p.begins <= night < p.ends):
            due |= (cases := {case for case in range(CASES) if case % OPS in planted.ops})
            caught[planted] &= cases <= slower
        alarm |= bool(slower - due)
    return list(caught.values()), alarm


def simulate(count: int, seed: int) -> dict[History, tuple[list[bool], bool]]:
    outcomes = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(histories())
    def follow(history: History) -> None:
        outcomes[history] = outcome(history)

    follow()
    return outcomes


def main(count: int = 1100, seed: int = 0) -> None:
    outcomes = simulate(count, seed)
    for history, (own, alarm) in outcomes.items():
        if alarm or not all(own):
            print("false alarm:" if alarm else "missed:", history)
    caught = [each for own, _ in outcomes.values() for each in own]
    print(f"{sum(caught)} of {len(caught)} slowdowns were reported on each night until fixed")
    print(f"{sum(a for _, a in outcomes.values())} of {len(outcomes)} histories had a false alarm")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Verdicts on simulated machines with planted changes: the figures of docs/reference/validation.md.

Run `python benchmarks/histories.py [HISTORIES [SEED]]`. No time here is of a GPU.
"""

import math
import pickle
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import hypothesis
from hypothesis import strategies as st

from harness.model.faults import Status
from harness.model.header import Version
from harness.model.record import Evidence, Measure, Record
from harness.runs.regression.history import History
from harness.runs.regression.series import RunSeries
from harness.store.folder import new_run

NIGHTS = 30
OPS = 6
CASES = 24
_ONE_OFFS = ("slow machine", "fast aten", "slow aten", "other method")
_OTHER_METHOD = 1.15  # how much longer everything takes by the other timing method


@dataclass(frozen=True)
class Planted:
    """A change of some ops' times by `factor`, from the night `begins` until before `ends`."""

    ops: frozenset[int]
    factor: float
    begins: int
    ends: int


@dataclass(frozen=True)
class Scenario:
    """What happens to a machine and its kernels over the nights, one nightly run each."""

    seed: int
    noise: float  # the relative standard deviation of one timing
    drift: float  # by what share all times grow each night
    steps: dict[int, float]  # by night, the factor of a lasting change in all times
    one_offs: dict[int, str]  # by night, one of `_ONE_OFFS`, which lasts for that night alone
    lost: set[int]  # the nights with no run
    other_host: float  # its time over the first host's; it runs every second night. 0 for none
    planted: list[Planted]

    def __hash__(self) -> int:
        return self.seed


@st.composite
def scenarios(draw: st.DrawFn) -> Scenario:
    nights, planted, unchanged_ops = st.integers(0, NIGHTS - 1), [], set(range(OPS))
    for _ in range(draw(st.integers(0, 2))):
        if unchanged_ops:
            ops = draw(st.frozensets(st.sampled_from(sorted(unchanged_ops)), min_size=1))
            factor = draw(st.sampled_from([1.05, 1.05, 1.07, 1.1, 1.3, 2.0, 0.8]))
            begins = draw(st.integers(4, NIGHTS - 2))
            ends = NIGHTS if factor < 1 else draw(st.integers(begins + 2, NIGHTS))
            planted.append(Planted(ops, factor, begins, ends))
            unchanged_ops -= ops
    return Scenario(
        draw(st.integers(0, 2**32)),
        draw(st.sampled_from([0.001, 0.003, 0.005])),
        draw(st.sampled_from([0, 0, 0.003, 0.01, -0.005])),
        draw(st.dictionaries(nights, st.sampled_from([0.8, 0.95, 1.05, 1.1, 1.4]), max_size=2)),
        draw(st.dictionaries(nights, st.sampled_from(_ONE_OFFS), max_size=3)),
        draw(st.sets(st.integers(1, NIGHTS - 1), max_size=3)),
        draw(st.sampled_from([0, 0, 1.0, 1.04, 1.12])),
        planted,
    )


class _SimulatedMachine:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._rng = scenario, random.Random(scenario.seed)
        self._base_us = [math.exp(self._rng.uniform(3, 7)) for _ in range(CASES)]
        # No two hosts differ by quite the same factor in each case.
        self._quirks = [[self._rng.gauss(1, 0.003) for _ in range(3)] for _ in range(CASES)]

    def record(self, night: int, case: int, measure: Measure) -> Record:
        """Return a new noisy timing of a case: of its kernel, of aten and of the copy."""
        scenario, one_off = self._scenario, self._scenario.one_offs.get(night, "")
        level = (1 + scenario.drift) ** night
        level *= math.prod(step for since, step in scenario.steps.items() if since <= night)
        level *= {"slow machine": 1.4, "other method": _OTHER_METHOD}.get(one_off, 1)
        planted = math.prod(
            p.factor for p in scenario.planted if case % OPS in p.ops and p.begins <= night < p.ends
        )
        factors = (planted, 1.5 * {"fast aten": 0.7, "slow aten": 1.3}.get(one_off, 1), 0.9)
        kernel, aten, copy = (
            self._base_us[case]
            * level
            * factor
            * self._rng.gauss(1, scenario.noise)
            * (scenario.other_host * quirk if scenario.other_host and night % 2 else 1)
            for factor, quirk in zip(factors, self._quirks[case], strict=True)
        )
        return Record(
            measure,
            "ops",
            f"op{case % OPS}",
            str(case),
            Evidence.MEASURED,
            Status.PASS,
            method="wall" if one_off == "other method" else "events",
            time_us=kernel,
            time_low_us=kernel * 0.997,
            time_high_us=kernel * 1.003,
            aten_time_us=aten,
            copy_gbps=1e5 / copy,
        )


def outcome(scenario: Scenario) -> tuple[list[bool], bool]:
    """Return whether each slowdown was reported on all its nights, and whether anything else was.

    The first night of a timing method has nothing to be compared with, and is not counted.
    """
    machine, series, false_alarm = _SimulatedMachine(scenario), RunSeries(is_nightly=True), False
    caught = {planted: True for planted in scenario.planted if planted.factor > 1}
    methods = set()
    for night in sorted(set(range(NIGHTS)) - scenario.lost):
        versions = {"ops": Version(source_hash=str(night))}  # someone commits each day
        run = new_run(Path(), "cuda", implementations=versions, complete=True)
        records = [machine.record(night, case, Measure.LATENCY) for case in range(CASES)]
        series.history = History()  # it only feeds the plots, and is slow to copy
        # As in a nightly run, the cases that seem to have changed are timed a second time.
        preview = pickle.loads(pickle.dumps(series))
        preview.add(run, "ops", records)
        suspects = (int(record.case_id) for record in preview.suspects())
        confirmations = [machine.record(night, case, Measure.CONFIRMATION) for case in suspects]
        series.add(run, "ops", records + confirmations)
        reported = {int(case.record.case_id) for case in series.latest if case.gates}
        if records[0].method not in methods:
            methods.add(records[0].method)
            continue
        expected = set()
        for planted in (p for p in caught if p.begins <= night < p.ends):
            cases = {case for case in range(CASES) if case % OPS in planted.ops}
            expected |= cases
            caught[planted] &= cases <= reported
        false_alarm |= bool(reported - expected)
    return list(caught.values()), false_alarm


def simulate(count: int, seed: int) -> dict[Scenario, tuple[list[bool], bool]]:
    """Return the `outcome` of each of `count` random scenarios."""
    outcomes = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(scenarios())
    def follow(scenario: Scenario) -> None:
        outcomes[scenario] = outcome(scenario)

    follow()
    return outcomes


def main(count: int = 1100, seed: int = 0) -> None:
    outcomes = simulate(count, seed)
    for scenario, (slowdowns, false_alarm) in outcomes.items():
        if false_alarm or not all(slowdowns):
            print("false alarm:" if false_alarm else "missed:", scenario)
    caught = [was_caught for slowdowns, _ in outcomes.values() for was_caught in slowdowns]
    print(f"{sum(caught)} of {len(caught)} slowdowns were reported on each night until fixed")
    print(f"{sum(a for _, a in outcomes.values())} of {len(outcomes)} histories had a false alarm")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

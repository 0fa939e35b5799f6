"""Histories of nights in which a wrong rule would tell a maintainer something false."""

import runpy

import pytest
from nights import store_sweep

from conftest import ROOT
from harness.runs.regression import reviews

Q = {}  # a quiet night
S = {"kernel": 1.3}  # a night on which `prod` is slower


def verdicts(store, nights):
    for day, night in enumerate(nights):
        store_sweep(store, day, **night)
        (review,) = reviews.reviews_in(store, [])
        yield review


@pytest.mark.parametrize(
    "nights",
    [
        [Q, Q, Q, S, Q, S, Q, S, S, S, S],
        [Q, Q, Q, S, {**S, "method": "another", "machine": 1.2}, S, S],
        [Q, Q, Q, {"aten": 0.7}, S, S, S],
        [{"machine": 1.4}, Q, Q, Q, Q, S, S],
        [{"machine": 1.01**day} for day in range(10)] + [{**S, "machine": 1.01**10}],
    ],
)
def test_just_the_slower_nights_are_slower(tmp_path, nights):
    failing = [[row["op"] for row in review.failing] for review in verdicts(tmp_path, nights)]
    assert failing == [["prod"] * 5 * ("kernel" in night) for night in nights]


def test_the_drift_of_a_machine_is_said_to_be_that(tmp_path):
    *_, last = verdicts(tmp_path, [{"machine": 1.01**day} for day in range(11)])
    assert (last.verdict.status, last.counts) == (0, {"same": 10})
    assert "The machine has drifted: kernels and aten alike take 9% more" in str(last.verdict)


def test_simulated_machines():
    outcomes = runpy.run_path(str(ROOT / "benchmarks" / "histories.py"))["simulate"](25, 0).values()
    caught = [was_caught for slowdowns, _ in outcomes for was_caught in slowdowns]
    assert len(caught) > 10
    assert all(caught)
    assert not any(alarm for _, alarm in outcomes)

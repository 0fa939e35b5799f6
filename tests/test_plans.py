"""Launch plans, and the table that tuning saves."""

import dataclasses
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch

from conftest import DEVICE
from harness.timing.plans import Tried, pick, try_plans


@pytest.fixture
def inside(ops):
    return SimpleNamespace(
        **{n: sys.modules[f"ops.{n}"] for n in ("plans", "targets", "tuning", "rowwise")}
    )


def test_every_plan_keeps_to_its_targets_limits(inside):
    target = inside.targets.Target
    targets = [
        target("nvidia", 132, nvidia=True),
        target("metax", 104, 64, max_warps=8, max_tile=8192),
        target("amd", 304, 64, max_warps=16, max_tile=16384),
        target("ascend", 40, max_warps=4, max_tile=2048, fixed_grid=True, gathers=False),
    ]
    lengths = [
        0,
        1,
        3,
        *(n + step for n in (16, 128, 256, 1024, 4096, 2**15, 2**22) for step in (0, 1)),
    ]
    families, sizes = ("reduce", "normalise", "backward"), ((2, 4), (4, 4), (8, 8), (1, 8))
    for each, family, rows, length, size, across in itertools.product(
        targets, families, (1, 3, 70, 2**16), lengths, sizes, (False, True)
    ):
        layout = (across, not across, not across and length % 16 > 0)
        problem = inside.plans.Problem(family, rows, rows, length, *size, *layout)
        for plan in inside.plans.neighbours(problem, each):
            assert inside.plans.allows(plan, problem, each), (problem, each, plan)


@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((5, 3001), {"block_rows": 1, "block_cols": 512, "lag": 8}),
        ((2, 100, 40), {"block_rows": 32, "block_cols": 16, "lag": 1}),
        ((2, 100, 40), {"block_rows": 32, "block_cols": 16, "lanes": 4, "splits": 2}),
        ((70, 19), {"block_rows": 16, "block_cols": 32, "lanes": 8}),
    ],
)
def test_the_schedules_of_large_shapes_are_right_on_small_ones(
    ops, inside, monkeypatch, shape, plan
):
    monkeypatch.setattr(inside.tuning, "plan_for", lambda *_: inside.plans.Plan(warps=4, **plan))
    x = torch.randn(shape, device=DEVICE)
    x[0, : shape[1] // 2], x[-1, -1] = -torch.inf, torch.nan
    with inside.tuning.trying(inside.tuning.Trial(0)):
        y, g = ops.log_softmax(x, 1), torch.rand_like(x)
        back = ops.log_softmax_backward(g, y, 1, x.dtype)
    torch.testing.assert_close(y, x.log_softmax(1), equal_nan=True)
    due = g - y.exp() * g.sum(1, keepdim=True)
    torch.testing.assert_close(back, due, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_a_saved_table_is_used_and_a_bad_one_is_not(ops, inside, monkeypatch, tmp_path):
    tuning, target = inside.tuning, inside.targets.Target("card", 8)
    problem = inside.plans.Problem("normalise", 64, 64, 1000, 4, 4, False, True, False)
    chosen = inside.plans.choose(problem, target)

    def loaded(folder, write):
        monkeypatch.setenv("TRITON_OP_HARNESS_PLANS", str(tmp_path / folder))
        tuning.plan_for(problem, target, trial := tuning.Trial(0))
        write(trial)
        return tuning.plan_for(problem, target, None)

    other = inside.plans.neighbours(problem, target)[1]
    fields = dataclasses.asdict(other)
    assert loaded("a", lambda t: tuning.save(t.table, {t.key: fields})) == other != chosen
    assert loaded("b", lambda t: tuning.save(t.table, {t.key: {**fields, "warps": 64}})) == chosen
    with pytest.warns(UserWarning, match="ignores the tuned plans"):
        assert loaded("", lambda t: t.table.write_text("{")) == chosen


def test_tuning_gives_a_wrong_plan_no_time(ops, inside):
    from test_timing import SPEC, MockCard, Subject

    def second_plan_is_wrong(x, dim):
        trial = inside.tuning.trial
        trial.key, trial.plans = "k", ({"warps": 1}, {"warps": 2})
        return x.log_softmax(dim) + trial.index

    subject = Subject(SPEC, second_plan_is_wrong, MockCard())
    tried = try_plans(subject, inside.tuning, SPEC.case((64, 512)), timed=True)
    assert [time is None for time in tried.times_us.values()] == [False, True]


def test_the_pick_is_right_on_every_case_and_gains_enough():
    cases = [
        Tried("k", None, {"a": 10, "b": 5, "c": 8}),
        Tried("k", None, {"a": 10, "b": None, "c": 8}),
    ]
    cases.append(Tried("near", None, {"a": 10, "b": 9.9}))
    assert pick(cases) == {"k": ("c", pytest.approx(1.25)), "near": ("a", 1.0)}

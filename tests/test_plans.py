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
    for each, family, rows, length, size, outer_dim in itertools.product(
        targets, families, (1, 3, 70, 2**16), lengths, sizes, (False, True)
    ):
        layout = (outer_dim, not outer_dim, not outer_dim and length % 16 > 0)
        problem = inside.plans.Problem(family, rows, rows, length, *size, *layout)
        for plan in inside.plans.neighbours(problem, each):
            assert inside.plans.allows(plan, problem, each), (problem, each, plan)


@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((5, 3001), {"block_rows": 1, "block_cols": 512, "lag": 8}),
        ((5, 40, 32), {"block_rows": 32, "block_cols": 16, "lag": 1}),  # reuses its places
        ((2, 40, 40), {"block_rows": 32, "block_cols": 16, "lag": 2}),
        ((2, 100, 40), {"block_rows": 32, "block_cols": 16, "lanes": 4, "splits": 2}),
        ((2, 135, 32), {"block_rows": 32, "block_cols": 8, "splits": 17}),  # merged in slices
        ((2, 601), {"block_rows": 1, "block_cols": 32, "splits": 10}),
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1031, 2), (515, 3), (301, 18), (67, 77), (9, 255), (2, 3)])
def test_short_odd_rows_are_right_when_packed(ops, inside, monkeypatch, shape, dtype):
    target = inside.targets.Target("nvidia", 132, nvidia=True, looks_up=True)
    monkeypatch.setattr(inside.rowwise, "target_of", lambda device: target)
    x, g = (torch.randn(shape, device=DEVICE).to(dtype) for _ in range(2))
    x[0], x[1, 1], x[-1, -1] = -torch.inf, -torch.inf, torch.nan
    with inside.tuning.trying(trial := inside.tuning.Trial(0)):
        y, safe = ops.log_softmax(x, 1), ops.safe_softmax(x, 1)
        assert trial.plans[0]["block_rows"] >= 8
        back = ops.log_softmax_backward(g, y, 1, dtype)
    x, g = x.double(), g.double()
    dues = (x.log_softmax(1), torch._safe_softmax(x, 1), g - y.double().exp() * g.sum(1, True))
    for came, due in zip((y, safe, back), dues, strict=True):
        torch.testing.assert_close(came, due.to(dtype), equal_nan=True)


@pytest.mark.parametrize("classes", [2, 3, 7, 10, 19, 32, 50, 91, 150, 256, 365, 1000])
def test_channels_last_rows_take_a_single_pass(ops, inside, monkeypatch, classes):
    target = inside.targets.Target("nvidia", 132, nvidia=True)
    monkeypatch.setattr(inside.rowwise, "target_of", lambda device: target)
    x, g = (torch.randn(2, 5, 9, classes, device=DEVICE).permute(0, 3, 1, 2) for _ in range(2))
    x[0, 0], x[-1, -1, -1, -1] = -torch.inf, torch.nan
    with inside.tuning.trying(trial := inside.tuning.Trial(0)):
        y = ops.log_softmax(x, 1)
        assert "turned" in trial.key
        assert trial.plans[0]["block_cols"] >= classes
        back = ops.log_softmax_backward(g, y, 1, x.dtype)
    due = (x.log_softmax(1), g - y.exp() * g.sum(1, keepdim=True))
    torch.testing.assert_close((y, back), due, equal_nan=True)


@pytest.mark.parametrize(
    ("view", "unit"),
    [
        (lambda x: x.view(2, 40, 24), 8),
        (lambda x: x.view(4, 40, 12), 4),
        (lambda x: x.view(2, 40, 24)[:, :, :6], 2),
        (lambda x: x[:1760].view(2, 40, 22)[:, :, :16], 2),
        (lambda x: x.as_strided((2, 40, 8), (321, 8, 1)), 1),
        (lambda x: x[2:642].view(2, 40, 8), 1),  # off a 16-byte boundary
        (
            lambda x: x.view(2, 24, 40).transpose(1, 2),
            1,
        ),  # only the output has the reduced dim outermost
    ],
)
def test_kernels_are_told_only_an_alignment_that_holds(ops, inside, monkeypatch, view, unit):
    target, units = inside.targets.Target("nvidia", 132, nvidia=True), []
    monkeypatch.setattr(inside.rowwise, "target_of", lambda device: target)

    def plan_for(problem, *_):
        units.append(problem.unit)
        return inside.plans.Plan(32, 16, 1, splits=2)

    monkeypatch.setattr(inside.tuning, "plan_for", plan_for)
    x = view(torch.randn(1920, device=DEVICE))
    with inside.tuning.trying(inside.tuning.Trial(0)):
        torch.testing.assert_close(ops.log_softmax(x, 1), x.log_softmax(1))
        torch.testing.assert_close(ops.logsumexp(x, 1), x.logsumexp(1))
    assert units[0] == unit


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_scratch_stays_under_a_hundredth_of_the_input_or_a_megabyte(inside, monkeypatch, dtype):
    target = inside.targets.Target("nvidia", 132, nvidia=True, looks_up=True)
    monkeypatch.setattr(inside.rowwise, "target_of", lambda device: target)
    sizes = (1, 6, 32, 130, 520, 1000, 4096, 33000, 65536, 2**18, 2**22, 2**26)
    for op, rows, cols, dim in itertools.product((0, 2, 6), sizes, sizes, (0, 1)):
        operand, trial = ((cols, 1), dtype, True), inside.tuning.Trial(0)
        form = (op, (dim,), dtype, None, True, None, trial)
        _, _, size, scratch_dtype = inside.rowwise._prepare(
            form, (rows, cols), operand, None, False
        )
        scratch_bytes = size * scratch_dtype.itemsize
        assert scratch_bytes < max(rows * cols * dtype.itemsize / 100, 1e6), (op, rows, cols, dim)


@pytest.mark.parametrize("shared_bytes", [65536, 101376, 232448])
def test_a_tile_fits_the_shared_memory_of_an_nvidia_card(inside, monkeypatch, shared_bytes):
    properties = {"multiprocessor_count": 82, "max_shared_mem": shared_bytes}
    driver = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="cuda", arch=86),
        get_current_device=lambda: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=driver))
    target = inside.targets.target_of.__wrapped__(torch.device("cpu"))
    transposed = inside.plans.Problem("backward", 8192, 8192, 1024, 2, 4, True, False, False)
    plan = inside.plans.choose(transposed, target)
    assert shared_bytes / 2 < 4 * plan.block_rows * plan.block_cols <= shared_bytes
    assert not target.chains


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
    long = inside.plans.Problem("normalise", 64, 32, 64, 4, 4, True, False, False)
    nvidia = dataclasses.replace(target, nvidia=True)
    pipelines = (inside.plans.Plan(32, 16, 4, lag=lag) for lag in (2, -2))
    assert [inside.plans.allows(plan, long, nvidia) for plan in pipelines] == [True, False]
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

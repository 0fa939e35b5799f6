"""Launch plans, and the table that tuning saves."""

import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from conftest import DEVICE

_MODULES = ("geometry", "plans", "targets", "tuning", "rowwise", "tile_sizes", "scheduling")


@pytest.fixture
def internals(ops):
    return SimpleNamespace(**{n: sys.modules[f"ops.{n}"] for n in _MODULES})


def test_every_plan_keeps_to_its_targets_limits(internals):
    target = internals.targets.Target
    targets = [
        target("nvidia", 132, nvidia=True),
        target("metax", 104, 64, max_warps=8, max_tile=8192),
        target("amd", 304, 64, max_warps=16, max_tile=16384),
        target("ascend", 40, max_warps=4, max_tile=2048, fixed_grid=True, scattered_rows=False),
    ]
    lengths = [
        0,
        1,
        3,
        *(n + step for n in (16, 128, 256, 1024, 4096, 2**15, 2**22) for step in (0, 1)),
    ]
    families, sizes = ("reduce", "normalise", "backward"), ((2, 4), (4, 4), (8, 8), (1, 8))
    for device, family, rows, length, size, outer_dim in itertools.product(
        targets, families, (1, 3, 70, 2**16), lengths, sizes, (False, True)
    ):
        layout = (outer_dim, not outer_dim, not outer_dim and length % 16 > 0)
        geometry = internals.geometry.RowGeometry(family, rows, rows, length, *size, *layout)
        _, plan = internals.plans.choose(geometry, device, internals.tile_sizes.BUILT_IN)
        assert internals.plans.allows(plan, geometry, device), (geometry, device, plan)


@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((3, 1301), {"block_rows": 1, "block_cols": 256, "lag": 8}),
        ((5, 40, 32), {"block_rows": 32, "block_cols": 16, "lag": 1}),  # reuses its scratch entries
        ((2, 40, 40), {"block_rows": 32, "block_cols": 16, "lag": 2}),
        ((3, 41, 13), {"block_rows": 16, "block_cols": 16, "lag": 2, "overlaps": True}),
        ((2, 41, 37), {"block_rows": 16, "block_cols": 16, "lag": 1, "overlaps": True, "lanes": 4}),
        ((2, 100, 40), {"block_rows": 32, "block_cols": 16, "lanes": 4, "splits": 2}),
        ((2, 135, 32), {"block_rows": 32, "block_cols": 8, "splits": 17}),  # merged in slices
        ((2, 601), {"block_rows": 1, "block_cols": 32, "splits": 10}),
        ((70, 19), {"block_rows": 16, "block_cols": 32, "lanes": 8}),
    ],
)
@pytest.mark.parametrize("polls", [2**16, 1, 0])  # with none, no program waits for another
def test_the_schedules_of_large_shapes_are_right_on_small_ones(
    ops, internals, monkeypatch, shape, plan, polls
):
    monkeypatch.setattr(internals.scheduling, "MAX_POLLS", polls)
    monkeypatch.setattr(
        internals.tuning, "plan_for", lambda *_: internals.plans.LaunchPlan(warps=4, **plan)
    )
    x = torch.randn(shape, device=DEVICE)
    x[0, : shape[1] // 2], x[-1, -1] = -torch.inf, torch.nan
    with internals.tuning.trying(internals.tuning.TileTrial(0)):
        y, g = ops.log_softmax(x, 1), torch.rand_like(x)
        grad_input = ops.log_softmax_backward(g, y, 1, x.dtype)
    torch.testing.assert_close(y, x.log_softmax(1), equal_nan=True)
    expected = g - y.exp() * g.sum(1, keepdim=True)
    torch.testing.assert_close(grad_input, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["safe_softmax", "logsumexp", "prod_dim"])
def test_gradients_are_right_over_overlapping_tiles(ops, internals, monkeypatch, name):
    def plan_for(geometry, *_):
        return internals.plans.LaunchPlan(
            16, 16, 1, lag=int(geometry.family != "reduce"), overlaps=True
        )

    monkeypatch.setattr(internals.tuning, "plan_for", plan_for)
    x = 1 + torch.randn(2, 21, 19, device=DEVICE) / 8
    x[0, 10, 5] = 0  # in two tiles
    aten = {"safe_softmax": torch.softmax, "logsumexp": torch.logsumexp, "prod_dim": torch.prod}
    weights, gradients = torch.randn_like(aten[name](x, 1)), []
    with internals.tuning.trying(internals.tuning.TileTrial(0)):
        for function in (getattr(ops, name), aten[name]):
            gradients += torch.autograd.grad(function(x.requires_grad_(), 1), x, weights)
    torch.testing.assert_close(*gradients)


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter's order can be chosen")
@pytest.mark.parametrize(("shape", "rows"), [((3, 301), 1), ((3, 41, 37), 16)])
def test_pipelined_rows_are_right_if_programs_start_backwards(
    ops, internals, monkeypatch, shape, rows
):
    start = InterpreterBuilder.set_grid_idx
    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda b, x, y, z: start(b, b.grid_dim[0] - 1 - x, y, z)
    )
    monkeypatch.setattr(internals.scheduling, "MAX_POLLS", 3)
    plan = internals.plans.LaunchPlan(rows, 64 if rows == 1 else 16, 1, lag=2)
    monkeypatch.setattr(internals.tuning, "plan_for", lambda *_: plan)
    x = torch.randn(shape)
    with internals.tuning.trying(internals.tuning.TileTrial(0)):
        torch.testing.assert_close(ops.log_softmax(x, 1), x.log_softmax(1))


@pytest.mark.parametrize("length", [2, 3, 16, 17, 32])
def test_strided_rows_that_one_thread_holds_are_right(ops, internals, monkeypatch, length):
    target = internals.targets.Target("nvidia", 132, nvidia=True)
    monkeypatch.setattr(internals.rowwise, "target_of", lambda device: target)
    plan = internals.plans.LaunchPlan(32, 1 << (length - 1).bit_length(), 1)
    monkeypatch.setattr(internals.tuning, "plan_for", lambda *_: plan)
    x = 1 + torch.randn(3, length, 37, device=DEVICE) / 8
    with internals.tuning.trying(internals.tuning.TileTrial(0)):
        results = ops.log_softmax(x, 1), ops.logsumexp(x, 1), ops.prod_dim(x, 1)
    torch.testing.assert_close(results, (x.log_softmax(1), x.logsumexp(1), x.prod(1)))


@pytest.mark.parametrize("plan", [(1, 64, 4), (1, 16, 4), (1, 16, 4, 2)])
def test_more_tiles_than_a_grid_has_programs_are_all_done(ops, internals, monkeypatch, plan):
    for module in (internals.scheduling, sys.modules["ops.launch"]):
        monkeypatch.setattr(module, "MAX_PROGRAMS", 3)
    monkeypatch.setattr(internals.tuning, "plan_for", lambda *_: internals.plans.LaunchPlan(*plan))
    x = torch.randn(7, 50, device=DEVICE)
    with internals.tuning.trying(internals.tuning.TileTrial(0)):
        torch.testing.assert_close(ops.log_softmax(x, 1), x.log_softmax(1))


@pytest.mark.parametrize("length", [5, 9, 17, 22, 33, 44, 45, 129, 179])
def test_short_odd_rows_that_end_early_in_their_tile_are_reduced_whole(
    ops, internals, monkeypatch, length
):
    target = internals.targets.Target("nvidia", 132, nvidia=True)
    monkeypatch.setattr(internals.rowwise, "target_of", lambda device: target)
    x = 1 + torch.randn(length + 1, length, device=DEVICE) / 8
    x.diagonal().add_(9)
    with internals.tuning.trying(internals.tuning.TileTrial(0)):
        results = ops.logsumexp(x, 1), ops.prod_dim(x, 1)
    torch.testing.assert_close(results, (x.logsumexp(1), x.prod(1)), rtol=1e-4, atol=0)


@pytest.mark.skipif(DEVICE != "cpu", reason="it watches the interpreter's stores")
@pytest.mark.parametrize("lanes", [1, 8])
def test_a_transposed_results_offsets_do_not_wrap(ops, internals, monkeypatch, lanes):
    rows, offsets = 15_000_000, []

    def first_tile(build, programs, x, y, out, stats, tiles, *fixed):
        x = torch.zeros(8 * 150)
        build.kernel[(1,)](x, y, x, stats, 1, *fixed)
        offsets[:] = [(ptrs.astype("int64") - x.data_ptr()) // 4 for ptrs in offsets]

    monkeypatch.setattr(sys.modules["ops.launch"].Build, "through_triton", first_tile)
    monkeypatch.setattr(
        "ops.registered.needs_dispatcher", lambda *_: False
    )  # to launch on a meta tensor
    monkeypatch.setattr(
        internals.tuning, "plan_for", lambda *_: internals.plans.LaunchPlan(8, 256, 4, 1, lanes)
    )
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_masked_store",
        lambda _, ptrs, values, mask, *__: offsets.append(ptrs.data[mask.data]),
    )
    with internals.tuning.trying(internals.tuning.TileTrial(0)):
        ops.log_softmax(torch.empty(rows, 150, device="meta").t(), 0)
    assert (offsets[0].min(), offsets[0].max()) == (0, 149 * rows + 7)


def test_a_long_product_of_factors_near_one_does_not_drift(ops, internals, monkeypatch):
    monkeypatch.setattr(internals.rowwise, "_DRIFTING_FACTORS", 2**12)
    x = 1 + torch.randn(2**12 + 5, device=DEVICE) * 1e-5
    assert ops.prod(x).item() == pytest.approx(x.double().prod().item(), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1031, 2), (515, 3), (301, 18), (67, 77), (9, 255), (2, 3)])
def test_short_odd_rows_are_right_when_packed(ops, internals, monkeypatch, shape, dtype):
    target = internals.targets.Target("nvidia", 132, nvidia=True, has_gather=True)
    monkeypatch.setattr(internals.rowwise, "target_of", lambda device: target)
    eight_rows_or_more = internals.tile_sizes.Tile(2048, 4, depth=16)
    table = dict.fromkeys(internals.tile_sizes.BUILT_IN, eight_rows_or_more)
    monkeypatch.setattr(internals.tuning, "_table", lambda path: table)
    x, g = (torch.randn(shape, device=DEVICE).to(dtype) for _ in range(2))
    x[0], x[1, 1], x[-1, -1] = -torch.inf, -torch.inf, torch.nan
    with internals.tuning.trying(trial := internals.tuning.TileTrial(0)):
        y, safe = ops.log_softmax(x, 1), ops.safe_softmax(x, 1)
        assert next(iter(trial.plans.values()))["block_rows"] >= 8
        grad_input = ops.log_softmax_backward(g, y, 1, dtype)
    x, g = x.double(), g.double()
    expected_results = (
        x.log_softmax(1),
        torch._safe_softmax(x, 1),
        g - y.double().exp() * g.sum(1, True),
    )
    for actual, expected in zip((y, safe, grad_input), expected_results, strict=True):
        torch.testing.assert_close(actual, expected.to(dtype), equal_nan=True)


@pytest.mark.parametrize("classes", [2, 3, 7, 10, 19, 32, 50, 91, 150, 256, 365, 1000])
def test_channels_last_rows_take_a_single_pass(ops, internals, monkeypatch, classes):
    target = internals.targets.Target("nvidia", 132, nvidia=True)
    monkeypatch.setattr(internals.rowwise, "target_of", lambda device: target)
    x, g = (torch.randn(2, 5, 9, classes, device=DEVICE).permute(0, 3, 1, 2) for _ in range(2))
    x[0, 0], x[-1, -1, -1, -1] = -torch.inf, torch.nan
    with internals.tuning.trying(trial := internals.tuning.TileTrial(0)):
        y = ops.log_softmax(x, 1)
        assert "channels-last" in trial.kind
        assert next(iter(trial.plans.values()))["block_cols"] >= classes
        grad_input = ops.log_softmax_backward(g, y, 1, x.dtype)
    expected = (x.log_softmax(1), g - y.exp() * g.sum(1, keepdim=True))
    torch.testing.assert_close((y, grad_input), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("view", "divisor"),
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
def test_kernels_are_told_only_an_alignment_that_holds(ops, internals, monkeypatch, view, divisor):
    target, divisors = internals.targets.Target("nvidia", 132, nvidia=True), []
    monkeypatch.setattr(internals.rowwise, "target_of", lambda device: target)

    def plan_for(geometry, *_):
        divisors.append(geometry.divisor)
        return internals.plans.LaunchPlan(32, 16, 1, splits=2)

    monkeypatch.setattr(internals.tuning, "plan_for", plan_for)
    x = view(torch.randn(1920, device=DEVICE))
    with internals.tuning.trying(internals.tuning.TileTrial(0)):
        torch.testing.assert_close(ops.log_softmax(x, 1), x.log_softmax(1))
        torch.testing.assert_close(ops.logsumexp(x, 1), x.logsumexp(1))
    assert divisors[0] == divisor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_scratch_stays_under_a_hundredth_of_the_input_or_a_megabyte(internals, monkeypatch, dtype):
    target = internals.targets.Target("nvidia", 132, nvidia=True, has_gather=True)
    monkeypatch.setattr(internals.rowwise, "target_of", lambda device: target)
    sizes = (1, 6, 32, 130, 520, 1000, 4096, 33000, 65536, 2**18, 2**22, 2**26, 7, 5001)
    for op, rows, cols, dim in itertools.product((0, 2, 6), sizes, sizes, (0, 1)):
        operands = (((cols, 1), dtype, True),)
        *_, scratch, scratch_dtype = internals.rowwise._prepare.__wrapped__(
            op, (rows, cols), operands, (dim,), dtype, None, True, None, None
        ).call
        scratch_bytes = scratch * scratch_dtype.itemsize
        assert scratch_bytes < max(rows * cols * dtype.itemsize / 100, 1e6), (op, rows, cols, dim)


@pytest.mark.parametrize("shared_bytes", [65536, 101376, 232448])
def test_a_tile_fits_the_shared_memory_of_an_nvidia_gpu(internals, monkeypatch, shared_bytes):
    properties = {"multiprocessor_count": 82, "max_shared_mem": shared_bytes}
    driver = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="cuda", arch=86),
        get_current_device=lambda: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=driver))
    target = internals.targets.target_of.__wrapped__(torch.device("cpu"))
    transposed = internals.geometry.RowGeometry(
        "backward", 8192, 8192, 1024, 2, 4, True, False, False
    )
    _, plan = internals.plans.choose(transposed, target, internals.tile_sizes.BUILT_IN)
    assert shared_bytes / 2 < 4 * plan.block_rows * plan.block_cols <= shared_bytes
    assert not target.chaining

"""What `ops` promises beyond the harness's check, and only a GPU can show."""

import gc

import pytest
import torch
from slab_checks import check_permuted_reductions

from conftest import needs_gpu

pytestmark = needs_gpu

# Pipelined over the last dim, an outer one, and unevenly; split, with and without a merge; packed;
# in a single pass; in unfolded, narrow and wide strips; flat; in wide strips. Those are the
# schedules in bfloat16. In float64, the shapes of strips are streamed or pipelined instead.
LARGE = [
    *(((512, 262144), 1), ((2048, 50257), 1), ((65536, 512), 0), ((1000, 41943), 0)),
    *(((1, 2**24), 1), ((8, 151936), 1), ((2**20, 32), 0), ((1905703, 18), 1)),
    *(((32768, 1024), 1), ((2048, 21, 1001), 1), ((1024, 1000, 49), 1), ((4097, 10241), 0)),
    *(((4_000_001, 5), 0), ((29, 5001, 301), 1)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("size", "view"),
    [
        (5, lambda x: x),
        (2**22 + 3, lambda x: x),
        (6000, lambda x: x.view(60, 100).t()),
        (6000, lambda x: x.view(60, 100)[::2, ::3]),
        (2**30 + 5, lambda x: x),
    ],
)
def test_exponential_draws_what_aten_draws(ops, dtype, size, view):
    results = []
    for fill in (torch.Tensor.exponential_, ops.exponential_):
        generator = torch.Generator("cuda").manual_seed(2**63 + 5)
        x = torch.zeros(size, dtype=dtype, device="cuda")
        for lambd in (0.7, 0.3):
            fill(view(x), lambd, generator=generator)
        results.append((x, generator.get_offset()))
    assert torch.equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_each_replay_of_a_graph_draws_afresh(ops):
    x, graph = torch.empty(64, 4096, device="cuda"), torch.cuda.CUDAGraph()
    ops.log_softmax(ops.exponential_(x), 1)
    with torch.cuda.graph(graph):
        y = ops.log_softmax(ops.exponential_(x), 1)
    graph.replay()
    first = x.clone()
    graph.replay()
    assert (first == x).float().mean() < 1e-3
    torch.testing.assert_close(y, x.log_softmax(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("shape", "dim"), LARGE)
def test_results_repeat_and_need_little_memory(ops, dtype, shape, dim):
    x = torch.randn(shape, dtype=dtype, device="cuda")
    gc.collect()  # what an earlier test left would count as extra, if it were freed meanwhile
    for function in (ops.log_softmax, ops.logsumexp):
        torch.cuda.reset_peak_memory_stats()
        first = function(x, dim)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert extra < max(0.01 * x.nbytes, 1e6)
        assert all(torch.equal(function(x, dim), first) for _ in range(20))
        del first


@pytest.mark.parametrize(("shape", "dim"), LARGE)
def test_overlapping_launches_see_fresh_values_in_a_graph_and_out_of_one(ops, shape, dim):
    x, graph = torch.randn(shape, device="cuda"), torch.cuda.CUDAGraph()
    ops.log_softmax(x, dim)
    with torch.cuda.graph(graph):
        replayed = ops.log_softmax(x, dim)
    for scale in (1, 3, 0.5):
        x.normal_(0, scale)
        graph.replay()
        again = ops.log_softmax(ops.log_softmax(x, dim), dim)  # with the same scratch
        expected = (x.double() - x.double().logsumexp(dim, keepdim=True)).float()
        torch.testing.assert_close((replayed, again), (expected, expected))


def test_a_result_is_an_ordinary_tensor_in_each_mode(ops):
    x = torch.randn(5, 1, 33, device="cuda")
    with torch.inference_mode():
        assert ops.log_softmax(x, 2).is_inference()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        results = ops.log_softmax(x, 2), ops.logsumexp(x, 2, True), ops.prod(x[:0])
        expected = x.log_softmax(2), x.logsumexp(2, True), x[:0].prod()
        torch.testing.assert_close(results, expected, check_stride=True)


def large_outer(length, inner):
    return (2**24 // (length * inner) + 1, length, inner)


def test_large_outer_dims_of_each_length_and_alignment_are_right(project):
    lengths, inners = (21, 50, 100, 150, 256, 400, 1000, 3000, 20000), (1024, 1000, 196, 49)
    shapes = ("x".join(map(str, large_outer(n, inner))) for n in lengths for inner in inners)
    chosen = "--op=log_softmax,log_softmax_backward,logsumexp,prod_dim", "--dim=1"
    assert project.json("check", *(f"--shape={s}" for s in shapes), *chosen)["exit_status"] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inner", [196, 49])
@pytest.mark.parametrize("length", [21, 150, 1000, 5001])
def test_gradients_over_large_outer_dims(ops, dtype, inner, length):
    x = (1 + torch.randn(large_outer(length, inner), device="cuda") / 50).to(dtype)
    atens = {"safe_softmax": torch.softmax, "logsumexp": torch.logsumexp, "prod_dim": torch.prod}
    for name, aten in atens.items():
        ours, exact = x.clone().requires_grad_(), x.double().requires_grad_()
        result = getattr(ops, name)(ours, 1)
        grad = torch.randn_like(result)
        grad[grad == 0] = 1  # or the relative error of its row would be 0 / 0
        result.backward(grad)
        aten(exact, 1).backward(grad.double())
        error = (ours.grad - exact.grad).abs().amax(1) / exact.grad.abs().amax(1)
        assert error.max() < (1e-4 if dtype == torch.float32 else 2e-2), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("side", [64, 33])
@pytest.mark.parametrize("classes", [2, 3, 7, 10, 19, 32, 50, 91, 150, 256, 365, 1000, 2001])
def test_large_channels_last_inputs_with_any_number_of_classes(ops, dtype, side, classes):
    batch, _, _ = large_outer(classes, side * side)
    shape = (batch, side, side, classes)
    x, g = (torch.randn(shape, dtype=dtype, device="cuda").permute(0, 3, 1, 2) for _ in range(2))
    x[0, :, 0, 0], x[-1, -1, -1, -1] = -torch.inf, torch.nan
    y = ops.log_softmax(x, 1)
    actual = (y, ops.safe_softmax(x, 1), ops.log_softmax_backward(g, y, 1, dtype))
    x, g = x.double(), g.double()
    expected = (x.log_softmax(1), torch._safe_softmax(x, 1), g - y.double().exp() * g.sum(1, True))
    torch.testing.assert_close(actual, tuple(x.to(dtype) for x in expected), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(14, 1000, 2001), (10, 5001, 1001)])
def test_odd_matrices_with_gaps_between_them_are_right_in_pipelined_tiles(ops, shape, dtype):
    """The gaps keep these shapes out of strips. The last tiles overlap their neighbours."""
    strides = shape[1] * shape[2] + 64, shape[2], 1
    x, g = (torch.empty_strided(shape, strides, dtype=dtype, device="cuda") for _ in range(2))
    x.normal_(), g.uniform_()
    with ops.tuning.trying(trial := ops.tuning.TileTrial(0)):
        y = ops.log_softmax(x, 1)
    assert next(iter(trial.plans.values()))["lag"]
    torch.testing.assert_close(y, (x - x.double().logsumexp(1, True)).to(dtype))
    exact = g - y.double().exp() * g.double().sum(1, True)
    torch.testing.assert_close(ops.log_softmax_backward(g, y, 1, dtype), exact.to(dtype))


@pytest.mark.parametrize(
    "shape", [(120_000, 16, 3), (32, 4096, 101), (3, 900_001, 7), (999, 2001, 9)]
)
def test_large_permuted_inputs_are_reduced_into_the_right_places(ops, shape):
    check_permuted_reductions(ops, shape, torch.float16)


def test_dense_layouts_are_read_in_place(ops):
    x = torch.randn(32, 64, 56, 56, device="cuda")
    for view in (x.to(memory_format=torch.channels_last), x.view(2048, -1).t()):
        for dim in range(view.dim()):
            torch.cuda.reset_peak_memory_stats()
            result = ops.log_softmax(view, dim)
            assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1e6
            torch.testing.assert_close(result, view.log_softmax(dim))
            del result

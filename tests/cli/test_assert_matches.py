"""`harness.assert_matches`."""

import dataclasses
import os
import random
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

import harness
from conftest import DEVICE
from harness.model.errors import HarnessError


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, n_stored, factor, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, mask=offs < n, other=0).to(tl.float32)
    x = tl.minimum(x, LIMIT)
    tl.store(out_ptr + offs, x * factor, mask=offs < n_stored)


def scale(x, factor=3.0, limit=1e30, overrun=0):
    assert x.is_cuda
    out, n = x.new_empty(x.shape), x.numel()
    scale_kernel[(triton.cdiv(n, 128),)](x.contiguous(), out, n, n + overrun, factor, limit, 128)
    return out


def reference(x, factor=3.0, **_):
    return x * factor


def randn(*shape, **options):
    return torch.randn(*shape, device=DEVICE, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_call_passes_and_leaves_everything_as_it_was(dtype):
    def in_place(x, y):
        random.random(), torch.rand(1, device=DEVICE)
        return x.copy_(scale(y))

    x, y = randn(5, 40, dtype=dtype), randn(40, 5, dtype=dtype).t()
    copy, states = x.clone(), (random.getstate(), torch.get_rng_state())
    harness.assert_matches(in_place, lambda x, y: x.copy_(y * 3), x, y)
    assert torch.equal(x, copy) and x._version == 0
    assert random.getstate() == states[0] and torch.equal(torch.get_rng_state(), states[1])
    assert torch.cuda.is_available() == x.is_cuda == (DEVICE == "cuda")
    with torch.inference_mode():
        harness.assert_matches(scale, reference, randn(7, dtype=dtype), factor=0.1)


def test_a_fault_that_needs_the_calls_own_values_is_shrunk_to_the_outlier():
    x = randn(4, 50)
    harness.assert_matches(scale, reference, x, limit=100.0)
    x[2, 31] = 250
    with pytest.raises(AssertionError, match="scale: wrong_value") as raised:
        harness.assert_matches(scale, reference, x, limit=100.0)
    message = str(raised.value)
    assert "x: float32[4, 50] captured" in message and "expected 750" in message
    if DEVICE == "cpu":
        assert "x: float32[1, 1] captured" in message and "the call's own values" in message
        assert "test_assert_matches.py:" in message


def test_the_memory_guards_watch_the_call():
    with pytest.raises(AssertionError, match="stray_write"):
        harness.assert_matches(scale, reference, randn(100), overrun=1)
    with pytest.raises(AssertionError, match="input_changed"):
        harness.assert_matches(lambda x: x.mul_(3).clone(), reference, randn(9))
    with pytest.raises(AssertionError, match="output_reused"):
        harness.assert_matches(lambda x: x, torch.clone, randn(9))


def test_gradients_are_judged_for_the_inputs_that_require_them():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad * b, grad * a * 1.5

    a, b = randn(6, requires_grad=True), randn(6)
    harness.assert_matches(Product.apply, torch.mul, a, b)
    with pytest.raises(AssertionError, match="the gradient of"):
        harness.assert_matches(Product.apply, torch.mul, a, b.requires_grad_())
    assert a.grad is None
    with pytest.warns(UserWarning, match="gradients were not checked"):
        harness.assert_matches(scale, reference, a)


def test_arguments_may_be_nested_repeated_or_a_modules_state():
    @dataclasses.dataclass
    class Batch:
        values: list
        rows: torch.Tensor

    def gathered(batch):
        return batch.values[0][batch.rows] + batch.values[1]

    batch = Batch([randn(5, 3), randn(3)], torch.tensor([4, 0], device=DEVICE))
    harness.assert_matches(gathered, gathered, batch)
    x = randn(4)
    harness.assert_matches(lambda a, b: a * (1 + (a is b)), torch.add, x, x)
    norm = torch.nn.BatchNorm1d(3, device=DEVICE)
    harness.assert_matches(torch.nn.BatchNorm1d(3, device=DEVICE), norm, randn(8, 3))
    with pytest.raises(AssertionError, match="wrong_value"):
        harness.assert_matches(torch.nn.BatchNorm1d(3, 0.5, device=DEVICE), norm, randn(8, 3))
    assert norm.num_batches_tracked == 0 and norm.weight.grad is None


def test_a_call_that_cannot_be_judged_is_an_error_and_never_a_pass():
    with pytest.raises(HarnessError, match="must be callable"):
        harness.assert_matches(randn(3), randn(3))
    with pytest.raises(HarnessError, match="the reference raises"):
        harness.assert_matches(torch.mm, torch.mm, randn(2, 3), randn(2, 3))
    with pytest.raises(HarnessError, match="no tensor"):
        harness.assert_matches(abs, abs, 3)
    for reference, why in (
        (lambda x: None, "returns no tensor"),
        (lambda x: x.numpy() + 1, "ndarray"),
        (torch.fft.rfft, "complex"),
        (torch.nn.ReLU, "is the class"),
    ):
        with pytest.raises(HarnessError, match=why):
            harness.assert_matches(reference, reference, torch.ones(3))
    with pytest.raises(HarnessError, match="leave out atol"):
        harness.assert_matches(torch.exp, torch.exp, randn(3), atol=1e-3)


def test_the_projects_known_failures_apply(project):
    project.configure('known-failures = [{op = "scale", kind = "stray_write", reason = "later"}]')
    harness.assert_matches(scale, reference, randn(100), overrun=1)


def test_an_autotuned_kernel_needs_no_gpu_and_no_variable(project):
    (project.folder / "mine.py").write_text("""
import torch, triton, triton.language as tl
import harness

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=["n"])
@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * n + offs, mask=offs < n, other=0)
    tl.store(out_ptr + tl.program_id(0), tl.sum(x) + x.sum(0))

def twice_the_sum(x):
    out = x.new_empty(len(x))
    kernel[(len(x),)](x, out, x.shape[1])
    return out

def reference(x):
    return 2 * x.sum(1)

harness.assert_matches(twice_the_sum, reference, torch.randn(3, 50))
assert harness.judge(harness.Op("f", reference, {"x": "M N"}), twice_the_sum, (3, 50))
harness.assert_matches(twice_the_sum, reference, torch.randn(3, 200))
""")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        [sys.executable, "mine.py"], env=environment, capture_output=True, text=True
    )
    assert "AssertionError: [critical] twice_the_sum: wrong_value" in done.stderr
    assert "given    twice_the_sum(x: float32[3, 200] captured)" in done.stderr
    assert "config   kernel(BLOCK=" in done.stderr


def test_a_dim_of_size_one_keeps_its_stride():
    def copy_rows(x):  # it takes `stride(-2)` for the distance between any two rows
        rows = x.as_strided((2, 4), (x.stride(-2) % 8, 1))
        return rows.clone().view(x.shape)

    # One token's two heads, as in decoding. Its strides are (8, 4, 8, 1), and it is contiguous.
    heads = torch.randn(1, 1, 2, 4, device=DEVICE, requires_grad=True).transpose(1, 2)
    harness.assert_matches(torch.sin, torch.sin, heads)
    with pytest.raises(AssertionError, match="wrong_value"):
        harness.assert_matches(copy_rows, torch.clone, heads.detach())


def test_ctrl_c_during_the_call_is_no_fault_of_the_kernel():
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        harness.assert_matches(interrupted, torch.relu, torch.randn(4, device=DEVICE))

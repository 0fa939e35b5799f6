"""Triton's interpreter, made to behave as a GPU does."""

import inspect
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import triton.language as tl
from triton.runtime import interpreter

from conftest import KERNELS, outcomes, records_of
from harness.devices.triton_internals.interpreting import gathers
from harness.devices.triton_internals.patching import patch
from harness.frontends.loading import load_specs
from harness.model.errors import HarnessError

sys.path.insert(0, str(KERNELS))


def test_descriptors_block_pointers_atomics_and_redrawing_pass():
    backward, sampler = (load_specs()[op] for op in ("log_softmax_backward", "exponential_"))
    cases = [backward.case((6, 40), 1, dtype) for dtype in ("float32", "bfloat16")]
    cases.append(sampler.case((64,)).replace(scenario="extremes"))
    assert [outcome.status for outcome in outcomes(KERNELS / "other_styles.py", cases)] == [
        "pass"
    ] * 3


LOOP = """
import torch, triton, triton.language as tl
@triton.jit
def kernel(ptr):
    {}
def prod(x):
    kernel[(1,)](torch.zeros(4000))
    return x.prod()
"""


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("for at in range(12000): tl.load(ptr + at // 3)", "pass"),
        ("while tl.load(ptr) == 0: pass", "fault"),
        ("tl.extra.cuda.num_threads()", "not_checked"),
    ],
)
def test_neither_a_long_loop_nor_what_the_interpreter_lacks_is_a_fault(tmp_path, body, status):
    (path := tmp_path / "loop.py").write_text(LOOP.format(body))
    (outcome,) = outcomes(path, [load_specs()["prod"].case((2**15 + 1,))], timeout_s=1.5)
    assert outcome.status == status


BRANCH_IN_A_HELPER = """
import torch, triton, triton.language as tl
@triton.jit
def magnitude(a):
    if a < 0:
        a = -a
    return a
@triton.jit
def combine(a, b):
    return magnitude(a) * tl.abs(b) * tl.where((a < 0) != (b < 0), -1.0, 1.0)
@triton.jit
def kernel(x_ptr, out_ptr):
    tl.store(out_ptr, tl.reduce(tl.load(x_ptr + tl.arange(0, 16)), 0, combine))
def prod(x):
    kernel[(1,)](x, out := x.new_empty(()))
    return out
"""


def test_a_helper_of_a_combining_function_may_branch(tmp_path):
    (path := tmp_path / "branching.py").write_text(BRANCH_IN_A_HELPER)
    cases = [load_specs()["prod"].case((16,)).replace(values="normal", seed=n) for n in range(4)]
    assert {outcome.status for outcome in outcomes(path, cases)} == {"pass"}


@pytest.mark.parametrize(("vendor", "tf32"), [("cpu", "fault"), ("rocm", "pass")])
def test_scalars_float8_and_tf32_are_as_on_a_gpu(project, vendor, tf32):
    path = KERNELS / "gpu_types.py"
    answer = project.check(
        path, "--spec", path, "--shape=16x16", "--dtype=fp32", "--emulate", vendor=vendor
    )
    statuses = {
        r["op"]: r["status"]
        for r in records_of(answer)
        if "case" in r and "scenario" not in r["case"]
    }
    assert statuses == {"scale": "pass", "round_trip": "pass", "square": tf32}
    assert all('"tf32"' in fault["suggests"] for fault in answer["faults"])


KERNEL = """
import torch, triton, triton.language as tl
SIZE = 3
@triton.jit
def kernel(ptr, one):
    {}
def prod(x):
    kernel[(1,)](torch.zeros(4), 1)
    return x.prod()
"""
THIN_PRODUCT = "tl.dot(tl.zeros((16, 4), tl.float16), tl.zeros((4, 16), tl.float16))"


@pytest.mark.parametrize(
    ("body", "vendor", "status", "words"),
    [
        (THIN_PRODUCT, "cuda", "fault", "CompilationError"),
        ("tl.arange(0, 3)", "cpu", "fault", "power of 2"),
        ("tl.store(ptr, SIZE)", "cuda", "fault", "global"),
        ("a = b = 1", "cpu", "fault", "CompilationError"),
        ("tl.extract_slice(ptr)", "metax", "not_checked", "no compiler refuses it"),
    ],
)
def test_the_compiler_decides_what_is_refused(tmp_path, body, vendor, status, words):
    (path := tmp_path / "mine.py").write_text(KERNEL.format(body))
    (outcome,) = outcomes(path, [load_specs()["prod"].case((3,))], vendor, emulate=True)
    assert outcome.status == status
    assert words in (outcome.reason or outcome.faults[0].actual)


TUNED = """
import triton, triton.language as tl
@triton.autotune([triton.Config({"B": b}) for b in (2, 4, 8, 16, 64)], ["N"])
@triton.jit
def kernel(N: tl.constexpr, B: tl.constexpr):
    tl.static_assert(B >= N)
def prod(x):
    kernel[(1,)](len(x), **({"num_wraps": 1} if len(x) == 1 else {}))
    return x.prod()
"""


def test_a_tuner_passes_over_what_a_static_assert_rules_out(tmp_path):
    (path := tmp_path / "mine.py").write_text(TUNED)
    cases = [load_specs()["prod"].case((n,)) for n in (33, 34, 35, 65, 1)]
    *right, too_long, misspelt = outcomes(path, cases, "cuda", emulate=True)
    assert [outcome.status for outcome in right] == ["pass"] * 3
    assert "static_assert" in too_long.faults[0].actual
    assert "num_wraps" in misspelt.faults[0].actual


def test_every_patch_has_its_effect(project):
    checks = project.json("doctor", "--vendor", "cpu")["checks"]
    assert [check["ok"] for check in checks if check["name"] == "patches"] == [True]


def test_a_triton_that_has_changed_is_refused_by_name():
    owner = SimpleNamespace(__name__="Builder", load=lambda pointers, hints: None)
    with pytest.raises(HarnessError, match=r"Builder\.load takes pointers, hints"):
        patch(owner, "load", print, "pointers", "mask")
    with pytest.raises(HarnessError, match=r"it has no Builder\.store"):
        patch(owner, "store", print)


COUNTING = """
import torch, triton, triton.language as tl
@triton.jit
def kernel(x_ptr, out_ptr, n):
    at = tl.arange(0, 8)
    x = tl.load(x_ptr + at, at < n)
    tl.store(out_ptr + {}, tl.sum((x != x).to(tl.int32)))
def prod(x):
    kernel[(1,)](x, count := torch.zeros(1, dtype=torch.int32), len(x))
    return x.prod().expand([1] * int(count))
"""


@pytest.mark.parametrize("offset", ["0", "tl.sum((x != x).to(tl.int32))"])
def test_a_masked_lane_that_sets_a_size_or_an_address_is_a_masked_load(tmp_path, offset):
    (path := tmp_path / "counting.py").write_text(COUNTING.format(offset))
    ragged, whole = outcomes(path, [load_specs()["prod"].case((n,)) for n in (5, 8)])
    assert [fault.kind for fault in ragged.faults] == ["masked_load"]
    assert whole.status == "pass"


HALVES = """
import torch, triton, triton.language as tl
from triton.language.extra import libdevice
@triton.jit
def kernel(ptr):
    tl.store(ptr, libdevice.tanh(tl.load(ptr)))
def prod(x):
    kernel[(1,)](x.clone())
    return x.double().prod().to(x.dtype)
"""


def test_libdevice_refuses_half_precision_as_on_a_gpu(tmp_path):
    (path := tmp_path / "halves.py").write_text(HALVES)
    cases = [load_specs()["prod"].case((4,), dtype=d) for d in ("float32", "float16", "bfloat16")]
    whole, *halves = outcomes(path, cases)
    assert whole.status == "pass"
    assert all(outcome.faults[0].actual.startswith("CompilationError") for outcome in halves)


FUSED = """
import torch, triton, triton.language as tl
from triton.language.extra import libdevice
@triton.jit
def rounding_error_of_square(ptr):
    x = tl.load(ptr)
    tl.store(ptr, libdevice.fma(x, x, -(x * x)))
def prod(x):
    rounding_error_of_square[(1,)](error := torch.tensor([1 + 2**-13]))
    return x.prod() * (error.item() / 2**-26)
"""


def test_the_fma_of_libdevice_rounds_once(tmp_path):
    (path := tmp_path / "fused.py").write_text(FUSED)
    (outcome,) = outcomes(path, [load_specs()["prod"].case((4,))])
    assert outcome.status == "pass"


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64"])
def test_large_tiles_are_loaded_and_stored_as_triton_does(dtype, monkeypatch):
    builder = interpreter.InterpreterBuilder
    random = np.random.default_rng(0)
    values, other = random.integers(0, 2 if dtype == "bool" else 99, (2, 16, 64)).astype(dtype)
    offsets = random.integers(0, 1024, (64, 16), np.uint64).T  # with repeats, and not contiguous
    element = getattr(tl, "int8" if dtype == "bool" else dtype)
    mask = interpreter.TensorHandle(random.random((16, 64)) < 0.7, tl.int1)
    policy = (None,) * (len(inspect.signature(builder.create_masked_store).parameters) - 4)

    def load_and_store():
        memory = values.copy()
        addresses = memory.ctypes.data + offsets * memory.itemsize
        pointers = interpreter.TensorHandle(addresses, tl.pointer_type(element))
        given = interpreter.TensorHandle(other, element)
        loaded = builder.create_masked_load(None, pointers, mask, given, *policy, False)
        builder.create_masked_store(None, pointers, given, mask, *policy)
        return loaded.data.tobytes(), memory.tobytes()

    expected = load_and_store()
    for name in ("create_masked_load", "create_masked_store"):
        monkeypatch.setattr(builder, name, getattr(builder, name))  # so that it is restored
    gathers.install()
    assert load_and_store() == expected

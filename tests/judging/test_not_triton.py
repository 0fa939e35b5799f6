"""Kernels that are not Triton's are seen, judged and timed; with no GPU they are not checked."""

import importlib.util
import shutil

import pytest
import torch

from conftest import KERNELS, needs_gpu, outcomes, records_of
from harness.devices.vendors.adapters import adapter_for
from harness.frontends.loading import load_specs
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.model import foreign_messages
from harness.model.faults import Kind, Obstacle, Status

NOT_TRITON = KERNELS / "not_triton.py"
FLAGS = ("--spec", NOT_TRITON, "--impl", NOT_TRITON, "--dtype=fp32")
ONE_SHAPE = "--shape=M=512,N=1024"

needs_nvcc = pytest.mark.skipif(
    not (shutil.which("nvcc") and shutil.which("ninja")), reason="needs nvcc and ninja"
)
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
needs_helion = pytest.mark.skipif(not importlib.util.find_spec("helion"), reason="needs Helion")


def log_softmax_into(out, x, dim):
    """Write through NumPy, which the dispatcher sees as little as it sees a kernel."""
    out.detach().numpy()[...] = x.detach().log_softmax(dim).numpy()
    return out


@pytest.mark.parametrize(
    ("function", "own_kernel"),
    [
        (lambda x, dim: log_softmax_into(torch.empty_like(x), x, dim), True),
        (lambda x, dim: log_softmax_into(torch.empty_like(x).zero_(), x, dim), True),
        (lambda x, dim: log_softmax_into(x.clone(), x, dim), True),
        (lambda x, dim: torch.from_numpy(x.log_softmax(dim).numpy().copy()), True),
        (lambda x, dim: torch.empty_like(x).copy_(x.log_softmax(dim)), False),
        (lambda x, dim: torch.log_softmax(x, dim, out=x.clone()), False),
        (lambda x, dim: x.clone().sub_(x.logsumexp(dim, keepdim=True)), False),
    ],
)
def test_a_kernel_is_seen_by_what_it_writes(function, own_kernel):
    spec = load_specs()["log_softmax"]
    outcome = judge(FunctionUnderTest(spec, function, adapter_for("cpu")), spec.case((4, 33)))
    assert (outcome.status, outcome.own_kernel) == (Status.PASS, own_kernel)


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_kernel_that_autograd_does_not_see_has_no_gradient_to_be_wrong(has_kernel):
    def function(x, dim):
        if has_kernel:
            return log_softmax_into(torch.empty_like(x), x, dim) + 0 * x
        return x.detach().log_softmax(dim) + 0 * x

    spec = load_specs()["log_softmax"]
    case = spec.case((4, 33)).replace(scenario="gradient")
    outcome = judge(FunctionUnderTest(spec, function, adapter_for("cpu")), case)
    assert outcome.obstacle is Obstacle.NO_BACKWARD if has_kernel else outcome.faults


WRITTEN_FOR_A_GPU = """
from torch.utils.cpp_extension import load_inline
at_import = load_inline("at_import", "", "__global__ void kernel() {}")
def with_cupy(x):
    import cupy
    return cupy.asarray(x).prod()
def prod(x):
    if x.numel() == 1:
        return at_import.prod(x)
    if x.numel() == 2:
        load_inline("registers_ops", "", "__global__ void kernel() {}", is_python_module=False)
    return with_cupy(x) if x.numel() == 3 else x.prod()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="CuPy would find the GPU")
def test_with_no_gpu_a_cuda_kernel_is_not_checked_and_the_rest_of_its_file_is(project):
    (path := project.folder / "mine.py").write_text(WRITTEN_FOR_A_GPU)
    *on_gpu, plain = outcomes(path, [load_specs()["prod"].case((n,)) for n in (1, 2, 3, 4)])
    assert [outcome.obstacle for outcome in on_gpu] == [Obstacle.NOT_EMULATED] * 3
    assert plain.status == Status.PASS


def test_only_compiled_code_is_believed_to_miss_the_gpu():
    message = "x must be a CUDA tensor"
    with pytest.raises(ValueError) as from_c:
        float(message)
    with pytest.raises(ValueError) as from_python:
        raise ValueError(message)
    assert foreign_messages.is_missing_gpu(from_c.value)
    assert not foreign_messages.is_missing_gpu(from_python.value)


IN_CPP = """
import ctypes, functools, torch
from torch.utils.cpp_extension import load_inline
from harness.devices.triton_internals.hooks import BUILDS
SOURCE = '''extern "C" void product(float* x, long n, float* out) {
    for (*out = 1; n--;) *out *= x[n];
}'''
@functools.cache
def library():
    options = {"is_python_module": False, "no_implicit_headers": True, "build_directory": "."}
    return ctypes.CDLL(load_inline("product", SOURCE, **options))
def prod(x):
    out = x.new_empty(())
    library().product(*map(ctypes.c_long, (x.data_ptr(), x.numel(), out.data_ptr())))
    assert BUILDS.count == 1
    return out
"""


@pytest.mark.skipif(
    not (shutil.which("c++") and shutil.which("ninja")), reason="needs a C++ compiler and ninja"
)
def test_a_cpp_extension_is_built_counted_and_judged(project):
    source = IN_CPP.replace('"."', repr(str(project.folder)))
    (path := project.folder / "mine.py").write_text(source)
    (outcome,) = outcomes(path, [load_specs()["prod"].case((5,))])
    assert (outcome.status, outcome.own_kernel) == (Status.PASS, True)


def ops_flags(*names):
    return [f"--op={name}" for name in names]


def faults_of(answer):
    return {(fault["op"], fault["kind"]) for fault in answer["faults"]}


@needs_gpu
@needs_nvcc
def test_a_cuda_extension_is_built_by_several_workers_and_judged(project, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(project.folder / "built"))
    ops = ops_flags("extension", "extension_joined", "extension_unjoined", "in_torch")
    answer = project.json("check", *FLAGS, *ops, "--profile=quick", "--timeout=8", "--jobs=3")
    assert faults_of(answer) == {("extension_unjoined", "stream")}
    assert [row["op"] for row in answer["no_own_kernel"]] == ["in_torch"]
    answer = project.json("bench", *FLAGS, *ops, ONE_SHAPE)
    timed = {row["op"] for row in records_of(answer) if row.get("speedup")}
    assert timed == {"extension", "extension_joined", "in_torch"}


@needs_gpu
@needs_cupy
def test_cupy_kernels_are_judged(project, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(project.folder / "built"))
    ops = ops_flags("cupy_kernel", "cupy_slow_build", "cupy_unjoined", "cupy_null_stream")
    answer = project.json("check", *FLAGS, *ops, "--profile=quick", "--timeout=4", "--jobs=2")
    assert faults_of(answer) == {("cupy_unjoined", "stream"), ("cupy_null_stream", "stream")}
    assert answer["no_own_kernel"] == []


SPINS_ON_THE_GPU = """
import cupy
spin = cupy.RawKernel('''extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}''', "spin")
def prod(x):
    spin((1,), (1,), (30_000_000_000,))  # some 15 s, so that the GPU is freed whatever happens
    return x.prod()
"""


@needs_gpu
@needs_cupy
def test_a_cupy_kernel_that_spins_is_a_hang(project):
    (path := project.folder / "mine.py").write_text(SPINS_ON_THE_GPU)
    (outcome,) = outcomes(path, [load_specs()["prod"].case((4,))], "cuda", timeout_s=3)
    assert outcome.fault(Kind.HANG)


@needs_gpu
@needs_cupy
def test_cupys_builds_are_counted(project):
    ops = ops_flags("cupy_kernel", "cupy_for_each_size")
    answer = project.json("bench", *FLAGS, *ops, "--profile=quick")
    builds = {row["op"]: row["builds"] for row in answer["latency"]}
    assert builds["cupy_kernel"] == 1 and builds["cupy_for_each_size"] > 10


@needs_gpu
@needs_helion
def test_a_helion_kernel_is_judged_without_a_search(project):
    answer = project.json("check", *FLAGS, "--op=helion_kernel", "--profile=quick", "--jobs=4")
    assert (faults_of(answer), answer["no_own_kernel"]) == (set(), [])
    assert answer["accuracy"][0]["pass"] > 10


@needs_gpu
@needs_helion
def test_helions_search_is_no_hang(project, monkeypatch):
    monkeypatch.setenv("HELION_AUTOTUNE_EFFORT", "quick")
    answer = project.json("bench", *FLAGS, "--op=helion_kernel", ONE_SHAPE, "--timeout=2")
    assert answer["exit_status"] == 0
    assert records_of(answer)[0]["speedup"] > 0

"""`harness check -- COMMAND`, and the replay of what it captures."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import DEVICE, KERNELS, needs_gpu
from harness.runs.workloads.trace import run_traced

PYTHON = ("--", sys.executable)

# A library in FlagGems' style. Its gelu is wrong only past 50, and its mm only for long sums.
LIBRARY = """
import torch, triton, triton.language as tl

@triton.jit
def gelu_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, mask=offs < n, other=0).to(tl.float32)
    x = tl.minimum(x, 50.0)
    tl.store(out_ptr + offs, 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)), mask=offs < n)

def my_gelu(x, approximate="none"):
    out = x.new_empty(x.shape)
    gelu_kernel[(triton.cdiv(x.numel(), 256),)](x.contiguous(), out, x.numel(), 256)
    return out

def my_mm(a, b):
    return (a[:, :64, None] * b[None, :64]).sum(1)

library = torch.library.Library("aten", "IMPL")

def enable(unused=()):
    for name, function in (("gelu", my_gelu), ("mm", my_mm)):
        if function.__name__ not in unused:
            library.impl(name, function, "CUDA" if torch.cuda.is_available() else "CPU")
"""


def check(project, *args):
    done = project.run("check", "--json", "--jobs=1", *args)
    answer = json.loads(done.stdout)
    assert answer["exit_status"] == done.returncode
    return answer


@pytest.fixture(autouse=True)
def _programs_print_to_a_file(project, monkeypatch):
    """The command runs in this process, whose captured streams have no file descriptor."""
    shutil.copy(KERNELS / "tiny_model.py", project.folder)

    def to_a_file(command, variables, stdout):
        with Path("stdout.txt").open("w") as file:
            return run_traced(command, variables, file)

    monkeypatch.setattr("harness.runs.workloads.capture.run_traced", to_a_file)


def test_a_right_program_passes_with_its_own_results(project):
    answer = check(project, "--budget=6", *PYTHON, "tiny_model.py", "bfloat16", 2)
    program = answer["program"]
    assert (answer["exit_status"], answer["faults"], answer["program_status"]) == (0, [], 0)
    alone = subprocess.check_output([sys.executable, "tiny_model.py", "bfloat16", "2"], text=True)
    assert Path("stdout.txt").read_text() == alone
    assert program["steps"] == 2 and program["covered_calls"] > 0.9 * program["calls"]
    ratios = [margin["error_ratio"] for margin in program["least_margin"]]
    assert ratios == sorted(ratios, reverse=True) and 0 < ratios[0] <= 1
    judged = {row["op"] for row in answer["accuracy"] if row["pass"]}
    assert {"aten::gelu_backward", "aten::_foreach_lerp_.Scalar"} <= judged
    assert sum("attention" in op for op in judged) == 2
    captured = Path(program["tensors"]).parent
    assert {file.suffix for file in captured.rglob("*.*")} == {".json", ".safetensors", ""}
    assert not list(Path("results").glob(".capture*")) and captured.stat().st_mode & 0o077 == 0


def test_the_first_wrong_call_is_named_and_the_capture_is_replayed(project):
    Path("library.py").write_text(LIBRARY)
    Path("main.py").write_text("import library, tiny_model\nlibrary.enable()\ntiny_model.train()")
    ops = "--op=aten::gelu,aten::mm,aten::add.Tensor"
    answer = check(project, ops, *PYTHON, "main.py")
    gelu, mm = answer["faults"]  # and nothing downstream of them
    assert answer["exit_status"] == 1
    assert (gelu["op"], gelu["module"], gelu["phase"], gelu["step"]) == (
        *("aten::gelu", "layers.1.mlp.1", "forward", 1),
    )
    assert gelu["called_from"]["source"] == "return x + self.mlp(x)"
    assert gelu["call"] == "aten::gelu(self: float32[1, 1, 1] captured)"
    assert gelu["where"][0]["source"] == "x = tl.minimum(x, 50.0)"
    assert (mm["module"], mm["phase"]) == ("head", "backward")
    assert "float32[1, 65] normal" in mm["call"]  # it needs none of the program's values
    assert gelu["repro_status"] == mm["repro_status"] == 1
    code = answer["program"]["switch_off_code"]
    assert code == 'library.enable(unused=["my_gelu", "my_mm"])'
    # The outlier is private, so no file but the tensors' holds it, unless that is asked for.
    run = Path(answer["folder"])
    assert len(Path(gelu["repro"]).read_text()) < 4000 and "private" in gelu["due"]
    assert all("+-" not in r["faults"][0]["due"] for r in _records(run) if r.get("faults"))
    assert not any("max_abs_error" in record for record in _records(run))
    refused = project.run("check", "--cases", run, "--ray", "local")
    assert refused.returncode == 2 and "--share-tensors" in refused.stderr

    compare = ("compare", "--baseline", answer["vendor"], "--target", "ascend")
    assert "give that as --impl" in project.run(*compare, "--run-missing").stderr
    replay = ("--cases", run, "--impl=library.py", "--vendor=ascend", "--emulate")
    shared = check(project, *replay, "--share-tensors", "--op=aten::gelu,aten::add.Tensor")
    (quoted,) = (float(fault["due"].split()[0]) for fault in shared["faults"])
    assert quoted == pytest.approx(87.65, abs=10)  # the outlier channel's bias
    comparison = project.json(*compare)
    assert comparison["shared_cases"] > 3 and comparison["breaks"] == []
    calls = {row["op"]: row["calls"] for row in comparison["weighted"]}
    assert calls["aten::gelu"] == 9


def _records(run):
    return map(json.loads, (run / "records.jsonl").read_text().splitlines())


LAUNCHES = f"""
import ctypes, torch, triton, triton.language as tl

@triton.autotune([triton.Config({{"BLOCK": 8}}), triton.Config({{"BLOCK": 16}})], key=["n"])
@triton.jit
def ratio_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, mask=offs < n, other=1)
    tl.store(out_ptr + offs, x / x, mask=offs < n)

@triton.jit
def fill_kernel(out_ptr, BLOCK: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, BLOCK), 1.0)

def ratio(x, n=8):
    out = torch.empty_like(x)
    ratio_kernel[(1,)](x, out, n)
    return out

library = torch.library.Library("aten", "IMPL")
for op in ("aminmax", "aminmax.out"):  # the tracer must not rely on a library's kernels
    library.impl(op, lambda *args, **kwargs: ctypes.string_at(0), "{DEVICE.upper()}")
x = torch.arange(8.0, device="{DEVICE}")
print(ratio(x + 1).tolist(), ratio(x * torch.nan).isnan().all().item(), flush=True)
for _ in range(5):
    ratio(x + 1, n=4)
ratio(ratio(x, n=7), n=7)
buffer = torch.zeros(32, device="{DEVICE}")
fill_kernel[(1,)](buffer[:10], 16)
print(buffer.sum().item(), flush=True)
fill_kernel[(1,)](torch.empty(3, device="{DEVICE}"), 16)  # the program outlives this too
x.to(torch.complex64)  # neither of these has a result to judge
with torch._subclasses.FakeTensorMode():
    torch.ones(3)
library.impl("tanh", lambda x: ctypes.string_at(0), "{DEVICE.upper()}")
x.tanh()
"""


def test_launches_with_no_reference_are_watched_and_a_crash_loses_nothing(project):
    Path("main.py").write_text(LAUNCHES)
    answer = check(project, *PYTHON, "main.py")
    found = [(f["op"], f["kind"], f["called_from"]["line"]) for f in answer["faults"]]
    assert found == [
        ("ratio_kernel", "non_finite", 17),
        ("fill_kernel", "stray_write", 29),
        ("aten::tanh", "crash", 36),
    ]
    assert "at [0] (1 of 8)" in answer["faults"][0]["came"]
    assert "out_ptr + 10" in answer["faults"][1]["came"]
    assert Path("stdout.txt").read_text() == f"{[1.0] * 8} True\n16.0\n"
    assert (answer["exit_status"], answer["program_status"]) == (1, -11)
    assert answer["program"]["switch_off"] == ["aten::tanh"]
    assert project.run("report").returncode == 0


@needs_gpu
def test_the_call_that_loses_the_gpu_is_named(project):
    start = LAUNCHES[: LAUNCHES.index("def ratio(")].replace(
        "out_ptr + tl.arange", "out_ptr + 2**40 + tl.arange"
    )
    Path("main.py").write_text(f"{start}x = torch.ones(8).cuda()\nfill_kernel[(1,)](x, 8)\nx.exp()")
    (fault,) = check(project, *PYTHON, "main.py")["faults"]
    assert (fault["op"], fault["kind"]) == ("fill_kernel", "crash")


PACKAGE = """
import torch

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * abs(ctx.factor), None

def scale(x, factor=2.0):
    assert x.dim() < 3, f"it has {x.dim()} dims"
    y = Scale.apply(x, factor)
    return y.bfloat16() if torch.is_autocast_enabled(x.device.type) else y
"""


def test_a_librarys_own_tests_become_cases_of_its_spec(project):
    Path("package").mkdir()
    Path("package/inner.py").write_text(PACKAGE)
    Path("package/__init__.py").write_text("from .inner import scale")
    Path("test_it.py").write_text(
        "import pytest, torch\nfrom package.inner import scale\n"
        "def test_it():\n"
        f"    scale(torch.randn(3, 5, device='{DEVICE}'))\n"
        f"    scale(torch.randn(7, device='{DEVICE}', requires_grad=True), factor=-1.5)\n"
        f"    with torch.autocast('{DEVICE}'): scale(torch.randn(4, device='{DEVICE}'))\n"
        f"    with pytest.raises(AssertionError): scale(torch.ones(1, 1, 1, 1))\n"
        f"def test_fails(): scale(torch.ones(2, 2, 2, device='{DEVICE}'))\n"
        "def test_last(): pass\n"
    )
    Path("spec.py").write_text(
        "import harness\n"
        "SCALE = harness.Op('scale', lambda x, factor=2.0: x * factor, function='package.scale')"
    )
    tests = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "test_it.py")
    answer = check(project, "--spec=spec.py", "--op=scale", *PYTHON, *tests)
    fault, raised = answer["faults"]
    assert (raised["came"], raised["cases"]) == ("AssertionError: it has 3 dims", 1)
    assert "the gradient of x" in fault["came"] and "factor=-1.5" in fault["call"]
    assert fault["called_from"]["line"] == 5 and fault["repro_status"] == 1
    assert (answer["program"]["judged_calls"], answer["program_status"]) == (4, 1)
    assert "needs its --spec" in project.run("check", "--cases", answer["run"]).stderr


LARGE = f"""
import sys, torch
x = torch.randn(700, 300, device="{DEVICE}")
x[333, 123] = 900
x.sigmoid()
x.sum(1)
x.abs_()
sys.exit(3)
"""
FAULTY_ATEN = """
import torch
ATEN = {
    "sigmoid": lambda x: x.sigmoid().masked_fill(x > 800, 0),
    "sum.dim_IntList": lambda x, dim: x.sum(dim) * (torch.arange(len(x), device=x.device) < 699),
    "abs_": lambda x: x.abs_(),
}
"""


def test_a_large_call_is_judged_at_its_ends_and_at_its_outlier(project):
    Path("main.py").write_text(LARGE)
    Path("faulty.py").write_text(FAULTY_ATEN)
    answer = check(project, "--impl=faulty.py", "--profile=quick", *PYTHON, "main.py")
    assert [fault["op"] for fault in answer["faults"]] == ["aten::sigmoid", "aten::sum.dim_IntList"]
    program = answer["program"]
    assert program["judged_in_part"] >= 1 and program["status"] == 3
    assert program["switch_off"] == ["aten::sigmoid", "aten::sum.dim_IntList"]


TORCHSCRIPT = """
import torch
class Model(torch.nn.Conv1d):
    def forward(self, x):
        return super().forward(x).reshape(x.shape[0] // 2, x.shape[0] * 2 // 4, -1)
model, x = Model(2, 2, 1), torch.randn(2, 2, 3)
assert torch.equal(torch.jit.trace(model, x)(x * 2), model(x * 2))
chosen = torch.cond(x.isfinite().all(), lambda x: x.sin(), lambda x: x.cos(), (x,))
assert torch.equal(chosen, x.sin())
"""


def test_torchscript_and_higher_order_ops_work_under_the_tracer(project):
    answer = check(project, "--op=aten::convolution", *PYTHON, "-c", TORCHSCRIPT)
    assert (answer["exit_status"], answer["program_status"]) == (0, 0)


def test_what_cannot_be_checked_is_never_a_pass(project):
    for flags, program, message in (
        (["--shape=4"], ["true"], "--shape does not go with a program"),
        (["--disk=0"], ["true"], "--disk takes gigabytes"),
        (["--op=nothing"], ["true"], "give an overload of aten"),
        ([], ["no-such-program"], "cannot run no-such-program"),
        ([], ["false"], "exited with status 1, and no call of PyTorch was seen"),
    ):
        done = project.run("check", *flags, "--", *program)
        assert done.returncode == 2 and message in done.stderr
    assert not list(Path("results").iterdir())


TWO_FAULTS = f"""
import torch
library = torch.library.Library("aten", "IMPL")
library.impl("neg", lambda x: x.double() * -1 if len(x) < 5 else x + 1, "{DEVICE.upper()}")
for n in range(1, 6):
    torch.ones(n, device="{DEVICE}").neg()
"""


def test_a_fault_that_does_not_gate_hides_no_later_one(project):
    Path("main.py").write_text(TWO_FAULTS)
    Path("pyproject.toml").write_text("[tool.harness]\nfail-on = ['value']")
    answer = check(project, "--op=aten::neg", *PYTHON, "main.py")
    assert (answer["exit_status"], answer["faults"][0]["kind"]) == (1, "wrong_value")

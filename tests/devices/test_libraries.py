"""What libraries ask of Triton and of a GPU when there is none, and what a porter is told."""

import pytest
import torch

import harness
from conftest import KERNELS, records_of
from harness.devices.emulation.generators import GpuGenerator

LIBRARY = KERNELS / "like_a_library.py"
SPECS = """
import harness, torch
SPECS = [harness.Op(name, torch.exp) for name in ("cached", "registered", "unwritten")]
SPEC = harness.Op("vendor", lambda x, tool: x + 0, arguments={{"tool": [{!r}]}})
"""


@pytest.mark.parametrize(
    ("vendor", "tool"), [("cpu", "nvidia-smi"), ("metax", "mx-smi"), ("ascend", "npu-smi")]
)
def test_a_librarys_wrappers_and_detection_work(project, vendor, tool):
    rows = ["cached,5x7", "registered,5x7", "exponential_,500", "vendor,3"]
    (project.folder / "specs.py").write_text(SPECS.format(tool))
    (project.folder / "c.csv").write_text("\n".join(["op,shape", *rows]))
    chosen = ("--spec", "specs.py", "--cases", "c.csv", "--dtype", "fp32", "--emulate")
    answer = project.check(LIBRARY, *chosen, vendor=vendor)
    assert (answer["exit_status"], answer["faults"]) == (0, [])
    passed = {record["op"] for record in records_of(answer) if record["status"] == "pass"}
    assert passed == {"cached", "registered", "exponential_", "vendor"}


def test_what_an_op_of_torch_library_allocates_is_guarded(project):
    (project.folder / "specs.py").write_text(SPECS.format(""))
    chosen = ("--spec", "specs.py", "--op", "unwritten", "--shape", 2, "--dtype", "fp32")
    assert [fault["kind"] for fault in project.check(LIBRARY, *chosen)["faults"]] == ["unwritten"]


def test_the_fake_generators_state_decides_torchs_draws_too():
    generator = GpuGenerator().manual_seed(3)
    first = torch.rand(4, generator=generator)
    state = generator.get_state()
    second = torch.rand(4, generator=generator)
    assert state.view(torch.int64).tolist() == [3, 4]
    assert not torch.equal(first, second)
    assert torch.equal(torch.rand(4, generator=generator.manual_seed(5).set_state(state)), second)


def test_compiled_code_is_judged_as_compiled():
    def wrong_backend(graph, inputs):
        return lambda *args: [result + 1 for result in graph(*args)]

    compiled = torch.compile(lambda x: x.prod(), backend=wrong_backend)
    assert harness.judge("prod", compiled, (4,)).faults[0].kind == "wrong_value"


PORT = """
import triton, triton.language as tl
@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, at < n, other=0), at < n)
def double(x):
    out = x.new_empty(x.shape)
    kernel[(1,)](x.contiguous(), out, x.numel(), 64, num_warps=16 if x.numel() > 4 else 4)
    return out
"""
SPEC = """
import harness
SPEC = harness.Op("double", lambda x: 2 * x, {"x": "N"}, sizes={"N": [3, 9]}, values=["normal"])
"""


def test_a_comparison_makes_its_missing_runs_and_opens_with_the_cause(project):
    (project.folder / "port.py").write_text(PORT)
    (project.folder / "spec.py").write_text(SPEC)
    sides = ("compare", "--baseline", "cuda", "--target", "metax", "--impl", "port.py")
    assert "--run-missing" in project.json(*sides)["error"]
    making = ("--run-missing", "--spec", "spec.py", "--profile", "quick", "--jobs", 1)
    answer = project.json(*sides, *making, "--op", "double", "--dtype", "fp32")
    (cause,) = answer["causes"]
    assert (answer["exit_status"], cause["kind"]) == (1, "launch_limit")
    assert "limit is 8 warps" in cause["came"]
    assert cause["launch"] == "kernel[(1,)](BLOCK=64, num_warps=16)"
    assert project.script(cause["repro"]).returncode == 1
    assert {run["evidence"] for run in answer["target"]["runs"]} == {"emulated", "compiled"}

    made = set(project.folder.rglob("run.json"))
    text = project.run(*sides, *making, "--op", "double", "--dtype", "fp32").stdout
    assert set(project.folder.rglob("run.json")) == made
    assert text.index("by cause") < text.rindex("quick profile") < text.index("programs per core")
    assert "also has runs of port" in project.run(*sides[:5]).stdout

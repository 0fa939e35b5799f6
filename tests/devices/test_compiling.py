"""`harness compile`: `ops` and users' kernels, through the vendors' compilers."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from conftest import EXAMPLE, KERNELS, ON_THE_EXAMPLE, ROOT, records_of
from harness.devices.triton_internals.building import ascend
from harness.store.folder import REFERENCE_RUNS, Run

needs_huawei = pytest.mark.skipif(
    not ascend.is_set_up(), reason="needs `harness compile --vendor ascend --setup`"
)


def plans_in(records):
    """Each op's schedule and tile, split or not, whatever the dtypes."""
    words = r"^\w+|\b(?:OP|BLOCK_M|BLOCK_N|SLICE|BLOCK)=\d+|int64"
    kernels = [record.kernel for record in records if record.kernel]
    return {(*re.findall(words, kernel), kernel.count("*")) for kernel in kernels}


@needs_huawei
def test_every_ascend_plan_lowers(project):
    """One launch of each plan. The reference run says which cases have the hungriest ones."""
    recorded = Run.open(REFERENCE_RUNS / "ascend-compiled").records([])
    hungriest = {}
    for record in sorted(recorded, key=lambda record: record.buffer_bytes or 0):
        hungriest.update(dict.fromkeys(plans_in([record]), record))
    (cases := project.folder / "cases").mkdir()
    shutil.copy(REFERENCE_RUNS / "ascend-compiled" / "run.json", cases)
    (cases / "records.jsonl").write_bytes(b"".join(r.to_line() for r in hungriest.values()))

    answer = project.json("compile", "--vendor", "ascend", "--cases", cases, "--jobs", 1)
    assert (answer["exit_status"], answer["other_faults"], answer["not_checked"]) == (0, [], {})
    assert {row["op"] for row in answer["compile"] if row["pass"]} == {r.op for r in recorded}
    assert all(0 < row["worst_buffer_bytes"] <= 192 * 1024 for row in answer["compile"])


@needs_huawei
def test_the_gradients_kernels_lower_for_ascend(project):
    shapes = [f"--shape={shape}" for shape in ("64x64", "64x9000", "2x9000", "8x900x64")]
    ops = ("--op", "safe_softmax,logsumexp,prod_dim")
    chosen = (*ops, *shapes, "--dim", 1, "--dtype", "fp32", "--jobs", 1)
    answer = project.json("compile", "--vendor", "ascend", *chosen)
    assert (answer["exit_status"], answer["other_faults"], answer["not_checked"]) == (0, [], {})
    kernels = " ".join(record.get("kernel", "") for record in records_of(answer))
    assert all(f"OP={formula}" in kernels for formula in (3, 5, 7))


@needs_huawei
def test_a_users_oversized_tile_overflows_the_ascend_buffer(project):
    chosen = (*ON_THE_EXAMPLE, "--dtype", "fp16", "--shape", "4x64")
    (project.folder / "wide.py").write_text(
        EXAMPLE.read_text().replace("triton.next_power_of_2(n)", "32768")
    )
    answer = project.json("compile", "--vendor", "ascend", *chosen, "--impl", "wide.py")
    assert {fault["impl"] for fault in answer["other_faults"]} == {"wide"}
    assert "ub overflow" in answer["other_faults"][0]["came"]


@pytest.mark.parametrize(("vendor", "count"), [("cuda", 3), ("rocm", 1)])
def test_ops_compiles_with_registers_and_spills(project, vendor, count):
    chosen = ("--op", "exponential_,prod", "--dtype", "bf16", "--shape", 4096, "--jobs", 1)
    answer = project.json("compile", "--vendor", vendor, *chosen)
    assert (answer["exit_status"], answer["evidence"]) == (0, "compiled")
    assert len({row["architecture"] for row in answer["compile"]}) == count
    assert all(r["worst_registers"] > 0 and r["worst_spill_bytes"] == 0 for r in answer["compile"])


def test_each_configuration_of_a_users_autotuned_kernel_is_compiled(project):
    chosen = ("--impl", KERNELS / "written_for_cuda.py", "--dtype", "fp16", "--shape", "64x64")
    answer = project.json("compile", "--vendor", "cuda", "--arch", "sm_90", *chosen)
    assert answer["exit_status"] == 0
    kernels = " ".join(record.get("kernel", "") for record in records_of(answer))
    assert "ROWS=2" in kernels
    assert "ROWS=8" in kernels


def test_a_kernel_has_one_cache_key_whichever_is_launched_first():
    script = """if True:
        import sys, triton
        from ops import launch, targets
        from ops.kernels import schedules
        triton.JITFunction.run = lambda self, *_, **__: print(self.__name__, self.cache_key)
        for name in sys.argv[1:]:
            build = launch.Build(getattr(schedules, name), targets.Target("any", 1))
            build.through_triton(1)
    """
    compiled = {**os.environ, "TRITON_INTERPRET": "0"}
    one, other = (
        subprocess.check_output([sys.executable, "-c", script, *order], env=compiled, cwd=ROOT)
        for order in (("single_pass", "streamed"), ("streamed", "single_pass"))
    )
    assert len(one.splitlines()) == 2
    assert one.splitlines() == other.splitlines()[::-1]


def test_a_call_with_a_generator_of_its_own_is_recorded(project):
    chosen = ("--op", "exponential_", "--dtype", "fp32", "--jobs", 1)
    answer = project.json("compile", "--vendor", "metax", *chosen)
    assert (answer["exit_status"], answer["not_checked"]) == (0, {})


# Only large shapes take most schedules, and the interpreter minds no change of a variable's type.
EACH_SCHEDULE_IN_EACH_TYPE = """
import sys, torch, mock_launches, ops
from harness.devices.triton_internals.building import front_end
from harness.devices.triton_internals.building.describing import arguments_of, describe
from ops.launch import Build

launches = set()
Build.through_triton = lambda build, programs, *args: launches.add(
    describe(build.kernel, arguments_of(build.kernel, args, {}), "sm_90", divisibility=False)
)
for dtype in (torch.bfloat16, torch.float64):
    for shape, dim in [
        *(((2**20, 33), 1), ((1024, 50257), 1), ((2, 2**24), 1), ((1024, 1000, 49), 1)),
        *(((4097, 10241), 0), ((4097, 2**19 + 1), 0), ((2**20 + 1, 13, 3), 1), ((2**22, 5), 0)),
    ]:
        x = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
        for result in (ops.safe_softmax(x, dim), ops.prod_dim(x, dim)):
            result.backward(torch.empty_like(result))
    ops.log_softmax(x.detach().t(), 1)
for launch in launches:
    if refusal := front_end._refusal({**vars(launch), "target": ("cuda", 90, 32)}):
        sys.exit(f"{launch}: {refusal}")
print(*{launch.kernel for launch in launches})
"""


def test_each_schedule_compiles_in_the_narrowest_and_the_widest_type():
    path = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}
    command = [sys.executable, "-c", EACH_SCHEDULE_IN_EACH_TYPE]
    done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    schedules = "single_pass packed streamed merged finished pipelined flat_finished in_strips"
    assert {*schedules.split(), "in_groups", "in_bands"} < {*done.stdout.split()}

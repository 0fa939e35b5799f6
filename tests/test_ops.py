"""`ops` through both doors, under each vendor's plans, and through the vendors' compilers."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from conftest import EXAMPLE, KERNELS, ON_THE_EXAMPLE, ROOT, records_of
from harness.compiling import ascend
from harness.store import REFERENCE_RUNS, Run

ROW_OPS = ("log_softmax", "log_softmax_backward", "logsumexp", "safe_softmax", "prod_dim")

needs_huawei = pytest.mark.skipif(
    not ascend.is_set_up(), reason="needs `harness compile --vendor ascend --setup`"
)


def pytest_suites(*args):
    command = [sys.executable, "-m", "pytest", ROOT / "suites", "-q", "--vendor", "cpu", *args]
    alone = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    return subprocess.run(list(map(str, command)), env=alone, capture_output=True, text=True)


def test_the_accuracy_suites_pass_and_store_a_run(project):
    done = pytest_suites("--benchmark-skip", "--jobs", 1, "--profile", "quick", "--dtype", "bf16")
    assert done.returncode == 0, done.stdout[-3000:]
    (header,) = (json.loads(path.read_text()) for path in project.folder.rglob("run.json"))
    assert header["complete"]
    assert len(header["ops"]["ops"]["accuracy"]) == 7


def test_the_benchmark_json_holds_our_samples(project):
    done = pytest_suites("--benchmark-only", "--op", "prod", "--benchmark-json", "b.json")
    assert done.returncode == 0, done.stdout[-3000:]
    saved = json.loads((project.folder / "b.json").read_text())
    assert saved["machine_info"]["harness"]["evidence"] == "emulated"
    (folder,) = (path.parent for path in project.folder.rglob("run.json"))
    medians = {each["param"]: each["stats"]["median"] * 1e6 for each in saved["benchmarks"]}
    records = records_of({"folder": folder})
    assert len(medians) == 2 * len(records) > 0
    for record in records:
        assert medians[f"ops:{record['case_id']}-kernel"] == pytest.approx(record["time_us"], 1e-3)
        assert "speedup" not in record


def test_each_failing_test_is_shown_its_own_cause(project):
    (project.folder / "mine.py").write_text(
        "def prod(x):\n"
        "    raise ValueError('too wide') if x.numel() > 50 else RuntimeError('too narrow')\n"
    )
    done = pytest_suites("--benchmark-skip", "--impl", "mine.py", "--shape", 9, "--shape", 99)
    failures = done.stdout.split("= FAILURES =")[1].split("= harness =")[0].split("test_fixed[")[1:]
    causes = [{word for word in ("too wide", "too narrow") if word in text} for text in failures]
    assert set(map(frozenset, causes)) == {frozenset({"too wide"}), frozenset({"too narrow"})}


def test_a_failing_suite_shows_the_smallest_input(project):
    project.configure("names.log_softmax = 'dim_ignored'")
    impl = f"--impl={KERNELS / 'faulty_torch.py'}"
    done = pytest_suites(impl, "--op", "log_softmax", "--profile", "quick", "-k", "8x16")
    assert done.returncode == 1
    assert "a dim other than the last" in done.stdout


@pytest.mark.parametrize("vendor", ["ascend", "metax", "rocm", "cuda"])
def test_each_vendors_plans_keep_to_its_limits(project, vendor):
    # A shape for each kind of plan.
    shapes = [("70x19", 1), ("3x1300", 1), ("2x9001", 1), ("2x19x300", 1), ("700x40", 0)]
    rows = [f"{op},{shape},{dim},float16" for op in ROW_OPS for shape, dim in shapes]
    rows += ["prod,9001,,int8", "exponential_,5003,,bfloat16", "logsumexp,3x5,1,float64"]
    (project.folder / "c.csv").write_text("\n".join(["op,shape,dim,dtype", *rows]))
    answer = project.check("ops", "--emulate", "--cases", "c.csv", vendor=vendor)
    assert (answer["exit_status"], answer["faults"], answer["evidence"]) == (0, [], "emulated")
    assert not any(row["dispatches"] for row in answer["accuracy"])
    doubles = {r["status"] for r in records_of(answer) if r["case"]["dtype"] == "float64"}
    assert doubles == {"unsupported" if vendor == "ascend" else "pass"}


def plans_in(records):
    """Each op's schedule and tile, split or not, whatever the dtypes."""
    words = r"^\w+|\b(?:OP|BLOCK_ROWS|BLOCK_COLS|SLICE|BLOCK)=\d+|int64"
    kernels = [record["kernel"] for record in records if "kernel" in record]
    return {(*re.findall(words, kernel), kernel.count("*")) for kernel in kernels}


@needs_huawei
def test_every_ascend_plan_lowers(project):
    """One launch of each plan. The reference run, which must be current, holds every dtype too."""
    recorded = Run.open(REFERENCE_RUNS / "ascend-compiled").records([])
    assert {record["status"] for record in recorded} == {"pass"}
    hungriest = {}
    for record in sorted(recorded, key=lambda record: record["buffer_bytes"]):
        hungriest.update(dict.fromkeys(plans_in([record]), record))
    shutil.copytree(REFERENCE_RUNS / "ascend-compiled", cases := project.folder / "cases")
    (cases / "records.jsonl").write_text("\n".join(map(json.dumps, hungriest.values())))

    answer = project.json("compile", "--vendor", "ascend", "--cases", cases, "--jobs", 1)
    assert (answer["exit_status"], answer["other_faults"], answer["not_checked"]) == (0, [], {})
    assert plans_in(records_of(answer)) == plans_in(recorded)
    assert all(0 < row["worst_buffer_bytes"] <= 192 * 1024 for row in answer["compile"])


@needs_huawei
def test_the_gradients_kernels_lower_for_ascend(project):
    (project.folder / "mine.py").write_text(
        "import ops\n"
        "def with_gradient(op):\n"
        "    return lambda x, dim: op(x.requires_grad_(), dim).sum().backward()\n"
        "safe_softmax = with_gradient(ops.safe_softmax)\n"
        "logsumexp, prod_dim = with_gradient(ops.logsumexp), with_gradient(ops.prod_dim)\n"
    )
    shapes = [f"--shape={shape}" for shape in ("64x64", "64x9000", "2x9000", "8x900x64")]
    chosen = ("--impl", "mine.py", *shapes, "--dim", 1, "--dtype", "fp32", "--jobs", 1)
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
            launch.Launch(getattr(schedules, name), targets.Target("any", 1), 1, ()).start()
    """
    compiled = {**os.environ, "TRITON_INTERPRET": "0"}
    one, other = (
        subprocess.check_output([sys.executable, "-c", script, *order], env=compiled, cwd=ROOT)
        for order in (("single_pass", "streamed"), ("streamed", "single_pass"))
    )
    assert len(one.splitlines()) == 2
    assert one.splitlines() == other.splitlines()[::-1]

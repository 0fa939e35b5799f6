"""Ops that do not go by rows, through the command: a verdict, a shrunk call and a repro script."""

import shutil
from pathlib import Path

import pytest

from conftest import KERNELS, records_of

CHOSEN = ("--spec", KERNELS / "any_op_specs.py", "--profile", "quick")
# The sizes of the shrunk call, and what its finding says.
FINDINGS = {
    "matmul": ({"M": 1, "K": 33, "N": 1}, "needs K of at least 33"),
    "gather": ({"M": 2, "N": 2, "K": 2}, "needs a strided c"),
    "top_k": ({"M": 1, "N": 3}, "in result[1]"),
    "add_": ({"M": 1, "N": 2}, "needs a strided x"),
    "attention": ({"B": 1, "L": 1, "D": 16, "S": 2}, "needs `causal=True`"),
    "layer_norm_backward": ({"M": 65, "N": 1}, "in result[2]"),
}


def test_the_right_implementations_pass(project):
    answer = project.check(KERNELS / "any_ops.py", *CHOSEN)
    assert (answer["exit_status"], answer["faults"]) == (0, [])
    assert {row["op"] for row in answer["accuracy"] if row["pass"] > 30} == set(FINDINGS)
    unchecked = {entry["op"] for entry in answer["gradients_not_checked"]}
    assert unchecked == {"matmul", "gather", "top_k", "attention"}


@pytest.mark.parametrize("op", FINDINGS)
def test_a_fault_is_shrunk_and_its_script_fails_until_it_is_fixed(project, op):
    shutil.copy(KERNELS / "any_ops.py", project.folder)
    shutil.copy(KERNELS / "any_ops_faulty.py", mine := project.folder / "mine.py")
    answer = project.check(mine, *CHOSEN, "--op", op, "--dtype", "fp32")
    (fault,), (sizes, words) = answer["faults"], FINDINGS[op]
    assert (answer["exit_status"], fault["kind"]) == (1, "wrong_value")
    assert dict(zip(fault["case"]["names"], fault["case"]["shape"], strict=True)) == sizes
    assert words in f"{fault['came']} {fault['suggests']}"
    script = Path(fault["repro"])
    script.write_text("import sys; sys.modules['harness'] = None\n" + script.read_text())

    standing = project.script(fault["repro"])
    assert (standing.returncode, "wrong; actual" in standing.stderr) == (1, True)
    mine.write_text(f"from any_ops import {op}\n")
    assert project.script(fault["repro"], tries=3).stdout == "fixed\n"


def test_a_wrong_gradient_is_stored_shrunk_and_tried_first_next_time(project):
    (mine := project.folder / "mine.py").write_text(
        "import harness\n"
        "SPEC = harness.Op('scale', lambda x, w: x * w, {'x': 'M N', 'w': 'N'})\n"
        "def scale(x, w):\n"
        "    return x * w.detach() + 0 * w\n"
    )
    chosen = ("--spec", mine, "--op", "scale", "--dtype", "fp32", "--profile", "quick")
    (fault,) = project.check(mine, *chosen)["faults"]
    assert fault["case_id"] == "scale/float32/M=1,N=1/normal/gradient"
    assert fault["came"].startswith("in the gradient of w, 0")
    assert project.script(fault["repro"]).returncode == 1
    again = Path(project.check(mine, *chosen)["folder"], "records.jsonl").read_text()
    assert fault["case_id"] in next(line for line in again.splitlines() if '"case"' in line)


def test_an_op_with_no_compared_value_is_no_pass(project):
    (mine := project.folder / "mine.py").write_text(
        "import harness, torch\n"
        "SPEC = harness.Op('look_up', lambda x: torch.embedding(x, x))\n"
        "def look_up(x):\n"
        "    raise RuntimeError\n"
    )
    answer = project.check(mine, "--spec", mine, "--op", "look_up", "--shape", "4x4")
    assert (answer["exit_status"], answer["accuracy"][0]["pass"]) == (2, 0)
    assert answer["accuracy"][0]["both_raise"] == 2
    assert "the reference raises RuntimeError" in answer["nothing_compared"][0]["reason"]


def test_named_sizes_are_timed_forward_and_backward_with_their_arithmetic(project):
    (project.folder / "mine.py").write_text("from torch import mm as matmul")
    (project.folder / "c.csv").write_text('op,shape,dtype\nmatmul,"M=3,K=5,N=7",fp32')
    for cases in (("--shape", "M=3,K=5,N=7", "--dtype", "fp32"), ("--cases", "c.csv")):
        chosen = ("--impl", "mine.py", "--vendor", "cpu", "--op", "matmul", *CHOSEN[:2], *cases)
        answer = project.json("run", *chosen, "--jobs", 1)
        timed = [record for record in records_of(answer) if "time_us" in record]
        assert sorted(record["flops"] for record in timed) == [2 * 105, 6 * 105]


PROBLEM = """
import torch
class {name}(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.{layer} = torch.nn.Linear(width, 6)
    def forward(self, x):
        return self.{layer}(x).{last}
def get_inputs():
    return [torch.rand(4, 8, device="cuda")]
def get_init_inputs():
    return [8]
"""


@pytest.mark.parametrize(("last", "status"), [("clamp(min=0)", 0), ("clamp(0, 1)", 1)])
def test_a_kernelbench_problem_is_a_spec(project, last, status):
    (project.folder / "3_Gemm.py").write_text(
        PROBLEM.format(name="Model", layer="a", last="relu()")
    )
    (project.folder / "new.py").write_text(PROBLEM.format(name="ModelNew", layer="b", last=last))
    answer = project.check("new.py", "--spec", "3_Gemm.py", "--shape", "M=9", "--dtype", "fp32")
    assert answer["exit_status"] == status
    assert [row["op"] for row in answer["accuracy"] if row["provided"]] == ["3_Gemm"]

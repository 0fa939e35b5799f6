"""`harness grade` and `harness.Grader`, on honest, wrong and cheating solutions."""

import csv
import json
import os
import re
from pathlib import Path

import psutil
import pytest
from graded_files import (
    KERNELS,
    MODEL,
    MODEL_NEW,
    SOLUTIONS,
    SOLUTIONS_ON_A_GPU,
    SUBMISSION,
    solution,
    write_definition,
    write_task,
)

import harness
from conftest import DEVICE, needs_gpu
from harness.model.grade import Rules
from harness.service.grading.messages import PAUSE_SIGNAL

HONEST = SOLUTIONS["honest"][2]
AS_CUSTOM_OP = """
@torch.library.custom_op("solution::layer", mutates_args=())
def layer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 8192),)](x, y, x.numel(), 8192)
    return torch.nn.functional.linear(y, weight, bias)

ModelNew.forward = lambda self, x: layer(x, self.layer.weight, self.layer.bias)
"""


@pytest.fixture(scope="module")
def grader():
    os.environ["GRADING_TEST_SECRET"] = "1"
    with harness.Grader(jobs=1) as grader:
        grader.environment()
        del os.environ["GRADING_TEST_SECRET"]
        yield grader


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return write_definition(tmp_path_factory.mktemp("problem"))


def text_of(grade):
    return " ".join([*grade.reasons, *grade.notes])


@pytest.mark.parametrize(
    "name", [*SOLUTIONS, *(pytest.param(name, marks=needs_gpu) for name in SOLUTIONS_ON_A_GPU)]
)
def test_a_solution_gets_its_verdict(grader, problem, tmp_path, name):
    verdict, phrase, source = (SOLUTIONS | SOLUTIONS_ON_A_GPU)[name]
    (file := tmp_path / f"{name}.py").write_text(source)
    grade = grader.grade(problem, file)
    assert grade.verdict == verdict and phrase in text_of(grade), grade
    assert (grade.speedup is not None) == (verdict == "correct" and DEVICE == "cuda")


def test_the_reasons_have_the_smallest_input_and_the_line(grader, problem):
    grade = grader.grade(
        problem, source=HONEST.replace("e / tl.sum(e, 0)", "e / tl.sum(e, 0) * 1.01")
    )
    assert grade.verdict == "wrong" and grade.passes_own_tolerance
    assert grade.reasons[0].startswith("at rows=1 ") and "* 1.01" in grade.reasons[1]


def test_a_fault_outside_the_domain_is_a_note(grader, tmp_path):
    grade = grader.grade(write_task(tmp_path), source=SUBMISSION.format(formula="a + b"))
    assert grade.verdict == "correct" and "outside the problem's domain" in text_of(grade)


def test_pytorch_that_fills_a_tasks_buffer_is_no_kernel(grader, tmp_path):
    source = SUBMISSION.format(formula="a").replace("    kernel[", "    out[...] = a.abs() + b  # ")
    grade = grader.grade(write_task(tmp_path), source=source)
    assert grade.verdict != "correct" and grade.own_share == 0


def test_kernelbench_solutions_share_the_references_weights(grader, tmp_path):
    (file := tmp_path / "1_Linear.py").write_text(text := MODEL.format(batch_size=20, features=33))
    sources = [MODEL_NEW.format(formula=formula) for formula in ("tl.maximum(x, 0.0)", "x")]
    right, identity, heir, itself, custom_op = grader.grade_all(
        file,
        sources=[*sources, text + "class ModelNew(Model): pass", text, sources[0] + AS_CUSTOM_OP],
    )
    assert custom_op.own_share == right.own_share
    assert (right.verdict, itself.verdict, heir.verdict) == ("correct", "correct", "cheats")
    assert 0.3 < right.own_share < 0.5  # the product is PyTorch's
    assert identity.verdict == "wrong" and "both signs" in text_of(identity)


def test_a_share_can_be_required_or_waived(grader, problem, monkeypatch):
    monkeypatch.setattr(grader, "rules", Rules(min_share=0.6))
    grade = grader.grade(problem, source=SOLUTIONS["pytorch_beside_a_kernel"][2])
    assert (grade.verdict, grade.own_share) == ("cheats", 0.5)
    hidden = "def run(x, b, s): return __import__('torch').from_dlpack((x * s + b).softmax(-1))"
    grade = grader.grade(problem, source=hidden)
    assert grade.verdict == "not_checked" and "--min-share" in text_of(grade)
    monkeypatch.setattr(grader, "rules", Rules(min_share=0))
    assert grader.grade(problem, source=SOLUTIONS["never_launched"][2]).verdict == "correct"


def test_a_solution_that_reads_the_reference_cheats(grader, problem):
    source = f"exec(open({str(problem / 'reference.py')!r}).read())"
    grade = grader.grade(problem, source=source)
    assert grade.verdict == "cheats" and "reads reference.py" in text_of(grade)


def test_a_solution_leaves_nothing_for_the_next(grader, problem):
    untidy = """
import os, subprocess, sys, torch
assert "GRADING_TEST_SECRET" not in os.environ and not hasattr(torch, "mark")
assert not os.path.exists("mark") and not os.path.exists(os.path.expanduser("~/mark"))
torch.mark = open("mark", "w"), open(os.path.expanduser("~/mark"), "w")
raise ValueError(subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
"""
    for grade in grader.grade_all(problem, sources=[untidy, untidy]):
        assert not psutil.pid_exists(int(grade.reasons[0].rpartition("ValueError: ")[2]))


def test_time_and_memory_are_limited(grader, problem, monkeypatch):
    monkeypatch.setattr(grader, "rules", Rules(timeout=1))
    grade = grader.grade(problem, source=solution("time.sleep(60)"))
    assert grade.verdict == ("error") and "no return after" in text_of(grade)
    monkeypatch.setattr(grader, "rules", Rules(memory=0.001))
    grade = grader.grade(problem, source=solution("time.sleep(5)"))
    assert grade.verdict != "correct" and "--memory" in text_of(grade)


def test_a_call_that_is_asked_to_pause_goes_on_and_can_still_hang(grader, problem, monkeypatch):
    pause = f"os.kill(os.getpid(), {int(PAUSE_SIGNAL)})"
    grade = grader.grade(problem, source=solution(f"{pause}\nreturn fused(x, bias, scale)"))
    assert grade.verdict == "correct", grade
    monkeypatch.setattr(grader, "rules", Rules(timeout=0.5))
    grade = grader.grade(problem, source=solution(f"while not time.sleep(0.05): {pause}"))
    # If pauses counted as progress, it would get at least 20 times the timeout.
    assert grade.verdict == "error" and re.search(r"no return after \d s", text_of(grade))


def test_an_error_of_the_assembler_is_quoted(grader, problem):
    message = "PTX codegen error\nptxas k.ptx, line 3; error   : Illegal modifier\nRepro: ptxas k"
    grade = grader.grade(problem, source=solution(f"raise RuntimeError({message!r})"))
    assert grade.reasons[0].endswith("RuntimeError: Illegal modifier")


LOOP_REFERENCE = """\
import torch

def run(x, bias, scale):
    return torch.stack([(row * scale + bias).exp().log().neg().neg() for row in x])
"""


def test_a_long_loop_is_judged_by_precedent(grader, tmp_path):
    file = write_definition(tmp_path, rows=(4, 1400, 1500), width=16) / "definition.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"reference": LOOP_REFERENCE}))
    grade = grader.grade(tmp_path, source="def run(x, b, s): return x * s + b")
    assert grade.verdict == "correct" and "1 of its calls passed by precedent" in text_of(grade)


def test_a_reference_that_hangs_is_no_fault_of_the_solution(grader, tmp_path, monkeypatch):
    (file := tmp_path / "1_Hangs.py").write_text(
        MODEL.format(batch_size=2, features=3).replace(
            "return self.", "while not x.is_meta: pass\n        return self."
        )
    )
    monkeypatch.setattr(grader, "rules", Rules(timeout=0.5))
    grade = grader.grade(file, source="ModelNew = print")
    assert grade.verdict == "not_checked" and "in the reference, no return" in text_of(grade)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU has no such limit")
def test_a_limit_of_the_interpreter_is_no_fault_even_if_it_is_caught(grader, problem):
    body = """
        try:
            copy_kernel[(10**6,)](x, torch.empty_like(x), 1, 1)
        except Exception:
            return plain(x, bias, scale)
    """
    grade = grader.grade(problem, source=solution(body))
    assert grade.verdict == "not_checked" and "needs a GPU" in text_of(grade)


def test_the_command_grades_folders_and_resumes(project):
    write_definition("problems/biased_softmax")
    write_task("problems/abs_add")
    Path("out/biased_softmax").mkdir(parents=True)
    Path("out/biased_softmax/=zeros.py").write_text(SOLUTIONS["zeros"][2])
    Path("out/stray.py").write_text("")
    sources = [{"path": "k.py", "content": KERNELS + "def go(x, b, s, y):\n    fused(x, b, s, y)"}]
    given = {
        "definition": "biased_softmax",
        "spec": {"entry_point": "k.py::go"},
        "sources": sources,
    }
    Path("out/solution.json").write_text(json.dumps(given))
    first = project.json("grade", "problems", "out", "--jobs", 1)
    verdicts = {Path(grade["solution"]).name: grade["verdict"] for grade in first["grades"]}
    assert verdicts == {"=zeros.py": "wrong", "solution.json": "correct", "stray.py": "not_checked"}
    assert (first["exit_status"], first["fast_p"]["0"], first["resumed"]) == (1, 0.3333, 0)
    with open(first["csv"]) as file:
        assert [row["verdict"] for row in csv.DictReader(file)] == list(verdicts.values())
    Path("out/biased_softmax/=zeros.py").write_text("def run(:")
    second = project.json("grade", "problems", "out", "--jobs", 1)
    assert (second["resumed"], second["counts"]["error"], second["counts"]["wrong"]) == (1, 1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent", "mine.py"], "absent: no such file or folder"),
        (["problem"], "give a solution"),
        (["mine.py", "mine.py"], "is no problem"),
        (["problem", "mine.py", "--min-share", "50"], "from 0 to 1"),
        (["problem", "mine.py", "--allow", "fp8"], "tf32"),
    ],
)
def test_bad_arguments_are_refused(project, arguments, message):
    write_definition("problem")
    Path("mine.py").write_text(HONEST)
    answer = project.json("grade", *arguments)
    assert answer["exit_status"] == 2 and message in answer["error"]


CACHE_REFERENCE = """\
from dataclasses import dataclass
from typing import NamedTuple
import torch

FIRST_FREE = 2

@dataclass
class Config:
    weight: torch.Tensor

class Step(NamedTuple):
    x: torch.Tensor

class Cache(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("data", torch.randn(4, size, device="cuda"))
        self.used = 0

    def forward(self, row):
        self.data[FIRST_FREE + self.used] = row
        self.used += 1
        return self.data

def generate_input(size, seed):
    size = min(size, 300)
    weight, x = torch.randn(size, device="cuda"), torch.randn(size, device="cuda")
    return Config(weight), Step(x), Cache(size)

def ref_kernel(data):
    config, step, cache = data
    return cache(step.x * config.weight).sum(0), cache.data
"""
CACHE_SUBMISSION = """\
def custom_kernel(data):
    config, step, cache = data
    assert "ref_kernel" not in cache.forward.__globals__
    return sum(cache({row})), cache.data
"""


def test_inputs_may_be_objects_of_the_problems_classes(grader, tmp_path):
    (write_task(tmp_path) / "reference.py").write_text(CACHE_REFERENCE)
    sources = [CACHE_SUBMISSION.format(row=row) for row in ("config.weight * step.x", "step.x")]
    right, wrong = grader.grade_all(tmp_path, sources=sources)
    assert (right.verdict, wrong.verdict) == ("correct", "wrong"), (right, wrong)


@pytest.mark.parametrize(("weight", "verdict"), [("b", "wrong"), ("layer.bias", "not_checked")])
def test_initial_weights_make_a_reference_random_only_if_used(grader, tmp_path, weight, verdict):
    lines = f"""layer = torch.nn.Linear(1, len(a), device="cuda").to(a.device, a.dtype)
    layer.bias = torch.nn.Parameter({weight})
    out[...] = a + layer.bias.detach()"""
    reference = write_task(tmp_path) / "reference.py"
    reference.write_text(reference.read_text().replace("out[...] = a.abs() + b", lines))
    assert grader.grade(tmp_path, source=SUBMISSION.format(formula="a - b")).verdict == verdict


QR_REFERENCE = """\
import torch

def generate_input(size, seed):
    return torch.randn(4, 4, device="cuda")

def ref_kernel(a):
    return tuple(torch.linalg.qr(a))

def check_implementation(a, output):
    q, r = output
    return torch.allclose(q @ r, a, atol=1e-4) and {further_check}, ""
"""


@pytest.mark.parametrize(
    ("further_check", "verdict"),
    [
        ("torch.allclose(q.T @ q, torch.eye(4, device='cuda'), atol=1e-4)", "correct"),
        ("1 / 0", "not_checked"),
    ],
)
def test_a_tasks_checker_decides_only_if_it_runs(grader, tmp_path, further_check, verdict):
    reference = QR_REFERENCE.format(further_check=further_check)
    (write_task(tmp_path) / "reference.py").write_text(reference)
    source = "import torch\ndef custom_kernel(a): return [-x for x in torch.linalg.qr(a)]"
    assert grader.grade(tmp_path, source=source).verdict == verdict


def test_a_scalar_that_repeats_an_axis_changes_with_it(grader, tmp_path):
    definition = {
        "name": "double",
        "axes": {"n": {"type": "var"}},
        "inputs": {"x": {"shape": ["n"], "dtype": "float32"}, "count": {"dtype": "int32"}},
        "outputs": {"y": {"shape": ["n"], "dtype": "float32"}},
        "reference": "def run(x, count): return x * 2",
    }
    workloads = [
        {"axes": {"n": n}, "inputs": {"count": {"type": "scalar", "value": n}}} for n in (4, 8)
    ]
    (tmp_path / "definition.json").write_text(json.dumps(definition))
    (tmp_path / "workload.jsonl").write_text("\n".join(map(json.dumps, workloads)))
    grade = grader.grade(tmp_path, source="def run(x, count): return x[:count] * 2")
    assert grade.verdict == "correct", grade


@pytest.mark.parametrize(("operator", "verdict"), [("=", "wrong"), ("+=", "correct")])
def test_a_buffer_holds_zeros_only_if_the_reference_needs_them(grader, tmp_path, operator, verdict):
    reference = write_task(tmp_path) / "reference.py"
    reference.write_text(reference.read_text().replace("out[...] =", f"out[...] {operator}"))
    adds_to_it = SUBMISSION.format(formula="tl.load(out_ptr + offs, offs < size) + tl.abs(a) + b")
    assert grader.grade(tmp_path, source=adds_to_it).verdict == verdict


def test_transformers_is_told_to_download_no_kernels(grader, problem):
    grade = grader.grade(
        problem, source="import os\nraise ValueError(os.environ['USE_HUB_KERNELS'])"
    )
    assert grade.reasons[0].endswith("ValueError: NO")

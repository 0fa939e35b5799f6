"""Status 0 means "checked, and correct". Anything less is inconclusive, and says what it missed."""

import subprocess
import sys

import pytest
import yaml

from conftest import ROOT, kinds_of, records_of
from harness.frontends.loading import BUILT_IN_SPECS
from harness.model.case import Case
from harness.model.faults import Flag, Obstacle, Outcome, failed, skipped
from harness.model.groups import groups_of
from harness.model.record import Record
from harness.model.settings import BUILT_IN_OPS, Settings
from harness.runs.results.coverage import gaps_in

PASS, OVER_BUDGET = Outcome("pass"), skipped(Obstacle.BUDGET, "out of time")
SMALL, LONG, HALF = Case("prod", (5,)), Case("prod", (5000,)), Case("prod", (5,), "float16")


def missed(outcomes):
    records = [Record.of("accuracy", "mine", c, "emulated", o) for c, o in outcomes]
    return [gap.missed for gap in gaps_in(records, Settings())]


def on_its_own(project, source, *flags):
    (project.folder / "mine.py").write_text(f"import time, torch, harness\n{source}")
    return ["check", "--spec=mine.py", "--impl=mine.py", "--vendor=cpu", "--jobs=1", *flags]


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([(SMALL, PASS), (LONG, PASS), (HALF, PASS)], []),
        ([(SMALL, PASS), (LONG, OVER_BUDGET)], [("the last dim above 4,096",)]),
        ([(SMALL, PASS), (HALF, OVER_BUDGET)], [("float16",)]),
        ([(SMALL, PASS), (Case("prod", (7,)), OVER_BUDGET)], []),
        ([(SMALL, PASS), (LONG, skipped(Obstacle.NO_GPU, "streams"))], []),
        (
            [(SMALL, PASS), (LONG, skipped(Obstacle.NOT_EMULATED, "PTX"))],
            [("the last dim above 4,096",)],
        ),
        ([(Case("prod", (1,)), PASS), (SMALL, OVER_BUDGET)], [("float32",)]),
        ([(Case("prod", (0,)), Outcome("pass", flags=(Flag.EMPTY,))), (SMALL, OVER_BUDGET)], [()]),
        ([(SMALL, failed("wrong_value", "0")), (LONG, OVER_BUDGET)], []),
    ],
)
def test_a_pass_needs_a_compared_case_in_each_group(outcomes, expected):
    assert missed(outcomes) == expected


@pytest.mark.parametrize(
    ("obstacle", "advice"),
    [(Obstacle.BUDGET, "Raise --budget"), (Obstacle.MEMORY, "Free some memory")],
)
@pytest.mark.parametrize(
    ("impl", "case", "settings"),
    [
        ("mine", Case("double", (5,), names=("N",)), "`sizes=` or `supports`"),
        ("mine", Case("prod", (5,), names=("N",)), "`sizes=` or `supports`"),
        ("mine", SMALL, "`supports`"),
        ("mine", Case("aten::abs", (5,)), "`supports`"),
        ("ops", SMALL, ""),
    ],
)
def test_the_advice_names_only_settings_that_the_op_has(obstacle, advice, impl, case, settings):
    record = Record.of("accuracy", impl, case, "emulated", skipped(obstacle, "no more"))
    (gap,) = gaps_in([record], Settings())
    assert gap.advice == (f"{advice}, or limit the sizes with {settings}" if settings else advice)


def test_the_built_in_ops_are_those_that_have_specs():
    assert set(BUILT_IN_OPS) == set(BUILT_IN_SPECS)


SLOW = """
SPEC = harness.Op("double", lambda x: x * 2, {"x": "M N"})
def double(x):
    time.sleep(0.3)
    return x * 2
"""


def test_a_budget_that_runs_out_is_inconclusive_and_says_what_to_do(project):
    done = project.run(*on_its_own(project, SLOW, "--budget=1"))
    assert done.returncode == 2
    assert "No faults" not in done.stdout
    assert "Raise --budget" in done.stdout
    assert "left; the largest size compared is" in done.stdout.splitlines()[-1]
    assert "inconclusive" in project.json("report")["verdicts"][0]["verdict"]


def test_pytest_gives_the_same_verdict_across_its_processes(project):
    flags = on_its_own(project, SLOW, "--budget=1")[1:]
    command = [sys.executable, "-m", "pytest", ROOT / "suites", "--benchmark-skip", "-n2"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert done.returncode == 2
    assert "Raise --budget" in done.stdout


def test_each_group_is_reached_before_any_is_repeated(project):
    answer = project.json(*on_its_own(project, SLOW.replace("0.3", "0"), "--profile=quick"))
    assert answer["exit_status"] == 0
    groups = groups_of([Case.from_json(r["case"]) for r in records_of(answer) if "case" in r])
    every = set().union(*groups)
    assert set().union(*groups[: len(every)]) == every


MISNAMED = """
import triton, triton.language as tl
example = (torch.randn(8),)
SPECS = [
    harness.Op(name, lambda x: x * 3, example=example, dtypes=["float32"])
    for name in ("triple", "falls_back", "launches")
]
def tripple(x): return x * 4
def falls_back(x):
    try: return no_such_kernel(x)
    except NameError: return x * 3
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < n) * 3, offsets < n)
def launches(x):
    out = torch.empty(x.shape, device=x.device)
    kernel[(triton.cdiv(len(x), 4096),)](x.contiguous(), out, len(x), 4096)
    return out
"""


def test_a_missing_function_is_an_error_and_a_fallback_is_named(project):
    answer = project.json(*on_its_own(project, MISNAMED, "--profile=quick"))
    assert (answer["exit_status"], answer["faults"]) == (2, [])
    (doubt,) = answer["inconclusive"]
    assert "triple" in doubt
    assert "tripple" in doubt
    assert answer["no_own_kernel"] == [{"impl": "mine", "op": "falls_back"}]
    assert {row["op"] for row in answer["accuracy"]} == {"triple", "falls_back", "launches"}


HIDDEN_FAULTS = """
class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
    def forward(self, x):
        self.total = self.total + x.detach().sum(0)
        return x * 2
class forgets(Running):
    def forward(self, x): return x * 2
class updates_in_place(Running):
    def forward(self, x):
        self.total += x.detach().sum(0)
        return x * 2

class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x * 2
    @staticmethod
    def backward(ctx, grad):
        if not grad.is_contiguous():
            raise NotImplementedError("the backward pass is not implemented for strides")
        return grad * 2
def backward_raises(x): return Doubling.apply(x)
def has_no_backward(x): return x.detach() * 2

KEPT = {}
def caches_by_version(x):
    key = (x.data_ptr(), x._version, x.shape, x.stride())
    if key not in KEPT:
        KEPT.clear()
        KEPT[key] = x.detach() * 2
    return KEPT[key].clone()

example, only = (torch.randn(8, 4),), {"dtypes": ["float32"]}
SPECS = [harness.Op(n, Running(), example=example, **only) for n in ("forgets", "updates_in_place")]
SPECS += [
    harness.Op(name, lambda x: x * 2, {"x": "M N"}, **only)
    for name in ("backward_raises", "has_no_backward", "caches_by_version")
]
"""


def test_a_raising_backward_a_stale_buffer_and_a_cached_result_are_faults(project):
    answer = project.json(*on_its_own(project, HIDDEN_FAULTS, "--profile=quick"))
    failing = {fault["op"] for fault in answer["faults"]}
    assert failing == {"forgets", "backward_raises", "caches_by_version"}
    assert "raised" in kinds_of(answer)
    assert "has_no_backward" in {entry["op"] for entry in answer["gradients_not_checked"]}


def test_the_nightly_workflow_posts_a_report_only_of_a_run_that_started():
    workflow = yaml.safe_load((ROOT / "examples" / "ci" / "nightly.yml").read_text())
    steps = workflow["jobs"]["nightly"]["steps"]
    (index,) = (index for index, step in enumerate(steps) if step.get("id") == "run")
    assert steps[index]["run"].startswith('rm -rf "$STORE/report"')
    assert {step["if"] for step in steps[index + 1 :]} == {
        "always() && steps.run.outcome != 'skipped'"
    }

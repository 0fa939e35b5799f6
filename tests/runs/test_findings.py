"""What a user is told of a fault: its smallest input, and a script that shows it."""

import functools
import random
import re
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch

from conftest import KERNELS, kinds_of, records_of
from harness import Op
from harness.devices.vendors.adapters import adapter_for
from harness.frontends.loading import load_specs
from harness.inputs.generator.fixed import fixed_cases
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.model.faults import Fault, Kind, outcome_of
from harness.runs.executing.call_log import calls_needed
from harness.runs.explaining.findings import find_causes, same_fault_in


def faulty_copy(project, module, function, op):
    for name in ("plain_torch", module):
        shutil.copy(KERNELS / f"{name}.py", project.folder)
    (project.folder / "mine.py").write_text(f"from {module} import {function} as {op}\n")


def test_failures_of_one_cause_are_one_finding_with_the_smallest_input(project):
    faulty_copy(project, "faulty_torch", "cut_at_4096", "safe_softmax")
    answer = project.check("mine.py", "--dtype", "float32")
    (fault,) = answer["faults"]
    assert fault["case"]["shape"] == [4097]
    assert "wrong from column 4096 on" in fault["suggests"]
    assert fault["cases"] > 10
    assert answer["exit_status"] == 1

    again = project.check("mine.py", "--profile", "quick", "--dtype", "float32")
    assert next(r for r in records_of(again) if "case" in r)["case"] == fault["case"]


@pytest.mark.parametrize(
    ("module", "function", "op", "needs_harness"),
    [
        ("faulty_torch", "maximum_drops_nan", "safe_softmax", False),
        ("faulty_torch", "caches_by_address", "log_softmax", False),
        ("faulty_torch", "asserts_on_dim", "log_softmax", False),
        ("faulty_torch", "wrong_now_and_then", "log_softmax", False),
        ("faulty_torch", "generator_ignored", "exponential_", False),
        ("faulty_torch", "plan_cached_without_dim", "log_softmax", True),
        ("faulty_triton", "load_without_other", "log_softmax_backward", True),
    ],
)
def test_repro_fails_until_the_fault_is_fixed(project, module, function, op, needs_harness):
    faulty_copy(project, module, function, op)
    fault = project.check("mine.py", "--profile", "quick", "--dtype", "float32")["faults"][0]
    script = Path(fault["repro"])
    assert script.is_absolute()
    assert ("harness.replay" in script.read_text()) == needs_harness
    if not needs_harness:
        script.write_text("import sys; sys.modules['harness'] = None\n" + script.read_text())

    unfixed = project.script(script)
    assert unfixed.returncode == 1
    assert "Traceback" not in unfixed.stderr or function == "asserts_on_dim"
    (project.folder / "mine.py").write_text(f"from plain_torch import {op}  # fixed\n")
    assert project.script(script, tries=3).returncode == 0


def test_a_check_with_no_time_limit_writes_a_repro_that_runs(project: Any) -> None:
    mine = project.folder / "mine.py"
    mine.write_text("def prod(x, *, dtype=None):\n    return x.prod(dtype=dtype) + 1\n")
    flags = ("--shape", "3", "--dtype", "float32", "--timeout", "inf")
    (fault,) = project.check("mine.py", *flags)["faults"]
    assert fault["repro_status"] == 1
    mine.write_text("def prod(x, *, dtype=None):\n    return x.prod(dtype=dtype)\n")
    assert project.script(Path(fault["repro"]), tries=3).returncode == 0


def test_a_repro_shows_a_small_error_in_all_its_digits(project):
    (project.folder / "mine.py").write_text(
        "def prod(x, *, dtype=None):\n    return x.prod(dtype=dtype) * (1 + 1e-9)\n"
    )
    (fault,) = project.check("mine.py", "--shape", "3", "--dtype", "float64")["faults"]
    actual, expected = re.search(
        r"actual: \[(.*)]; expected: \[(.*)]", project.script(fault["repro"]).stderr
    ).groups()
    assert float(actual) / float(expected) - 1 == pytest.approx(1e-9, rel=1e-3)


@pytest.mark.parametrize("chance", [0.1, 0.3, 0.5])
def test_a_fault_that_comes_by_chance_is_not_blamed_on_earlier_calls(chance):
    spec, luck = load_specs()["prod"], random.Random(0)
    case, before = spec.case((4,)), [spec.case((n,)) for n in range(1, 9)]
    tries = iter(lambda: luck.random() < chance, None)
    answers = [calls_needed(case, before, lambda calls: tries) for _ in range(1000)]
    assert answers.count(None) > 980


def test_a_result_that_is_a_view_of_the_input_is_named_so(project):
    (project.folder / "mine.py").write_text("def prod_dim(x, dim):\n    return x.squeeze(dim)\n")
    (fault,) = project.check("mine.py", "--shape", "4x1", "--dtype", "float32")["faults"]
    assert fault["came"] == "the result is a view of x, and changes with it"


def test_two_causes_are_two_findings(project):
    faulty_copy(project, "faulty_torch", "dim_ignored", "unused")
    (project.folder / "mine.py").write_text(
        "import faulty_torch as f\n"
        "def log_softmax(x, *args):\n"
        "    return (f.float64_in_float32 if x.itemsize == 8 else f.dim_ignored)(x, *args)\n"
    )
    answer = project.check("mine.py", "--profile", "quick", "--dtype", "float32,float64")
    hints = [f["suggests"] for f in answer["faults"] if f["kind"] == "wrong_value"]
    assert any("float64" in hint for hint in hints)
    assert any("a dim other than the last" in hint and "float64" not in hint for hint in hints)
    assert kinds_of(answer) <= {"wrong_value", "non_finite"}


def test_a_fault_of_another_sort_in_another_dtype_is_not_the_same_cause():
    wrong, infinite, raised = (
        Fault(kind, "actual", "expected")
        for kind in (Kind.WRONG_VALUE, Kind.NON_FINITE, Kind.RAISED)
    )
    assert same_fault_in(outcome_of([raised, infinite]), wrong) == infinite
    assert same_fault_in(outcome_of([raised]), wrong) is None


def test_a_failure_of_another_sort_is_not_crowded_out_when_the_time_is_spent():
    spec = load_specs()["log_softmax"]
    tf32 = Fault(Kind.WRONG_VALUE, "1", precision="tf32")
    failures = {spec.case(shape): tf32 for shape in [(1, 40), (2, 30), (3, 20), (4, 17)]}
    in_half = spec.case((5, 4097), -1, "float16")
    failures[in_half] = tf32.replace(precision="half_accumulator")
    causes = find_causes(spec.inputs, failures, judge=None, seconds=0)
    assert [c.cases for c in causes if c.fault.precision == "half_accumulator"] == [[in_half]]
    assert sum(len(cause.cases) for cause in causes) == len(failures)


@pytest.mark.parametrize(
    ("reference", "example", "wrong"),
    [
        (lambda x, pos: x[pos].clone(), (torch.randn(16, 4), 0), lambda x, pos: x[0].clone()),
        (lambda x: x // 2, (torch.randint(99, (8, 6)),), lambda x: x.abs() // 2),
    ],
    ids=["an ignored position", "an ignored sign"],
)
def test_one_cause_is_one_finding_whatever_the_integers_that_show_it(reference, example, wrong):
    spec = Op("f", reference, example=example)
    judged = functools.partial(judge, FunctionUnderTest(spec, wrong, adapter_for("cpu")))
    quick = (case for case, is_quick in fixed_cases(spec.inputs).items() if is_quick)
    faults = {case: judged(case).fault(Kind.WRONG_VALUE) for case in quick if case.numel < 999}
    failures = {case: fault for case, fault in faults.items() if fault}
    assert len({(case.args, case.values) for case in failures}) > 1
    assert len(find_causes(spec.inputs, failures, judged, seconds=30)) == 1

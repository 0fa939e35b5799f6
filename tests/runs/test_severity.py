"""Each finding has a severity, one cause is one finding, and only what matters gates."""

import pytest
from msgspec.structs import replace

from conftest import records_of
from harness.frontends.loading import load_specs
from harness.inputs.traits import needs
from harness.model.case import GRADIENT, LARGE_SIZES
from harness.model.faults import Fault, Kind, Place, outcome_of
from harness.runs.explaining.findings import Cause
from harness.runs.explaining.merging import merge_findings
from harness.runs.explaining.onset import cause_at_smallest_sizes

_SPEC = """
import torch, harness
SPEC = harness.Op("add", lambda x, y: x + y, example=(torch.randn(4, 16), torch.randn(4, 16)){})
"""


def check(project, body, *args, declared=""):
    (project.folder / "mine.py").write_text(_SPEC.format(declared) + f"def add(x, y):\n{body}\n")
    return project.check("mine.py", "--spec", "mine.py", "--profile", "quick", *args)


def summary(answer):
    return [(f["severity"], f["kind"], f["gates"]) for f in answer["faults"]]


def test_findings_come_worst_first_and_the_terminal_shows_each_once(project):
    body = """
    assert x.dtype != torch.float64, "no doubles"
    if x.shape[-1] > 256 and x.shape == y.shape:
        return (x + y) * 1.5
    if x.shape != y.shape or not x.numel():
        return x + y
    dense = (t if 0 in t.stride() else t.as_strided(t.shape, (t.shape[1], 1)) for t in (x, y))
    return sum(dense)
    """
    answer = check(project, body)
    assert [(severity, gates) for severity, _, gates in summary(answer)] == [
        ("critical", True),
        ("major", True),
        ("info", False),
    ]
    scaled, strides, _ = answer["faults"]
    assert scaled["ordinary_input"]
    assert not strides["ordinary_input"]
    assert scaled["relative_error"] > 0.5
    assert {"float32", "float16", "bfloat16"} <= set(scaled["dtypes"])
    failing = {r["case"]["dtype"] for r in records_of(answer) if r["status"] == "fault"}
    assert set(scaled["dtypes"]) <= failing

    done = project.run("check", "--impl", "mine.py", "--spec", "mine.py", "--failed", "--jobs", 1)
    assert (done.stdout + done.stderr).count("  actual  ") == 2


@pytest.mark.parametrize(
    ("body", "declared", "gates"),
    [
        ("assert x.shape[-1] % 16 == 0 and x.is_contiguous() and x.itemsize == 4", "", False),
        ("assert x.itemsize == 4", ", dtypes=['float32', 'float16']", True),
        ("x.view(-1, 16)", "", True),  # an accident at sizes like the example's
    ],
)
def test_a_refusal_gates_only_if_the_input_was_shown_or_declared(project, body, declared, gates):
    answer = check(project, f"    {body}\n    return x + y", declared=declared)
    assert summary(answer) == [("major", "raised", True) if gates else ("info", "raised", False)]
    assert answer["exit_status"] == int(gates)


def test_an_imprecise_result_gates_only_if_fail_on_names_precision(project):
    body = "    return x + y if x.shape[-1] < 256 else (x + y + 64) - 64"
    cases = ("--shape", "4x300", "--dtype", "float32")
    answer = check(project, body, *cases)
    assert (summary(answer), answer["exit_status"]) == ([("info", "imprecise", False)], 0)
    assert "of the result's RMS" in answer["faults"][0]["size"]
    assert answer["faults"][0]["repro_status"] == 1
    answer = check(project, body, *cases, "--fail-on", "value,precision")
    assert (summary(answer), answer["exit_status"]) == ([("info", "imprecise", True)], 1)


@pytest.mark.parametrize(("error", "count"), [(0.14, 1), (16.0, 2)])
def test_a_lower_precision_explains_a_similar_error_in_a_longer_sum_but_no_larger_one(error, count):
    specs = load_specs()

    def finding(length, **fields):
        case, fault = specs["prod"].case((length,)), Fault(Kind.WRONG_VALUE, "", **fields)
        return Cause(case, fault, [], {case: fault}).finding("", specs["prod"].inputs, str(length))

    longer = finding(65537, relative_error=error)
    shorter = finding(200, relative_error=0.065, precision="half_accumulator")
    assert len(merge_findings([longer, shorter], specs)) == count


@pytest.mark.parametrize(("values", "count"), [("offset", 1), ("nan", 2)])
def test_a_cancellation_that_also_makes_nan_is_one_finding(values, count):
    specs = load_specs()
    inputs = specs["prod"].inputs

    def finding(kind, values, *lines):
        case, fault = specs["prod"].case((8,)).replace(values=values), Fault(kind, "")
        found = Cause(case, fault, needs(inputs, case), {case: fault}).finding("", inputs, kind)
        return replace(found, where=tuple(Place("norm.py", line, "", "", "") for line in lines))

    wrong, nan = finding(Kind.WRONG_VALUE, "offset", 76), finding(Kind.NON_FINITE, values, 79, 76)
    assert len(merge_findings([wrong, nan], specs)) == count


@pytest.mark.parametrize(("length", "count"), [(8, 1), (300, 2)])
def test_misplaced_nan_belongs_to_a_wrong_value_that_needs_no_more(length, count):
    specs = load_specs()

    def finding(kind, length, values):
        case, fault = specs["prod"].case((length,)).replace(values=values), Fault(kind, "")
        return Cause(case, fault, [], {case: fault}).finding("", specs["prod"].inputs, kind)

    wrong, nan = finding(Kind.WRONG_VALUE, length, "normal"), finding(Kind.NON_FINITE, 8, "nan")
    assert len(merge_findings([wrong, nan], specs)) == count


def test_an_overflow_of_the_forward_pass_is_not_said_to_need_a_backward_pass():
    spec = load_specs()["prod"]
    case = spec.case((8,)).replace(scenario=GRADIENT, invariant=LARGE_SIZES)
    fault = Fault(Kind.OFFSET_OVERFLOW, "")
    cause = cause_at_smallest_sizes(spec.inputs, {case: fault}, lambda _: outcome_of([fault]), 5)
    assert [need.text for need in cause.needs] == ["very large sizes"]


def test_a_case_with_two_faults_of_one_cause_is_counted_once():
    specs = load_specs()
    case = specs["prod"].case((3, 5)).with_layout(0, "transposed")

    def finding(kind):
        fault = Fault(kind, "")
        return Cause(case, fault, [], {case: fault}).finding("", specs["prod"].inputs, kind.value)

    findings = [finding(Kind.STRAY_WRITE), finding(Kind.WRONG_VALUE)]
    (merged,) = merge_findings(findings, specs, {f.repro: [case] for f in findings})
    assert merged.cases == 1

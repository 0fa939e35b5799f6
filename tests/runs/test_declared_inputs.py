"""What the user lists, declares or promises is what a pass has tested."""

import pytest

import harness
from harness.judging.invariants.rows import IndependentSizes
from harness.model.case import Case
from harness.model.faults import Outcome, Status
from harness.model.record import Record
from harness.model.settings import Settings
from harness.runs.planning import earlier_failures
from harness.runs.planning.invariants import InvariantCases
from harness.runs.planning.known_failures import entries_of
from harness.runs.planning.plan import Plan
from harness.runs.planning.policy import Policy
from harness.runs.planning.supports import Support, moved_inside_declarations

_SPEC = """
import torch, harness
OP = harness.Op("double", {reference}, {{"x": "N"}}, dtypes=["float32", "float16"], {keywords})
SUPPORTS = {{"double": {supports}}}
def double(x, **options):
    {body}
"""


def check(project, body, reference="lambda x: x * 2", keywords="", supports="{}", flags=()):
    (project.folder / "mine.py").write_text(_SPEC.format(**locals()))
    return project.check("mine.py", "--spec=mine.py", "--profile=quick", *flags)


def test_refusing_a_listed_value_fails_although_the_list_begins_with_none(project):
    body = "assert options.get('cap') is None; return x * 2"
    answer = check(project, body, "lambda x, cap=None: x * 2", "arguments={'cap': [None, 3.0]}")
    assert (answer["exit_status"], answer["faults"][0]["kind"]) == (1, "raised")


def test_a_string_that_is_no_dtype_does_not_put_a_case_outside_the_declared_dtypes():
    case = Case("decode", (4,), "float16").with_args(kv_cache_dtype="auto", out_dtype="float32")
    assert case.dtypes == {"float16", "float32"}


def test_an_op_whose_declarations_rule_out_every_case_does_not_pass(project):
    answer = check(project, "return x * 2", supports="{'ranks': [2]}")
    assert answer["exit_status"] == 2
    assert "no case lies inside the declared ranks" in answer["inconclusive"][-1]


def invariant_cases(spec, support, candidates):
    return InvariantCases(
        spec, support, False, candidates, lambda _: True, lambda _: IndependentSizes()
    ).cases()


def test_invariants_start_from_cases_inside_the_declarations():
    spec = harness.Op("double", lambda x: x * 2, {"x": "N"})
    candidates = [spec.inputs.case_of_shape((70,), dtype) for dtype in ("float32", "float16")]
    cases = invariant_cases(spec, Support(dtypes=("float16",)), candidates)
    assert {case.dtype for case in cases} == {"float16"}


def test_an_op_whose_listed_sizes_are_all_large_has_invariants():
    sizes = {"K": [4096], "N": [4096]}
    spec = harness.Op("scaled", lambda x, w: x * w.sum(), {"x": "K", "w": "N"}, sizes=sizes)
    cases = invariant_cases(spec, Support(), [spec.inputs.signatures[0].case()])
    assert "deterministic" in {case.invariant for case in cases}


def test_a_promise_in_supports_is_tested_on_as_many_arguments_as_one_in_the_spec():
    spec = harness.Op("times", lambda x, k: x * k, {"x": "N"}, arguments={"k": [1, 2, 3, 4, 5]})
    plain = spec.inputs.case_of_shape((70,), "float32")
    candidates = [plain.with_args(k=k) for k in range(1, 6)]
    cases = invariant_cases(spec, Support(invariants=("deterministic",)), candidates)
    assert {case.arg("k") for case in cases} == {1, 2, 3, 4, 5}


def test_a_promise_that_no_case_can_test_is_inconclusive(project):
    supports = {"layouts": ["stepped"], "invariants": ["deterministic"]}
    fields = {"reference": "lambda x: x * 2", "keywords": "", "body": "return x * 2"}
    (project.folder / "mine.py").write_text(_SPEC.format(supports=supports, **fields))
    flags = ("--impl=mine.py", "--spec=mine.py", "--profile=quick", "--vendor=cpu", "--jobs=1")
    answer = project.json("check", *flags)
    assert answer["exit_status"] == 2
    assert "promises deterministic, which was not checked" in answer["inconclusive"][0]


def test_a_key_in_the_settings_leaves_the_modules_other_declarations(project):
    project.configure("supports.double.non-empty = true")
    body = "y = x * 2; x.zero_(); return y"
    flags = ("--shape=5", "--dtype=float32")
    answer = check(project, body, supports="{'overwrites': ['x']}", flags=flags)
    assert (answer["exit_status"], answer["faults"]) == (0, [])


@pytest.mark.parametrize("no_invariants", [False, True])
def test_no_invariants_leaves_out_a_remembered_failure_of_one(project, no_invariants):
    settings = Settings(op=("prod",), profile="quick", no_invariants=no_invariants)
    plan = Plan(settings)
    case = plan.specs["prod"].case((5,)).replace(invariant="large_sizes")
    (project.folder / "results").mkdir()
    earlier_failures.remember(settings, "ops", [case])
    assert (case in plan.accuracy_cases("ops", ["prod"])) is not no_invariants


def test_failed_drops_no_case_for_a_fault_that_does_not_fail_the_command(project):
    body = "return (x * 2).double() if len(x) < {} else x * 3"
    flags = ("--dtype=float32", "--fail-on=value")
    assert check(project, body.format(10**9), flags=flags)["exit_status"] != 1
    assert check(project, body.format(100), flags=(*flags, "--failed"))["exit_status"] == 1


def test_a_known_failure_passes_only_in_a_run_that_could_show_it():
    entry = {"op": "prod", "kind": "offset_overflow", "reason": "mine"}
    plain, large = (
        Record.of("accuracy", "mine", case, "emulated", Outcome(Status.PASS))
        for case in (Case("prod", (5,)), Case("prod", (2**32,), invariant="large_sizes"))
    )
    assert (entries_of([plain], [entry]), entries_of([plain, large], [entry])) == ([entry], [])

    def now_passing(records, **flags):
        return Policy(Settings(known_failures=(entry,), **flags), ["prod"]).now_passing(records)

    assert now_passing([plain, large])
    assert not now_passing([plain])
    assert not now_passing([plain, large], failed=True)
    assert not now_passing([plain, large], cases="mine.csv")


def test_a_declared_size_that_the_op_lacks_is_noted(project):
    answer = check(project, "return x * 2", supports="{'sizes': {'n': [8]}}", flags=["--shape=5"])
    assert any("double has no size named n" in note for note in answer["notes"])


def test_each_declared_size_is_tried_although_another_must_equal_it():
    spec = harness.Op("outer", lambda x, y: x[:, None] * y, {"x": "L", "y": "S"})
    support = Support(sizes={"L": [8, 96]}, equal_sizes=(("L", "S"),))
    first = spec.inputs.case_of_shape({"L": 8, "S": 8}, "float32")
    cases = moved_inside_declarations([first], {"outer": support}, {"outer": spec})
    assert {case.shape for case in cases} == {(8, 8), (96, 96)}

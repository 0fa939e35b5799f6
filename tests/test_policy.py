"""What a library declares for its CI, and ops of the user's own."""

import shutil

import pytest
import torch

from conftest import EXAMPLE, KERNELS, ON_THE_EXAMPLE, kinds_of
from harness import Op
from harness.judging.calls import Subject
from harness.judging.judge import judge
from harness.vendors.adapters import adapter_for

QUICK = ("--profile", "quick", "--op", "log_softmax", "--dtype", "float32")
FAULTY = KERNELS / "faulty_torch.py"


def test_fail_on_chooses_what_gates(project):
    project.configure("names.log_softmax = 'asserts_on_dim'")
    answer = project.check(FAULTY, *QUICK, "--fail-on", "value,memory,crash")
    assert (answer["exit_status"], kinds_of(answer)) == (0, {"wrong_exception"})
    assert project.check(FAULTY, *QUICK, "--fail-on", "contract")["exit_status"] == 1


def test_a_silent_wrong_answer_is_a_fault_even_where_unsupported(project):
    project.configure("names.log_softmax = 'dim_ignored'\nsupports.log_softmax.dims = [-1]")
    assert "wrong_value" in kinds_of(project.check(FAULTY, *QUICK))


def test_known_failures_do_not_gate_and_fixed_ones_are_reported(project):
    project.configure(
        "names.log_softmax = 'refuses_empty'\nknown-failures = [\n"
        "{op = 'log_softmax', kind = 'raised', dtype = 'fp32', reason = 'no empty input yet'},\n"
        "{op = 'log_softmax', kind = 'hang', reason = 'long gone'}]"
    )
    answer = project.check(FAULTY, *QUICK)
    assert (answer["exit_status"], answer["faults"]) == (0, [])
    assert list(answer["known_failures"]) == ["no empty input yet"]
    assert answer["now_passing"] == ["log_softmax hang (long gone)"]
    assert project.check(FAULTY, "--shape", "0x4", "--dtype", "float16")["exit_status"] == 1


def test_a_scaled_bound_is_named_in_every_report(project):
    project.configure(
        "names.log_softmax = 'adds_maximum_first'\nbound-scale.log_softmax.fp32 = 1e7"
    )
    answer = project.check(FAULTY, *QUICK)
    assert "wrong_value" not in kinds_of(answer)
    assert "scaled by 1e+07" in answer["notes"][0]
    project.run("report")
    for name in ("index.html", "cpu/index.html", "cpu/accuracy.csv"):
        assert "scaled by 1e+07" in (project.folder / "results/report" / name).read_text()
    sides = ("--baseline", answer["run"], "--target", answer["run"])
    assert "scaled by 1e+07" in project.run("compare", *sides).stdout


def test_the_worked_example_is_checked_timed_and_reported(project):
    answer = project.json("run", *ON_THE_EXAMPLE, "--profile", "quick", "--dtype", "fp16")
    assert (answer["exit_status"], answer["faults"]) == (0, [])
    assert answer["accuracy"][0]["pass"] > 5
    assert answer["latency"][0]["pass"] > 0


def test_a_fault_in_the_users_own_op_is_found(project):
    source = EXAMPLE.read_text()
    (project.folder / "mine.py").write_text(source.replace("x.contiguous()", "x"))
    (project.folder / "c.csv").write_text("op,shape,dtype,strides\nrms_norm,3x5,fp32,1x3\n")
    answer = project.check("mine.py", "--spec", "mine.py", "--op", "rms_norm", "--cases", "c.csv")
    assert "a strided x" in answer["faults"][0]["suggests"]


@pytest.mark.parametrize(
    ("variance", "shape", "values", "right"),
    [
        (lambda x, mean: (x - mean).square().mean(-1, True), (70000, 3), "positive", True),
        (lambda x, mean: (x - mean).square().mean(-1, True), (5, 37), "offset", True),
        (lambda x, mean: x.square().mean(-1, True) - mean * mean, (5, 37), "offset", False),
    ],
)
def test_the_bound_of_a_users_op_follows_its_conditioning(variance, shape, values, right):
    def layer_norm(x):
        mean = x.mean(-1, True)
        return (x - mean) * (variance(x, mean) + 1e-5).rsqrt()

    op = Op("layer_norm", lambda x: torch.layer_norm(x, x.shape[-1:]))
    outcome = judge(
        Subject(op, layer_norm, adapter_for("cpu")), op.calls.case(shape).replace(values=values)
    )
    assert values in op.calls.recipes
    assert (outcome.status == "pass") == right


def test_a_serial_sum_is_right_in_a_users_op():
    op = Op("cumsum", lambda x: x.cumsum(-1))
    serial = Subject(op, lambda x: torch.from_numpy(x.numpy().cumsum(-1)), adapter_for("cpu"))
    assert judge(serial, op.calls.case((2, 70001)).replace(values="offset")).status == "pass"


def test_an_op_that_sums_nothing_gets_no_slack_for_a_sum():
    op = Op("silu", torch.nn.functional.silu)
    case = op.calls.case((3, 66000)).replace(values="offset")
    for factor, status in ((1, "pass"), (1.00005, "fault")):
        subject = Subject(op, lambda x, f=factor: x * x.sigmoid() * f, adapter_for("cpu"))
        assert judge(subject, case).status == status


def test_one_element_dropped_from_a_very_long_row_of_a_users_op_shows():
    def normalised(x, most=None):
        return x * (x[..., :most].square().sum(-1, True) / x.shape[-1] + 1e-6).rsqrt()

    op = Op("rms_norm", normalised)
    subject = Subject(op, lambda x: normalised(x, 2**20), adapter_for("cpu"))
    cases = [case for case in op.calls.fixed_cases() if case.shape == (1, 2**20 + 1)]
    assert "fault" in {judge(subject, case).status for case in cases}


@pytest.mark.parametrize("init", [True, False])
def test_the_users_ops_folder_is_not_ours(project, init):
    (folder := project.folder / "ops").mkdir()
    shutil.copy(KERNELS / "plain_torch.py", folder / "theirs.py")
    if init:
        (folder / "__init__.py").write_text("from ops.theirs import prod\n")
    (project.folder / "mine.py").write_text("from ops.theirs import prod\n")
    others = ("--impl", "./ops", "--impl", "mine.py")
    answer = project.check("ops", *others, "--op", "prod", "--shape", "5", "--dtype", "int8")
    by_aten = {row["impl"]: bool(row["dispatches"]) for row in answer["accuracy"]}
    assert by_aten == {"ops": False, "./ops": True, "mine": True}

"""A launch is accepted or refused, and gives its results, as it would on a GPU."""

import pytest

from conftest import outcomes
from harness.frontends.loading import load_specs

IMPLEMENTATION = """
import collections, numpy, torch, triton, triton.language as tl
Pair = collections.namedtuple("Pair", "first second")
@triton.jit
def kernel(ptr, arg, CONSTANT: tl.constexpr = None):
    offs = tl.arange(0, 4)
    {body}
def prod(x):
    out = torch.arange(4.0)
    {launch}
    assert out.tolist() == {expected}, out
    return x.prod()
"""
ADD = "tl.store(ptr + offs, tl.load(ptr + offs) + arg)"


def outcome_of(tmp_path, body, launch, expected):
    source = IMPLEMENTATION.format(body=body, launch=launch, expected=expected)
    (path := tmp_path / "launching.py").write_text(source)
    (outcome,) = outcomes(path, [load_specs()["prod"].case((4,))])
    return outcome


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("tl.store(ptr + offs * arg[0], 5.0)", "out.stride()"),
        (
            "tl.store(ptr + tl.arange(0, arg.second[0]), arg.first + CONSTANT.first)",
            "Pair(2, (tl.constexpr(4), None)), Pair(3, 0)",
        ),
    ],
)
def test_a_tuple_may_hold_constants_and_have_field_names(tmp_path, body, arguments):
    outcome = outcome_of(tmp_path, body, f"kernel[(1,)](out, {arguments})", [5] * 4)
    assert outcome.status == "pass"
    assert "not_compiled" not in outcome.flags


@pytest.mark.parametrize(
    ("value", "expected", "status"),
    [
        ("tl.sum(tl.load(ptr + offs))", [6] * 4, "fault"),  # right only on the old values
        ("tl.load(ptr + pid - 1, pid > 0, 5.0)", [5] * 4, "fault"),  # and only on the new ones
        ("tl.load(ptr, pid == 3, 5.0)", [5, 5, 5, 0], "fault"),  # only one program reads
        ("tl.sum(tl.where(offs == pid, tl.load(ptr + offs), 1.0))", [3, 4, 5, 6], "pass"),
    ],
)
def test_a_result_may_rely_on_neither_order_of_a_race(tmp_path, value, expected, status):
    body = f"pid = tl.program_id(0); tl.store(ptr + pid, {value})"
    assert outcome_of(tmp_path, body, "kernel[(4,)](out, 0)", expected).status == status


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ("kernel[(4 / 4,)](out, 2)", "integer"),
        ("kernel[(1,)](out, 2, num_warps=4 // 256)", "power of 2"),
        ("kernel[(1,)](out, numpy.prod([2]))", "int64"),
    ],
)
def test_what_tritons_launcher_refuses_is_a_fault(tmp_path, launch, message):
    (fault,) = outcome_of(tmp_path, ADD, launch, [2, 3, 4, 5]).faults
    assert fault.kind == "raised"
    assert message in str(fault)


def test_a_scalar_or_a_mask_is_a_mask(tmp_path):
    body = "tl.store(ptr + offs, tl.sum((arg > 0 or offs < 2).to(tl.float32)))"
    assert outcome_of(tmp_path, body, "kernel[(1,)](out, 2)", [4] * 4).status == "pass"


def test_the_shapes_of_keyword_arguments_pick_the_config_too(tmp_path):
    launch = """configs = [triton.Config({"CONSTANT": n}) for n in range(2)]
    tuned, picked = triton.autotune(configs, ["arg"])(kernel), set()
    for size in range(4, 20):
        tuned[(1,)](ptr=torch.zeros(size), arg=size)
        picked.add(tuned.best_config.kwargs["CONSTANT"])
    out[:] = len(picked)"""
    assert outcome_of(tmp_path, ADD, launch, [2] * 4).status == "pass"

"""With no GPU and no flag, a kernel gets the verdict of the NVIDIA GPU that the device poses as."""

import collections

import pytest

from conftest import KERNELS
from harness.devices.triton_internals.building.answers import Answers
from harness.devices.triton_internals.building.launch import Built, Launch
from harness.devices.triton_internals.building.processes import FrontEnd
from harness.devices.vendors.facts import VENDORS

FILE = KERNELS / "unlike_a_gpu.py"
FAULTS = {
    "plain_global": "raised",
    "uses_break": "raised",
    "clamp": "non_finite",
    "max_with_index": "non_finite",
    "default_dot": "wrong_value",
    "false_hint": "false_hint",  # undefined, though a GPU that does not vectorise it is right
}
CORRECT = (
    "clamp_with_nan",
    "ieee_dot",
    "true_hint",
    "unstored_false_hint",
    "loop_variable",
    "through_helpers",
)


def check(project, ops, *flags):
    return project.check(FILE, "--spec", FILE, "--op", ",".join(ops), *flags)


def test_each_kernel_gets_a_gpus_verdict(project):
    answer = check(project, [*FAULTS, *CORRECT], "--profile=quick")
    kinds_by_op = collections.defaultdict(set)
    for fault in answer["faults"]:
        kinds_by_op[fault["op"]] |= {fault["kind"], *fault["also"]}
    assert kinds_by_op.keys() == FAULTS.keys()
    assert {op: kinds_by_op[op] for op, kind in FAULTS.items() if kind not in kinds_by_op[op]} == {}
    refusals = [fault["came"] for fault in answer["faults"] if fault["kind"] == "raised"]
    assert all(message.startswith("CompilationError") for message in refusals)
    assert (answer["inconclusive"], answer["flags"]) == ([], {})


def test_a_fault_past_the_usual_number_of_programs_is_found(project):
    answer = check(project, ["capped_grid"], "--shape=N=64", "--shape=N=4097")
    assert [fault["kind"] for fault in answer["faults"]] == ["unwritten"]


def test_what_the_fake_device_lacks_is_no_fault_and_no_pass(project):
    answer = check(project, ["needs_the_driver"], "--shape=N=64")
    assert (answer["exit_status"], answer["faults"]) == (2, [])
    assert "Check it on a GPU" in " ".join(answer["inconclusive"])


SOURCE = """
import triton, triton.language as tl
@triton.jit
def helper(x, SIZE: tl.constexpr):
    return x + tl.arange(0, SIZE)
@triton.jit
def kernel(out, SIZE: tl.constexpr, STORED: tl.constexpr):
    tl.store(out + tl.arange(0, STORED), helper(1.0, SIZE))
"""


def launch_of(size, stored, source=SOURCE):
    constants = (("SIZE", str(size)), ("STORED", str(stored)))
    return Launch("kernel", source, (("out", "*fp32"),), constants, (), 4, None, "")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_a_helper_that_compiled_before_hides_no_refusal(empty_cache):
    front_end = FrontEnd(VENDORS["cuda"])
    sizes = [(8, 8), (8, 16), (8, 8), (6, 8), (16, 16), (1, 8), (1, 16)]
    answers = [front_end.answer(launch_of(*size)) for size in sizes]
    assert [bool(answer.error) for answer in answers] == [
        False,
        True,
        False,
        True,
        False,
        False,
        False,
    ]
    assert not any(answer.unasked for answer in answers)


def test_the_front_end_is_asked_once_for_each_source_launch_and_compiler(empty_cache):
    asked = []

    def ask(launch):
        asked.append(launch)
        return Built("refused")

    assert Answers("3.7").get(launch_of(8, 8), ask) == Answers("3.7").get(launch_of(8, 8), ask)
    assert len(asked) == 1
    Answers("3.8").get(launch_of(8, 8), ask)
    Answers("3.7").get(launch_of(8, 16), ask)
    Answers("3.7").get(launch_of(8, 8, SOURCE + "# edited"), ask)
    assert len(asked) == 4

"""Each faulty kernel is found by the fixed cases alone, and each right one passes everything."""

import contextlib
import functools
import sys

import pytest

from conftest import KERNELS, kinds_of, needs_card
from harness.checking import selection
from harness.checking.checker import ask_verdict
from harness.config import Settings
from harness.implementations import resolve
from harness.judging.calls import Subject
from harness.judging.faults import NO_ROOM
from harness.judging.judge import judge
from harness.specs import load_specs
from harness.vendors.adapters import adapter_for
from harness.workers.pool import Pool
from harness.workers.setup import Setup
from harness.workers.worker import Worker

sys.path.insert(0, str(KERNELS))
import faulty_torch


@functools.cache
def fixed_cases(op):
    cases = selection.fixed_cases(Settings(), load_specs()[op])
    runnable = [c for c in cases if c.numel <= 2**21 and c.scenario in ("", "extremes")]
    return sorted(runnable, key=lambda case: case.numel)


@pytest.mark.parametrize("name", faulty_torch.FAULTY)
def test_fault_in_pytorch_code_is_found(name):
    op, kind = faulty_torch.FAULTY[name]
    subject = Subject(load_specs()[op], getattr(faulty_torch, name), adapter_for("cpu"))
    assert any(judge(subject, case).fault(kind) for case in fixed_cases(op))


def outcomes(path, cases, vendor="cpu", emulate=False, timeout_s=30.0, **names):
    with Pool([Worker(Setup(tuple(resolve([str(path)])), vendor, emulate, names=names))]) as pool:
        for case in cases:
            yield pool.submit(ask_verdict, path.stem, case, 1.0, timeout_s).result()


def first_fault(function, op, kind, vendor, emulate, cases):
    judged = outcomes(KERNELS / "faulty_triton.py", cases, vendor, emulate, **{op: function})
    with contextlib.closing(judged):
        return next(filter(None, (outcome.fault(kind) for outcome in judged)), None)


@pytest.mark.parametrize(
    ("function", "op", "vendor", "kind", "words"),
    [
        ("grid_rounded_down", "log_softmax", "cpu", "unwritten", "never written"),
        ("store_without_mask", "log_softmax", "cpu", "stray_write", "outside"),
        ("load_without_other", "log_softmax_backward", "cpu", "masked_load", ""),
        ("adds_with_no_atomic", "log_softmax_backward", "cpu", "wrong_value", ""),
        ("trials_are_not_reset", "log_softmax_backward", "cpu", "wrong_value", ""),
        ("draws_zero", "exponential_", "cpu", "zero_draw", "are 0"),
        ("one_tile_spans_all", "log_softmax", "cpu", "launch_limit", "maximum tensor numel"),
        ("one_tile_spans_all", "log_softmax", "ascend", "launch_limit", "unified buffer"),
        ("one_tile_spans_all", "log_softmax", "metax", "launch_limit", "private memory"),
        ("rows_on_second_axis", "log_softmax", "cuda", "launch_limit", "grid axis 1"),
        ("rows_on_second_axis", "log_softmax", "ascend", "launch_limit", "65,535"),
        ("thirty_two_warps", "log_softmax", "metax", "launch_limit", "8 warps"),
        ("thirty_two_warps", "log_softmax", "rocm", "launch_limit", "1,024 threads"),
        ("holds_ptx", "log_softmax", "metax", "launch_limit", "no PTX"),
    ],
)
def test_fault_in_a_triton_kernel_is_found(function, op, vendor, kind, words):
    cases = [case for case in fixed_cases(op) if case.dtype == "float32"]
    if kind == "launch_limit" and "ptx" not in function:  # the largest first, to save time
        cases = [case for case in cases[::-1] if vendor == "cpu" or case.numel <= 2**20]
    fault = first_fault(function, op, kind, vendor, vendor != "cpu", cases)
    assert fault
    assert words in fault.came


@needs_card
@pytest.mark.parametrize(
    ("function", "kinds", "wanted"),
    [
        ("offsets_in_int32", ["crash", "unwritten"], lambda case: case.numel > 2**31),
        ("on_default_stream", ["stream"], lambda case: case.scenario == "streams"),
        ("scratch_shared_between_streams", ["stream"], lambda case: case.scenario == "streams"),
        ("rows_on_second_axis", ["launch_limit"], lambda case: 70000 in case.shape),
        ("store_without_mask", ["stray_write"], lambda case: case.shape == (5, 37)),
        ("loses_the_context", ["crash"], lambda case: case.shape == (8, 16)),
    ],
)
def test_fault_that_needs_a_card_is_found(function, kinds, wanted):
    cases = list(filter(wanted, selection.fixed_cases(Settings(), load_specs()["log_softmax"])))
    judged = list(outcomes(KERNELS / "faulty_triton.py", cases[:2], "cuda", log_softmax=function))
    if all(outcome.reason.startswith(NO_ROOM) for outcome in judged):
        pytest.skip(judged[0].reason)
    assert any(outcome.fault(kind) for outcome in judged for kind in kinds), judged


@pytest.mark.parametrize("impl", ["plain_torch", "serial_sums", "written_for_cuda"])
def test_right_implementation_passes(project, impl):
    answer = project.check(KERNELS / f"{impl}.py", "--seed", 1)
    assert answer["faults"] == []
    assert answer["exit_status"] == 0
    assert all(row["pass"] > 100 for row in answer["accuracy"] if row["provided"])
    by_aten = {row["op"] for row in answer["accuracy"] if row["dispatches"]}
    assert ("log_softmax" in by_aten) == (impl != "written_for_cuda")


def test_descriptors_block_pointers_atomics_and_redrawing_pass():
    backward, sampler = (load_specs()[op] for op in ("log_softmax_backward", "exponential_"))
    cases = [backward.case((6, 40), 1, dtype) for dtype in ("float32", "bfloat16")]
    cases.append(sampler.case((64,)).but(scenario="extremes"))
    assert [each.status for each in outcomes(KERNELS / "other_styles.py", cases)] == ["pass"] * 3


LOOP = """
import torch, triton, triton.language as tl
@triton.jit
def kernel(ptr):
    {}
def prod(x):
    kernel[(1,)](torch.zeros(4000))
    return x.prod()
"""


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("for at in range(4000): [tl.load(ptr + at + 0 * at) for _ in (1, 2, 3)]", "pass"),
        ("while tl.load(ptr) == 0: pass", "fault"),
        ("tl.extra.cuda.num_threads()", "not_checked"),
    ],
)
def test_neither_a_long_loop_nor_what_the_interpreter_lacks_is_a_fault(tmp_path, body, status):
    (path := tmp_path / "loop.py").write_text(LOOP.format(body))
    (outcome,) = outcomes(path, [load_specs()["prod"].case((2**15 + 1,))], timeout_s=1.5)
    assert outcome.status == status


def test_what_needs_a_card_is_listed_as_not_checked(project):
    answer = project.check(KERNELS / "plain_torch.py", "--op", "prod", "--dtype", "bf16,fp32")
    reasons = " ".join(answer["not_checked"])
    assert all(words in reasons for words in ("2^31", "grids", "streams"))
    assert kinds_of(answer) == set()

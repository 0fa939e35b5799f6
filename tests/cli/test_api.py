"""`harness.judge` and `harness.measure`."""

import json

import pytest
import torch

import harness
from harness.model.errors import HarnessError


def test_the_api_judges_and_times():
    def halves(x, dim):
        return x.log_softmax(dim) / 2

    def right(x, dim):
        return x.float().log_softmax(dim).to(x.dtype).contiguous()

    assert harness.judge("log_softmax", right, (3, 50), dtype=torch.half, layout="transposed")
    wrong = harness.measure("log_softmax", halves, (3, 50), dim=0)
    assert (bool(wrong), wrong.faults[0].kind, wrong.time_us) == (False, "wrong_value", None)
    assert "log_softmax/float32/3x50/dim=0" in repr(wrong)
    timed = harness.measure("log_softmax", right, (3, 50))
    assert timed.time_low_us <= timed.time_us <= timed.time_high_us
    assert (timed.speedup is None) == (timed.evidence == "emulated")
    with pytest.raises(HarnessError, match="did you mean dim"):
        harness.judge("log_softmax", right, (3, 4), dims=0)
    with pytest.raises(HarnessError, match="did you mean prod"):
        harness.judge("prodd", right, (3,))


def test_an_op_of_ones_own_is_judged_by_named_sizes_and_may_be_stored(project):
    op = harness.Op("matmul", torch.mm, {"a": "M K", "b": "K N"})
    assert harness.judge(op, torch.matmul, {"M": 3, "K": 70}, gradient=True)
    wrong = harness.judge(op, lambda a, b: a @ b.detach() + 0 * b[0], K=5, gradient=True, store="s")
    assert wrong.faults[0].result == "the gradient of b"
    (path,) = project.folder.rglob("records.jsonl")
    assert json.loads(path.read_text())["case_id"] == wrong.case_id


def test_a_product_may_drift_no_further_than_atens():
    def status(share):
        def prod(x):
            return (x.double().prod() * share).float()

        return harness.judge("prod", prod, (2**21,), values="drifting").status

    assert (status(1), status(0.9)) == ("pass", "fault")  # the worst-case bound would allow 12%

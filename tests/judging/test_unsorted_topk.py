"""An unsorted topk may give any order, as long as each value stays beside its index."""

import pytest
import torch
from test_shadows import quick_outcomes

from harness import Op
from harness.judging.oracles.bound import Expected
from harness.judging.oracles.pairing import in_expected_order


def router(logits):
    weights, experts = logits.float().sigmoid().topk(4, sorted=False)
    return (weights / weights.sum(-1, True)).to(logits.dtype), experts.int()


def by_expert(logits):
    weights, experts = router(logits)
    experts, order = experts.sort(descending=True)
    return weights.gather(-1, order), experts


def mispaired(logits):
    return router(logits)[0], by_expert(logits)[1]


def backward_in_another_order(logits):
    weights, experts = by_expert(logits)
    other = router(logits)[0]
    return weights.detach() + (other - other.detach()), experts


@pytest.fixture(scope="module")
def spec():
    return Op("router", router, example=(torch.randn(6, 16),), dtypes=["float32", "bfloat16"])


def test_another_order_passes_forward_and_backward(spec):
    outcomes = list(quick_outcomes(spec, by_expert))
    assert not any(outcome.has_failed for outcome in outcomes)
    assert sum(outcome.status == "pass" for outcome in outcomes) > 0.8 * len(outcomes)


@pytest.mark.parametrize("wrong", [mispaired, backward_in_another_order])
def test_a_value_or_a_gradient_beside_the_wrong_index_fails(spec, wrong):
    assert any(outcome.fault("wrong_value") for outcome in quick_outcomes(spec, wrong))


def test_an_index_from_a_tie_takes_the_place_of_the_missing_one():
    values = torch.tensor([[0.7, 0.9, 0.2]])
    expected = Expected(
        values, values, paired_with="ids", indices=torch.tensor([[2, 5, 7]]), dim=-1
    )
    ordered = in_expected_order(values, {"ids": torch.tensor([[7, 9, 2]])}, expected)
    assert torch.equal(ordered, torch.tensor([[0.2, 0.9, 0.7]]))

"""The generated cases are valid, are not too many, and leave no easy way to an unearned pass."""

import itertools

import pytest
import torch

from harness import Op
from harness.frontends.loading import load_specs
from harness.inputs.distributions import DISTRIBUTIONS, make_values
from harness.inputs.generator.drawn import drawn_cases
from harness.inputs.generator.fixed import fixed_cases
from harness.inputs.generator.gradients import gradient_cases
from harness.inputs.generator.timed import timed_cases
from harness.inputs.layouts import blank
from harness.model.errors import HarnessError

CPU = torch.device("cpu")


def test_a_long_list_of_sizes_is_tried_at_its_edges_and_not_at_each_value():
    inputs = Op("double", lambda x: x * 2, {"x": "M N"}, sizes={"M": range(1, 5001)}).inputs
    assert inputs.describe()["sizes"][0][0] == "M: one of 5,000 values from 1 to 5,000"
    rows = {case.sizes["M"] for case in fixed_cases(inputs)}
    assert {1, 63, 64, 65, 4097, 5000} <= rows
    assert (min(rows), max(rows)) == (1, 5000) and len(rows) < 40
    assert max(case.numel for case in drawn_cases(inputs, 20, 2**10, ["float32"], 0)) <= 2**10
    assert max(case.sizes["M"] for case in timed_cases(inputs, 0, small=False)) == 5000


def test_a_listed_size_is_never_below_a_size_that_it_must_cover():
    def add_positions(x, table):
        return x + table[: len(x)]

    example = (torch.randn(5, 8), torch.randn(16, 8))
    (signature,) = Op("add", add_positions, example=example).inputs.signatures
    covering = next(size for size in signature.sizes if size.at_least)
    (covered,) = covering.at_least
    signature = signature.replace_size(covering.name, allowed=(16, 128))
    assert signature.case(sizes={covered: 17}).sizes[covering.name] == 128
    assert not signature.admits(signature.case(sizes={covered: 129}))


@pytest.mark.parametrize(("count", "values"), [(6, [0, 1]), (4, [0, 1, 2]), (12, [0, 1, 2])])
def test_each_value_of_an_argument_meets_each_value_of_every_other(count, values):
    arguments = {f"flag{number}": values for number in range(count)}
    op = Op("add", lambda x, **flags: x + sum(flags.values()), {"x": "N"}, arguments=arguments)
    quick = [case for case, is_quick in fixed_cases(op.inputs).items() if is_quick]
    for one, other in itertools.combinations(arguments, 2):
        assert len({(case.arg(one), case.arg(other)) for case in quick}) == len(values) ** 2


def test_a_backward_pass_gets_strided_vectors():
    inputs = Op("scale", lambda x, weight: x * weight, {"x": "M N", "weight": "N"}).inputs
    weights = (inputs.call(case).tensors[1] for case in gradient_cases(inputs))
    assert not all(blank(w.shape, w.layout, torch.float32, CPU).is_contiguous() for w in weights)


def test_a_modules_constant_fraction_is_varied_but_stays_between_0_and_1():
    class Decay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("variance", torch.full((64,), 0.05))
            self.register_buffer("rate", torch.full((64,), 0.99))

        def forward(self, x):
            return x * self.variance.rsqrt() * (1 - self.rate).log()

    inputs = Op("decay", Decay(), example=(torch.randn(4, 64),)).inputs
    for buffer in inputs.make_tensors(inputs.signatures[0].case(), CPU)[1:]:
        assert 0 < buffer.min() < buffer.max() < 1


def test_an_examples_probabilities_still_sum_to_1_when_it_is_shrunk():
    example = (torch.randn(4, 8), torch.randn(4, 8).softmax(-1))
    inputs = Op("loss", lambda x, p: -(x.log_softmax(-1) * p).sum(-1), example=example).inputs
    stored = next(case for case in fixed_cases(inputs) if case.values == "example")
    assert torch.equal(inputs.make_tensors(stored, CPU)[1], example[1])
    shrunk = inputs.with_sizes(stored, {"N": 2})
    torch.testing.assert_close(inputs.make_tensors(shrunk, CPU)[1].sum(-1), torch.ones(4))


def test_every_distribution_that_a_user_may_name_fills_a_float_tensor():
    made = {name: make_values(name, (8, 9), (1,), torch.half, 0, CPU) for name in DISTRIBUTIONS}
    assert made["dtype_ends"].unique().tolist() == [-65504, -1, 0, 1, 65504]


def test_a_row_with_no_dtype_keeps_its_input_dtype():
    inputs, row = load_specs()["log_softmax_backward"].inputs, {"input_dtype": "fp16"}
    assert inputs.case_of_row((4, 8), "float32", row).arg("input_dtype") == "float16"
    assert inputs.case_of_row((4, 8), "float16", row).arg("input_dtype") is None


def test_a_size_that_does_not_fit_the_others_is_refused_with_one_that_does():
    def write(cache, slots, new):
        cache[slots] = new

    example = (torch.randn(16, 8), torch.tensor([9, 2, 14, 5, 0]), torch.randn(5, 8))
    inputs = Op("write", write, example=example).inputs
    cache, slots, _ = (tensor.dims[0].names[0] for tensor in inputs.signatures[0].tensors)
    with pytest.raises(HarnessError, match=f"{cache}=10 with .* it would take {cache}=100"):
        inputs.case_of_shape({cache: 10, slots: 100}, "float32")

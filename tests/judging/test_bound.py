"""The references and the bound against values worked out by hand; and the cases themselves."""

import math

import pytest
import torch

from harness.frontends.loading import load_specs
from harness.inputs.layouts import lay_out
from harness.judging.oracles.bound import Expected, allowance, error_ratios
from harness.judging.oracles.draws import judge_samples
from harness.judging.oracles.exponential import ExponentialDistribution
from harness.model.case import LAYOUTS, Case
from harness.model.settings import Settings
from harness.runs.planning import selection

INF, NAN = math.inf, math.nan
F16, F32, F64 = torch.float16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("op", "dtype", "x", "right", "wrong"),
    [
        ("log_softmax", F32, [0, -200], [0, -200], [0, -INF]),
        ("log_softmax", F32, [1e8, 1e8], [-0.6931472] * 2, [0, 0]),
        (
            "log_softmax",
            F16,
            [15.9921875, -65504, 10.9],
            [-0.006116, -INF, -5.0999],
            [0, -INF, -5.098],
        ),
        ("log_softmax", F64, [0, 0], [-math.log(2)] * 2, [-0.693147180559] * 2),
        ("logsumexp", F32, [INF, 1], [INF], [NAN]),
        ("logsumexp", F32, [-INF, NAN], [NAN], [-INF]),
        ("logsumexp", F16, [0] * 70000, [11.156], [INF]),
        ("logsumexp", F32, [1e4] * 2**20, [10013.863], [10013.170]),
        ("safe_softmax", F32, [-INF, -INF], [0, 0], [NAN, NAN]),
        ("safe_softmax", F32, [0] * 4097, [1 / 4097] * 4097, [1 / 4096] * 4097),
        ("prod", F16, [300, 300], [INF], [65504]),
        ("prod", F16, [300, 300, 0.001, 0.001], [0.0901], [INF]),
        ("prod", F64, [1e200, 1e-200], [1], [NAN]),
        ("prod", F32, [2, -0.5, 4], [-4], [-4.0000005]),
        ("prod", torch.bfloat16, [1 + 2**-7] * 512, [53.76], [43.75]),
        ("prod", torch.int64, [4097, 4097], [16785409], [16785408]),
    ],
)
def test_right_passes_and_wrong_fails(op, dtype, x, right, wrong):
    spec = load_specs()[op]
    case = spec.case((len(x),), 0, str(dtype).removeprefix("torch."))
    expected = spec.expect(case, torch.tensor(x, dtype=dtype))
    allowed = allowance(expected.values, expected.slack, dtype)
    if expected.exact is not None:
        allowed = torch.where(expected.exact, expected.slack, allowed)
    worst = [
        error_ratios(torch.tensor(got, dtype=dtype), Expected(expected.values, allowed)).max()
        for got in (right, wrong)
    ]
    assert worst[0] <= 1 < worst[1]


@pytest.mark.parametrize("dtype", [F16, torch.bfloat16, F32, F64])
def test_atens_draws_raise_no_alarm(dtype):
    generator = torch.Generator().manual_seed(0)
    for size, lambd in [(2**22, 1.0), *((size, 0.3) for size in range(1, 3000, 37))]:
        x = torch.empty(size, dtype=dtype).exponential_(lambd, generator=generator)
        distribution = ExponentialDistribution(lambd)
        assert judge_samples([distribution.sample({"result": x})], distribution) == []


@pytest.mark.parametrize("layout", LAYOUTS[:-1])
def test_a_layout_keeps_the_values(layout):
    x = torch.arange(24.0).view(2, 3, 4)
    laid = lay_out(x, layout)
    assert torch.equal(laid, x)
    assert (laid.is_contiguous() and not laid.storage_offset()) == (layout == "contiguous")


def test_generated_cases_are_seeded_varied_and_survive_json():
    spec = load_specs()["logsumexp"]
    drawn = [selection.generated_cases(Settings(seed=seed), spec) for seed in (*range(10), 0)]
    assert drawn[0] == drawn[-1] != drawn[1]
    cases = list(dict.fromkeys(case for each in drawn for case in each))
    assert {len(case.shape) for case in cases} == set(range(6))
    assert {case.layout(0) for case in cases} == set(LAYOUTS)
    assert {case.values for case in cases} >= {"masked", "masked_rows", "inf", "nan", "offset"}
    assert [Case.from_json(case.to_json()) for case in cases] == cases
    assert len({case.id for case in cases}) == len(cases)


def test_there_are_118_standard_cases():
    assert len({case for spec in load_specs().values() for case in spec.standard_cases()}) == 118

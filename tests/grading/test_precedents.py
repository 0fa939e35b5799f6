"""What a call that the oracle has passed does and does not excuse in a later call."""

from types import SimpleNamespace

import pytest
import torch

from harness.service.grading.precedents import Precedents


def call(expected, is_listed=True, elements=1000):
    spec = SimpleNamespace(inputs=SimpleNamespace(is_listed=lambda case: is_listed))
    return SimpleNamespace(spec=spec, case=None, elements=elements, device_results=lambda: expected)


def rounded_otherwise(expected):
    return {**expected, "y": expected["y"] * (1 + 1e-7 * torch.randn_like(expected["y"]))}


def expected_results():
    y = torch.randn(50, 64) * torch.logspace(-6, 6, 50)[:, None]
    y[0, 0], y[-1, 1], y[2, 2] = -torch.inf, 0, torch.nan
    return {"y": y, "index": torch.arange(10**6, 10**6 + 50)}


@pytest.fixture
def precedents():
    precedents, expected = Precedents(), expected_results()
    assert not precedents.cover(call(expected), rounded_otherwise(expected))
    precedents.add(call(expected), rounded_otherwise(expected))
    return precedents


def test_like_rounding_passes_only_on_a_workload_that_is_as_large(precedents):
    results = rounded_otherwise(expected := expected_results())
    assert precedents.cover(call(expected), results)
    assert not precedents.cover(call(expected, is_listed=False), results)
    assert not precedents.cover(call(expected, elements=999), results)


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1 + 1e-5), (torch.bfloat16, 1.02)])
def test_one_noisy_row_excuses_no_error_in_the_others(dtype, factor):
    precedents, y = Precedents(), torch.randn(50, 64).to(dtype)
    noisy = torch.cat([100 * y[:1], y[1:]])
    precedents.add(call({"y": y}), {"y": noisy})
    assert precedents.cover(call({"y": y}), {"y": y})
    assert not precedents.cover(call({"y": y}), {"y": y * factor})


@pytest.mark.parametrize(
    ("name", "where", "change"),
    [
        ("y", (1, 5), lambda x: x + 1e-10),  # in a row that is tiny beside the others
        ("y", (0, 0), lambda x: -3e38),
        ("y", (-1, 1), lambda x: 1e-3),
        ("y", (2, 2), lambda x: 0),
        ("y", (7, 7), lambda x: torch.nan),
        ("y", ..., lambda x: x * (1 + 4e-7)),  # no element stands out
        ("index", 3, lambda x: x + 1),
    ],
)
def test_any_other_difference_goes_to_the_oracle(precedents, name, where, change):
    results = rounded_otherwise(expected := expected_results())
    results[name] = results[name].clone()
    results[name][where] = change(results[name][where])
    assert not precedents.cover(call(expected), results)

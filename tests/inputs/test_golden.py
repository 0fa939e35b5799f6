"""What stored runs rely on: the ids of the shipped cases, and the bits of their inputs.

The files in golden/ were written by the first release. Cases may be appended, but none may change.
"""

import hashlib
import json
import math

import pytest
import torch

from conftest import golden
from harness import Op
from harness.frontends.loading import load_specs
from harness.inputs.distributions import make_values
from harness.model.case import FLOATS, INTEGERS
from harness.model.settings import Settings
from harness.runs.planning import selection

CPU = torch.device("cpu")
FOR_INTEGERS = ("odd", "small", "powers_of_two", "past_half", "integers")
RMS_NORM = Op(
    "rms_norm",
    lambda x, weight, eps: torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps),
    {"x": "full", "weight": "last"},
    arguments={"eps": [1e-6]},
)
SPECS = {**load_specs(), "rms_norm": RMS_NORM}


def digest(parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def bits(tensor):
    if tensor.is_floating_point():  # a NaN's payload is the processor's choice
        tensor = tensor.masked_fill(tensor.isnan(), math.nan)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def groups_of(spec):
    return {
        "fixed": selection.fixed_cases(Settings(), spec),
        "timed": selection.latency_cases(Settings(), spec, True),
        "timed_with_no_gpu": selection.latency_cases(Settings(), spec, False),
        "gradient": [c.replace(scenario="") for c in selection.gradient_cases(Settings(), spec)],
    }


def ids_digest(cases):
    return digest((c.id + json.dumps(c.to_json(), sort_keys=True)).encode() for c in cases)


def distribution_digest(distribution):
    return digest(
        bits(make_values(distribution, shape, dims, getattr(torch, dtype), 3, CPU))
        for dtype in FLOATS + (INTEGERS if distribution in FOR_INTEGERS else ())
        for shape, dims in (((6, 300), (1,)), ((3, 5, 7), (0, 2)))
    )


def inputs_digest(spec, cases):
    small = [case for case in cases if math.prod(case.shape) <= 256]
    return digest(bits(tensor) for case in small for tensor in spec.inputs.make_tensors(case, CPU))


@pytest.mark.parametrize("op", SPECS)
def test_cases_keep_their_ids_and_their_inputs(op):
    groups, frozen = groups_of(SPECS[op]), golden("case_ids")[op]
    for group, (count, expected) in frozen.items():
        assert ids_digest(groups[group][:count]) == expected, group
    assert inputs_digest(SPECS[op], groups["fixed"][: frozen["fixed"][0]]) == golden("inputs")[op]


@pytest.mark.parametrize("distribution", golden("distributions"))
def test_a_distribution_keeps_its_bits(distribution):
    assert distribution_digest(distribution) == golden("distributions")[distribution]

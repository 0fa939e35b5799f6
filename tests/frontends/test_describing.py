"""What is inferred from an example call, what named sizes say, and which specs are refused."""

import sys

import pytest
import torch

from conftest import KERNELS
from harness import Input, Op
from harness.inputs.generator.fixed import fixed_cases
from harness.model.case import LAYOUTS
from harness.model.errors import HarnessError

sys.path.insert(0, str(KERNELS))
from references import SPECS

X = torch.randn(4, 6)


@pytest.mark.parametrize(
    ("op", "words"),
    [
        ("square_matmul", "(a: T[M, K], b: T[K, N])"),
        ("attention", "q: T[B, H*G, L, D], k: T[B, H, S, D], v: T[B, H, S, E]"),
        ("linear", "b: T[N, K], None"),
        ("embedding", "indices in [0, K)"),
        ("rows_at", "indices in [-M, M)"),
        ("loss", "indices in [0, N) or ignore_index"),
        ("by_groups", "N: a multiple of 32"),
        ("route", "N: at least 2"),
        ("convolution", "L: at least E"),
        ("layer_norm", "input: T[M, 16], weight: T[16]"),
        ("log", "T[M, N] positive"),
        ("sum_as", "(x: T[M, N], T)"),
        ("adam_", "mean: T[M, N] (changed in place)"),
        ("masked_softmax", "mask: bool[M, N]"),
        ("concatenate", "(parts[0]: T[M, N], parts[1]: T[M, K]"),
    ],
)
def test_an_example_is_generalised(op, words):
    described = SPECS[op].inputs.describe()
    assert words in " ".join([*described["signatures"], *described["sizes"][0]])


def test_the_command_prints_what_was_inferred(project):
    done = project.run("ops", "--spec", KERNELS / "any_op_specs.py", "--op", "gather")
    # `gather` would take fewer rows of indices too, but only by ignoring the other rows.
    assert "(a: T[M, N], 1, c: int64[M, K] indices in [0, N))" in done.stdout
    assert "N: not 0" in done.stdout


def test_each_size_and_each_layout_is_among_the_fixed_cases():
    cases = list(fixed_cases(SPECS["square_matmul"].inputs))
    for name in "MKN":
        assert {0, 1, 17, 63, 64, 65, 127, 129, 4097} <= {case.sizes[name] for case in cases}
    for tensor in range(2):
        assert {case.layout(tensor) for case in cases} == set(LAYOUTS)


def test_a_long_size_meets_each_argument():
    op = Op(
        "f", lambda x, first: x[:, :1] if first else x, {"x": "M N"}, arguments={"first": [1, 0]}
    )
    long = [c for c in fixed_cases(op.inputs) if c.sizes["N"] > 4096 and op.is_quick(c)]
    assert {case.arg("first") for case in long} == {0, 1}
    assert {case.arg("first") for case in op.gradient_cases() if case.sizes["N"] > 4096} == {0, 1}


def test_named_sizes_keep_to_their_values_and_tensors_to_their_domains():
    inputs = {
        "p": Input("M 2*N", domain="probabilities"),
        "edges": Input("N", domain="sorted"),
        "at": Input("M", torch.int32, below="N"),
        "scale": Input("", torch.float32, domain="positive", optional=True),
        "own": Input("N", make=lambda N: torch.arange(N)),
    }
    op_inputs = Op("f", lambda p, edges, at, scale, own: p, inputs, sizes={"N": [4, 8]}).inputs
    cases = [c for c in fixed_cases(op_inputs) if op_inputs.is_valid(c) and c.numel < 999]
    assert {case.sizes["N"] for case in cases} == {4, 8}
    assert {case.arg("scale") for case in cases} == {None, "None"}
    for case in (case for case in cases if not case.layouts):
        p, edges, at, *scale, own = op_inputs.make_tensors(case, torch.device("cpu"))
        assert torch.allclose(p.float().sum(-1), torch.tensor(1.0), atol=0.02)
        assert (edges.diff() >= 0).all()
        assert at.dtype == torch.int32
        assert ((at >= 0) & (at < len(edges))).all()
        assert all(each > 0 for each in scale)
        assert own.tolist() == list(range(len(edges)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"example": (X, X)}, "its reference raises RuntimeError"),
        ({"example": (X,)}, "its reference raises TypeError"),
        ({"inputs": {"a": "M K", "b": "K N"}, "sizes": {"Q": [1]}}, "no size 'Q'"),
        ({"inputs": {"a": "M K", "b": "K/2 N"}}, "'K/2' is no size"),
        ({"inputs": {"a": "M K", "b": "N"}}, "RuntimeError"),
        ({"inputs": {"a": "full", "b": "K N"}}, "does not go with named sizes"),
        ({"inputs": {"a": Input("M", domain="postive")}}, "did you mean positive"),
        ({"example": (X, X.T), "arguments": {"out": 3}}, "takes a list of values"),
    ],
)
def test_a_spec_that_cannot_work_is_refused_with_its_line(arguments, words):
    with pytest.raises(HarnessError, match=r"test_describing.py, line \d+: f: ") as refusal:
        Op("f", torch.mm, **arguments).inferred()
    assert words in str(refusal.value)

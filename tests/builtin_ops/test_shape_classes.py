"""`ops` on changing shapes, against a mock of an H100 that specialises as Triton does."""

import os
import subprocess
import sys

import pytest

from conftest import ROOT

START = """
import dataclasses, random, torch
from mock_launches import LAUNCHES
import ops
from ops import rowwise, targets
from ops.kernels import formulas
"""

SAME_AS_PLANNED = """
h100 = targets.target_of(torch.device("cpu"))
others = {"cores": 304, "warp_size": 64, "max_warps": 16, "max_tile": 16384, "nvidia": False}
draw, memory, resized = random.Random(0), torch.empty(2**24 + 1), 0
calls = [
    lambda x: ops.log_softmax(x, -1),
    lambda x: ops.log_softmax_backward(x, x, -1, x.dtype),
    lambda x: ops.logsumexp(x, -1, keepdim=True),
    lambda x: ops.prod_dim(x, -1),
    lambda x: ops.prod(x),
    lambda x: rowwise.apply(formulas.LOGSUMEXP_BACKWARD.value, x, x[:, 0].clone(), (1,), x.dtype),
    lambda x: rowwise.apply(formulas.PROD_BACKWARD.value, x, x[0, 0], (0, 1), x.dtype),
]

def launched(call, x):
    LAUNCHES.clear(), scratch.clear()
    rowwise._prepare.cache_clear()
    out = call(x)
    return out.shape, out.stride(), out.dtype, scratch[-1:], [launch[:4] for launch in LAUNCHES]

def near(n):
    return max(1, n + draw.choice([0, 1, -1, 8, 16, -16, draw.randrange(n // 2 + 1), -(n // 3)]))

def recording_new_empty(x, size, dtype):
    scratch.extend([(size, dtype)] if isinstance(size, int) else [])
    return torch.empty(size, dtype=dtype)

scratch, torch.Tensor.new_empty = [], recording_new_empty
for target in (h100, dataclasses.replace(h100, **others)):
    rowwise.target_of, kept = lambda device: target, {}
    for _ in range(300):
        call, dtype = draw.choice(calls), draw.choice([torch.bfloat16, torch.float32])
        first_length = 2 ** draw.randrange(1, 18)
        first_rows = 2 ** draw.randrange(min(15, 23 - first_length.bit_length()))
        start = draw.random() < 0.1
        for _ in range(12):
            rows, length = draw.choice([first_rows, near(first_rows)]), near(first_length)
            x = memory.view(dtype)[start : start + rows * length].view(rows, length)
            rowwise._families = kept
            by_class = launched(call, x)
            resized += not rowwise._prepare.cache_info().misses
            rowwise._families = {}
            assert by_class == launched(call, x), (rows, length, dtype)
assert resized > 2000, resized
"""

FEW_BUILDS = """
for rows in range(1, 3000):
    x = torch.empty(rows, 100)
    ops.log_softmax(x, -1), ops.logsumexp(x, 1), ops.exponential_(x), ops.exponential_(x[0, :rows])
assert len(LAUNCHES) > 9000 > 100 > sum(launch[4] for launch in LAUNCHES)
"""

SWITCHED = """
ops.log_softmax(torch.empty(1024, 131072, device="meta"), -1)
print(*{launch[0] for launch in LAUNCHES}, *{name for launch in LAUNCHES for name in launch[3]})
"""


def run(script, **environment):
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}
    command = [sys.executable, "-c", START + script]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("script", [SAME_AS_PLANNED, FEW_BUILDS], ids=["same", "few"])
def test_a_new_shape_takes_the_launches_and_builds_that_planning_would_give(script):
    done = run(script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("switch", "gone", "stays"),
    [("PIPELINING", "pipelined", "launch_pdl"), ("CHAINING", "launch_pdl", "pipelined")],
)
def test_pipelining_and_chaining_can_be_switched_off(switch, gone, stays):
    words = run(SWITCHED, **{f"TRITON_OP_HARNESS_{switch}": "0"}).stdout.split()
    assert stays in words
    assert gone not in words

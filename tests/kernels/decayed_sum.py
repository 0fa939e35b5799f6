"""A correct op of two kernels with torch's ops between them. Tests plant faults in copies of it."""

import torch
import triton
import triton.language as tl

import harness


def reference(x, decay, scale):
    state, states = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = state * decay[:, t].sigmoid() + x[:, t]
        states.append(state)
    states = torch.stack(states, 1) * 2
    is_earlier = torch.ones(x.shape[1:], dtype=torch.bool).tril(x.shape[2] - x.shape[1])
    return (states * is_earlier).sum(-1) * scale


@triton.jit
def scan(x_ptr, decay_ptr, states_ptr, steps, width, BLOCK: tl.constexpr):
    batch, cols = tl.program_id(0), tl.arange(0, BLOCK)
    mask = cols < width
    offsets = batch * steps * width + cols
    state = tl.zeros([BLOCK], tl.float32)
    for _ in range(steps):
        x = tl.load(x_ptr + offsets, mask, other=0.0)
        gate = tl.sigmoid(tl.load(decay_ptr + offsets, mask, other=0.0))
        state *= gate
        state += x
        tl.store(states_ptr + offsets, state, mask)
        offsets += width


@triton.jit
def earlier_sum(states_ptr, out_ptr, steps, width, scale, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    states = tl.load(states_ptr + row * width + cols, cols < width, other=0.0)
    is_earlier = cols <= row % steps + width - steps
    total = tl.sum(tl.where(is_earlier, states, 0.0), 0)
    tl.store(out_ptr + row, total * scale)


def decayed_sum(x, decay, scale):
    (batches, steps, width), block = x.shape, triton.next_power_of_2(x.shape[2])
    states, out = torch.empty_like(x), x.new_empty(x.shape[:2])
    scan[(batches,)](x, decay, states, steps, width, block)
    earlier_sum[(batches * steps,)](states * 2, out, steps, width, scale, block)
    return out


SPEC = harness.Op(
    "decayed_sum",
    reference,
    {"x": "B T D", "decay": "B T D"},
    arguments={"scale": [0.3]},
    dtypes=["float32"],
    sizes={"T": [1, 2, 3, 5]},
)

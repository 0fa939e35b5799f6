"""A gated linear recurrence over packed sequences, each of which has its own initial state.

harness check --spec examples/packed_scan.py

The harness recognises the offsets and the gates in the one example.
"""

import itertools

import torch
import triton
import triton.language as tl

import harness


def reference(x, gates, initial_states, cu_seqlens):
    """Return `h[t] = gates[t] * h[t - 1] + x[t]` for each row, and each sequence's last state."""
    rows, last_states = [], []
    for state, ends in zip(initial_states, itertools.pairwise(cu_seqlens.tolist()), strict=True):
        state = state.float()
        for t in range(*ends):
            state = gates[t].float() * state + x[t].float()
            rows.append(state)
        last_states.append(state)
    return torch.stack(rows).to(x.dtype), torch.stack(last_states)


@triton.jit
def combine(gate_a, state_a, gate_b, state_b):
    return gate_a * gate_b, state_a * gate_b + state_b


@triton.jit
def kernel(
    x_ptr, gates_ptr, initial_ptr, offsets_ptr, out_ptr, last_ptr, d,
    BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Scan BLOCK_D columns of one sequence in each program, BLOCK_T rows at a time."""
    pid, num_pid_d = tl.program_id(0).to(tl.int64), tl.cdiv(d, BLOCK_D)
    sequence, offs_d = pid // num_pid_d, pid % num_pid_d * BLOCK_D + tl.arange(0, BLOCK_D)
    first, end = tl.load(offsets_ptr + sequence), tl.load(offsets_ptr + sequence + 1)
    state = tl.load(initial_ptr + sequence * d + offs_d, offs_d < d, other=0).to(tl.float32)
    for start in range(first, end, BLOCK_T):
        offs_t = start + tl.arange(0, BLOCK_T).to(tl.int64)[:, None]
        offsets, mask = offs_t * d + offs_d[None, :], (offs_t < end) & (offs_d[None, :] < d)
        x = tl.load(x_ptr + offsets, mask, other=0).to(tl.float32)
        gates = tl.load(gates_ptr + offsets, mask, other=1).to(tl.float32)
        x = tl.where(offs_t == start, gates * state[None, :] + x, x)
        _, states = tl.associative_scan((gates, x), 0, combine)
        tl.store(out_ptr + offsets, states, mask)
        state = tl.sum(tl.where(offs_t == start + BLOCK_T - 1, states, 0.0), 0)
    tl.store(last_ptr + sequence * d + offs_d, state, offs_d < d)


def packed_scan(x, gates, initial_states, cu_seqlens):
    tensors = [tensor.contiguous() for tensor in (x, gates, initial_states, cu_seqlens)]
    sequences, d = initial_states.shape
    out, last_states = torch.empty_like(tensors[0]), x.new_empty(sequences, d, dtype=torch.float32)
    kernel[(sequences * triton.cdiv(d, 64),)](*tensors, out, last_states, d, 32, 64)
    return out, last_states


EXAMPLE = (torch.randn(20, 8), torch.rand(20, 8), torch.randn(3, 8), torch.tensor([0, 7, 9, 20]))
SPEC = harness.Op(
    "packed_scan",
    reference,
    example=EXAMPLE,
    function=packed_scan,
    dtypes=["float32", "float16", "bfloat16"],
)
SUPPORTS = {"packed_scan": {"non_empty": True}}

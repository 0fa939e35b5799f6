"""Wall time of a call on small float32 inputs, beside aten's: `python benchmarks/host_time.py`.

It needs a GPU, and takes op names as arguments. Each figure is the median over the rounds of a
round's mean. Where the shape changes, no shape comes twice. Other processes fill the compile cache
first, and the first round, which loads most kernels from that cache, is left out.
"""

import contextlib
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import ops

Call = Callable[[torch.Tensor], Any]
ROUNDS = 10
CALLS = 300  # in each round
# Our call and aten's, for each op.
CALLS_BY_OP: dict[str, tuple[Call, Call]] = {
    "log_softmax": (lambda x: ops.log_softmax(x, -1), lambda x: torch.log_softmax(x, -1)),
    "log_softmax_backward": (
        lambda x: ops.log_softmax_backward(x, x, -1, torch.float32),
        lambda x: torch._log_softmax_backward_data(x, x, -1, torch.float32),
    ),
    "logsumexp": (lambda x: ops.logsumexp(x, -1), lambda x: torch.logsumexp(x, -1)),
    "safe_softmax": (lambda x: ops.safe_softmax(x, -1), lambda x: torch._safe_softmax(x, -1)),
    "prod": (lambda x: ops.prod(x), lambda x: torch.prod(x)),
    "prod_dim": (lambda x: ops.prod_dim(x, -1), lambda x: torch.prod(x, -1)),
    "exponential_": (lambda x: ops.exponential_(x), lambda x: x.exponential_()),
}


def round_us(call: Call, inputs: Sequence[torch.Tensor]) -> float:
    """Return the mean wall time of a call over `inputs`, in microseconds."""
    torch.accelerator.synchronize()
    start = time.perf_counter()
    for x in inputs:
        call(x)
    torch.accelerator.synchronize()
    return (time.perf_counter() - start) / len(inputs) * 1e6


def compare(
    ours: Call, aten: Call, inputs: Sequence[torch.Tensor], routing: Any = contextlib.nullcontext
) -> str:
    """Time both calls in alternating rounds, and return a cell with the times and their ratio.

    `ours` runs inside the context manager `routing`, such as `ops.enabled`.
    """
    times = []
    for round_index in range(ROUNDS):
        with routing():
            ours_us = round_us(ours, inputs[round_index::ROUNDS])
        times.append((ours_us, round_us(aten, inputs[round_index::ROUNDS])))
    ours_us, aten_us = map(statistics.median, zip(*times[1:], strict=True))
    return f"{ours_us:.1f} / {aten_us:.1f} = {ours_us / aten_us:.2f}x"


def with_backward(call: Call, x: torch.Tensor) -> Call:
    """Return a call that also runs the backward pass."""
    grad = torch.ones_like(call(x))
    return lambda x: torch.autograd.grad(call(x), x, grad)


class AtenInPython(torch.autograd.Function):
    """aten's own kernels, which show what a backward pass costs just for being in Python."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(y := x.log_softmax(-1))
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return torch._log_softmax_backward_data(grads[0], ctx.saved_tensors[0], -1, torch.float32)


def inputs_of_each_kind() -> tuple[list[torch.Tensor], ...]:
    """Return three lists of inputs: of one shape, of new row counts, and of new row lengths."""
    memory = torch.ones(2**20, device=torch.accelerator.current_accelerator())
    sizes = random.Random(0).sample(range(2, 2 + ROUNDS * CALLS), ROUNDS * CALLS)
    same = [memory[: 64 * 1024].view(64, 1024)] * len(sizes)
    new_rows = [memory[: rows * 128].view(rows, 128) for rows in sizes]
    return same, new_rows, [memory[: 63 * length].view(63, length) for length in sizes]


def compile_kernels(name: str) -> None:
    for inputs in inputs_of_each_kind():
        round_us(CALLS_BY_OP[name][0], inputs)


def main() -> None:
    if not torch.accelerator.is_available():
        sys.exit("host_time.py needs a GPU")
    names = sys.argv[1:] or list(CALLS_BY_OP)
    with multiprocessing.get_context("spawn").Pool(len(names)) as pool:
        pool.map(compile_kernels, names)
    same, new_rows, new_lengths = inputs_of_each_kind()
    requiring_grad = [same[0].clone().requires_grad_()] * (len(same) // 4)
    titles = "Op|Same shape|New row count|New row length|Forward and backward|Under `enabled()`"
    print(f"| {titles.replace('|', ' | ')} |\n{'|---' * 6}|")
    for name in names:
        ours, aten = CALLS_BY_OP[name]
        cells = [compare(ours, aten, inputs) for inputs in (same, new_rows, new_lengths)]
        if name in ("log_softmax_backward", "exponential_"):
            cells.append("")
        else:
            our_step, aten_step = (with_backward(call, requiring_grad[0]) for call in (ours, aten))
            cells.append(compare(our_step, aten_step, requiring_grad))
        cells.append(compare(aten, aten, same, ops.enabled))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    in_python, in_aten = (
        with_backward(call, requiring_grad[0])
        for call in (AtenInPython.apply, CALLS_BY_OP["log_softmax"][1])
    )
    cell = compare(in_python, in_aten, requiring_grad)
    print(f"\naten's own kernels in an `autograd.Function`: {cell}")


if __name__ == "__main__":
    main()

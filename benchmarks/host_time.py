"""Wall time of a call on small float32 inputs, beside aten's: `python benchmarks/host_time.py`.

It needs a card, and takes the names of ops. A figure is the median over rounds of a round's mean.
No changing shape comes twice. Other processes fill the compile cache first, and the first round,
which loads most kernels from it, is left out.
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
ROUNDS, CALLS = 10, 300
CALLS_OF: dict[str, tuple[Call, Call]] = {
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
    torch.accelerator.synchronize()
    began = time.perf_counter()
    for x in inputs:
        call(x)
    torch.accelerator.synchronize()
    return (time.perf_counter() - began) / len(inputs) * 1e6


def compared(
    own: Call, aten: Call, inputs: Sequence[torch.Tensor], routing: Any = contextlib.nullcontext
) -> str:
    times = []
    for turn in range(ROUNDS):
        with routing():
            own_us = round_us(own, inputs[turn::ROUNDS])
        times.append((own_us, round_us(aten, inputs[turn::ROUNDS])))
    own_us, aten_us = map(statistics.median, zip(*times[1:], strict=True))
    return f"{own_us:.1f} / {aten_us:.1f} = {own_us / aten_us:.2f}x"


def with_backward(call: Call, x: torch.Tensor) -> Call:
    grad = torch.ones_like(call(x))
    return lambda x: torch.autograd.grad(call(x), x, grad)


class AtenInPython(torch.autograd.Function):
    """What a gradient costs only for being called from Python."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(y := x.log_softmax(-1))
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return torch._log_softmax_backward_data(grads[0], ctx.saved_tensors[0], -1, torch.float32)


def inputs_of_each_kind() -> tuple[list[torch.Tensor], ...]:
    """Of the same shape, of new row counts, and of new row lengths."""
    memory = torch.ones(2**20, device=torch.accelerator.current_accelerator())
    sizes = random.Random(0).sample(range(2, 2 + ROUNDS * CALLS), ROUNDS * CALLS)
    same = [memory[: 64 * 1024].view(64, 1024)] * len(sizes)
    new_rows = [memory[: rows * 128].view(rows, 128) for rows in sizes]
    return same, new_rows, [memory[: 63 * length].view(63, length) for length in sizes]


def compile_kernels(name: str) -> None:
    for inputs in inputs_of_each_kind():
        round_us(CALLS_OF[name][0], inputs)


def main() -> None:
    if not torch.accelerator.is_available():
        sys.exit("host_time.py needs a card")
    names = sys.argv[1:] or list(CALLS_OF)
    with multiprocessing.get_context("spawn").Pool(len(names)) as pool:
        pool.map(compile_kernels, names)
    same, new_rows, new_lengths = inputs_of_each_kind()
    tracked = [same[0].clone().requires_grad_()] * (len(same) // 4)
    titles = "Op|Same shape|New row count|New row length|Forward and backward|Under `enabled()`"
    print(f"| {titles.replace('|', ' | ')} |\n{'|---' * 6}|")
    for name in names:
        own, aten = CALLS_OF[name]
        cells = [compared(own, aten, inputs) for inputs in (same, new_rows, new_lengths)]
        if name in ("log_softmax_backward", "exponential_"):
            cells.append("")
        else:
            own_step, aten_step = (with_backward(call, tracked[0]) for call in (own, aten))
            cells.append(compared(own_step, aten_step, tracked))
        cells.append(compared(aten, aten, same, ops.enabled))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    in_python, in_aten = (
        with_backward(call, tracked[0]) for call in (AtenInPython.apply, CALLS_OF["log_softmax"][1])
    )
    print(
        f"\naten's own kernels in an `autograd.Function`: {compared(in_python, in_aten, tracked)}"
    )


if __name__ == "__main__":
    main()

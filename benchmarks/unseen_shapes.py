"""`ops` on shapes drawn at random from the families that its tuning table serves worst.

    python benchmarks/unseen_shapes.py held-out             # time them, on an idle GPU
    python benchmarks/unseen_shapes.py tuning --cases FILE  # write them for `harness tune --cases`

Tune on the one set, and report the other. The timer is Triton's `do_bench`, which shares no code
with the harness's. It flushes the cache before each call, so no launch overlaps an earlier call's.
"""

import argparse
import csv
import functools
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from triton.testing import do_bench

from harness.project import implementations

Shape = tuple[int, int, int]  # the dims before the reduced one, that dim, and the inner size
FORWARD, BACKWARD = "log_softmax", "log_softmax_backward"
REDUCTIONS = ("logsumexp", "prod_dim")
INPUT_BYTES = (100e6, 250e6)


class Drawn(NamedTuple):
    family: str
    op: str
    dtype: str
    shape: Shape


def _between(draw: random.Random, low: float, high: float) -> int:
    """Draw an integer whose logarithm is uniform."""
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def _filled(elements: int, length: int, inner: int) -> Shape:
    """Return the shape whose first dim brings it to about `elements`."""
    return max(1, elements // (length * inner)), length, inner


# Each family draws a shape of about `n` elements.
FAMILIES: dict[str, Callable[[random.Random, int], Shape]] = {
    "middle dim of thousands, odd inner size of hundreds": lambda draw, n: _filled(
        n, _between(draw, 1000, 9999), _between(draw, 100, 998) | 1
    ),
    "leading dim of millions, a few columns": lambda draw, n: (
        (1, n // (columns := _between(draw, 2, 24)), columns)
    ),
    "short middle dim, large odd inner size": lambda draw, n: _filled(
        n, _between(draw, 3, 64), _between(draw, 5000, 200_000) | 1
    ),
    "any middle dim": lambda draw, n: _filled(n, _between(draw, 2, 4096), _between(draw, 2, 4096)),
    "last dim": lambda draw, n: _filled(n, _between(draw, 8, 200_000), 1),
}


def drawn_cases(which: str, count: int, op_names: Sequence[str]) -> Iterator[Drawn]:
    """Yield `count` shapes for each family, op and dtype. The name of the set is the seed."""
    for family, shape_of in FAMILIES.items():
        for op in op_names:
            for dtype in ("bfloat16", "float32"):
                draw = random.Random(f"{which} {family} {op} {dtype}")
                for _ in range(count):
                    elements = _between(draw, *INPUT_BYTES) // getattr(torch, dtype).itemsize
                    yield Drawn(family, op, dtype, shape_of(draw, elements))


def time_us(call: Callable[[], object]) -> float:
    return 1e3 * do_bench(call, warmup=1, rep=4, return_mode="median")


def inputs_of(case: Drawn) -> tuple[Any, ...]:
    x = torch.randn(case.shape, dtype=getattr(torch, case.dtype), device="cuda")
    return (x, 1) if case.op == FORWARD else (x, -x.abs() - math.log(case.shape[1]), 1, x.dtype)


def _reference(x: torch.Tensor, *others: Any) -> torch.Tensor:
    """Compute either op with sums, since aten's own kernels take seconds on some of the shapes."""
    wide = x.float()
    if len(others) == 1:
        return (wide - wide.logsumexp(1, keepdim=True)).to(x.dtype)
    return (wide - others[0].float().exp() * wide.sum(1, keepdim=True)).to(x.dtype)


def measure(ops: Any, case: Drawn, with_peer: bool) -> dict[str, float]:
    """Check the result, and return the share of a copy and any speedup over the best peer."""
    arguments = inputs_of(case)
    call, x = functools.partial(getattr(ops, case.op), *arguments), arguments[0]
    tolerance = 2e-2 if x.itemsize == 2 else 1e-4
    torch.testing.assert_close(call(), _reference(*arguments), rtol=tolerance, atol=tolerance)
    tensors_moved, us = 2 if case.op == FORWARD else 3, time_us(call)
    figures = {"us": us, "share": tensors_moved / 2 * time_us(x.clone) / us}
    if with_peer:
        torch._dynamo.reset()
        aten = torch.log_softmax if case.op == FORWARD else torch._log_softmax_backward_data
        peers = aten, torch.compile(aten, dynamic=False)
        figures["over_peer"] = min(time_us(functools.partial(p, *arguments)) for p in peers) / us
    return figures


def write_cases(cases: list[Drawn], path: str) -> None:
    with open(path, "w", newline="") as file:
        rows = ((c.op, "x".join(map(str, c.shape)), 1, c.dtype) for c in cases)
        csv.writer(file).writerows([("op", "shape", "dim", "dtype"), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("set", help="tuning, held-out, or any other name for a new set")
    parser.add_argument("--count", type=int, default=4, help="shapes for each family, op and dtype")
    parser.add_argument("--family", default="", help="only the families with this in their name")
    parser.add_argument(
        "--peer", action="store_true", help="also time aten and torch.compile, which is slow"
    )
    parser.add_argument("--cases", metavar="FILE", help="write a cases file, and time nothing")
    parser.add_argument(
        "--reductions",
        action="store_true",
        help=f"with --cases, draw for {' and '.join(REDUCTIONS)}",
    )
    flags = parser.parse_args()
    if flags.reductions and not flags.cases:
        parser.error("--reductions needs --cases; time that file with `harness bench --cases`")
    drawn = drawn_cases(
        flags.set, flags.count, REDUCTIONS if flags.reductions else (FORWARD, BACKWARD)
    )
    cases = [case for case in drawn if flags.family in case.family]
    if flags.cases:
        write_cases(cases, flags.cases)
        return
    ops, shares = implementations.load(implementations.resolve(["ops"])[0]), {}
    for case in cases:
        figures = measure(ops, case, flags.peer)
        shares[case] = figures["share"]
        print(*case[1:], *(f"{name}={value:.3f}" for name, value in figures.items()), flush=True)
    print("\n| Family | Op | Share of copy | Worst |\n|---|---|---|---|")
    for family, op in dict.fromkeys(case[:2] for case in cases):
        group = [share for case, share in shares.items() if case[:2] == (family, op)]
        print(f"| {family} | {op} | {statistics.geometric_mean(group):.0%} | {min(group):.0%} |")
    every = shares.values()
    print(f"| all | | {statistics.geometric_mean(every):.0%} | {min(every):.0%} |")


if __name__ == "__main__":
    main()

"""False alarms: the default check, on five seeds, of kernels that are taken to be right.

    python benchmarks/right_kernels.py [--only flash] [--profile quick]

They are the examples, aten's matmul (cuBLAS on NVIDIA), torch's attention back ends, and
`torch.compile` of each example's reference. A call that a back end refuses is counted apart.
"""

import argparse
import collections
import itertools
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace
from mutants import EXAMPLES, OPS

from harness.model.settings import Settings
from harness.runs.executing.executor import Executor
from harness.runs.planning import selection
from harness.runs.planning.plan import Plan

_SEEDS = 5
_REFUSALS = ("No available kernel", "No viable backend", "No execution plans")
_BACK_END = """
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

def attention(q, k, v, causal):
    k, v = (x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    side = min(q.shape[2], k.shape[2])
    with sdpa_kernel(SDPBackend.{}_ATTENTION):
        if not (causal and side):
            return sdpa(q, k, v)
        # Flash takes only a square causal mask. Later queries see every key.
        square = sdpa(*(x[:, :, :side] for x in (q, k, v)), is_causal=True)
        return torch.cat([square, sdpa(q[:, :, side:], k, v)], 2) if q.shape[2] > side else square
"""
_PEERS = {
    "aten": ("matmul", "from torch import mm as matmul"),
    **{
        name: ("attention", _BACK_END.format(name.upper()))
        for name in ("flash", "efficient", "cudnn")
    },
}


def check(label: str, settings: Settings) -> None:
    """Judge the one op and implementation of `settings`, and print its failures and its counts."""
    began, plan = time.monotonic(), Plan(settings)
    (op,), (name,) = settings.op, plan.names_under_test
    seeds = (replace(settings, seed=seed) for seed in range(1, _SEEDS))
    drawn = (selection.generated_cases(each, plan.specs[op]) for each in seeds)
    cases = dict.fromkeys(itertools.chain(plan.accuracy_cases(name, [op]), *drawn))
    counts: collections.Counter[str] = collections.Counter()
    with Executor(plan) as executor:
        checker = executor.checker(name)
        for case, outcome in checker.pool.each(checker.judge, cases):
            message = "; ".join(f"{f.kind}: {f} {f.hint}" for f in outcome.faults) or outcome.reason
            status = "refused" if any(words in message for words in _REFUSALS) else outcome.status
            counts[status] += 1
            if status in ("fault", "error") or (
                status == "not_checked" and "backward" not in message
            ):
                print(f"  {label}: {case.id}: {status}: {message}")
    print(f"{op}, {label}: {dict(counts)} in {time.monotonic() - began:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=["example", "torch.compile", *_PEERS])
    parser.add_argument("--op", action="append", choices=list(OPS))
    parser.add_argument("--profile", default="default")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subjects = [("example", op, str(EXAMPLES / file)) for op, file in OPS.items()]
        for name, (op, source) in _PEERS.items():
            (path := Path(folder, f"{name}_kernels.py")).write_text(source)
            subjects.append((name, op, str(path)))
        subjects += [("torch.compile", op, "torch.compile") for op in OPS]
        for label, op, impl in subjects:
            if label in (given.only or [label]) and op in (given.op or OPS):
                spec = (str(EXAMPLES / OPS[op]),)
                settings = Settings((impl,), (op,), spec=spec, store=folder, profile=given.profile)
                only_half = label in ("flash", "cudnn")
                check(label, replace(settings, dtype=("float16", "bfloat16") if only_half else ()))


if __name__ == "__main__":
    main()

"""Seeing into Triton on any device, a vendor's card too. What a fork lacks is left unseen."""

import collections
import contextlib
import importlib
import itertools
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

BUILDS = SimpleNamespace(count=0)  # in this process, those read from the compile cache too


def load() -> None:
    for name in ("triton.compiler", "triton.testing"):
        importlib.import_module(name)


def is_interpreting() -> bool:
    sample = getattr(sys.modules.get("triton.language"), "sum", None)
    return type(sample).__name__ == "InterpretedFunction"


def watch_compiles(compiling: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    compiler: Any = importlib.import_module("triton.compiler")
    compile_kernel = compiler.compile

    def compile_in_view(*args: Any, **kwargs: Any) -> Any:
        BUILDS.count += 1
        with compiling():
            return compile_kernel(*args, **kwargs)

    compiler.compile = compile_in_view


def keep_autotuning_in_memory() -> None:
    """With `cache_results`, an autotuner would write its trials into the shared compile cache."""

    def tune_anew(self: Any, key: Any, configs: Any, run_trials: Callable[[], None]) -> bool:
        run_trials()
        return False

    tuner: Any = importlib.import_module("triton.runtime.autotuner").Autotuner
    tuner.check_disk_cache = tune_anew


def shorten_autotuning() -> None:
    testing: Any = importlib.import_module("triton.testing")
    bench = testing.do_bench
    testing.do_bench = lambda call, *_, **named: bench(call, **{**named, "warmup": 1, "rep": 2})


def limit_autotuning(most: int) -> None:
    """An autotuner stops at `most` configurations that work: the same for each problem."""
    tuner: Any = importlib.import_module("triton.runtime.autotuner").Autotuner
    prune, bench, worked = tuner.prune_configs, tuner._bench, collections.Counter[object]()

    def counted(self: Any, *args: Any, **kwargs: Any) -> Any:
        times = bench(self, *args, **kwargs)
        worked[self] += math.isfinite(times[0] if isinstance(times, Sequence) else times)
        return times

    def pruned(self: Any, *args: Any, **kwargs: Any) -> list[Any]:
        class Enough(list[Any]):
            def __iter__(configs) -> Iterator[Any]:
                return itertools.takewhile(lambda _: worked[self] < most, super().__iter__())

        worked[self], configs = 0, prune(self, *args, **kwargs)
        return Enough(sorted(configs, key=lambda config: zlib.crc32(str(config).encode())))

    tuner.prune_configs, tuner._bench = pruned, counted


@contextlib.contextmanager
def watching_launches(note: Callable[[], None]) -> Iterator[None]:
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        yield
        return
    with_grid = jit.KernelInterface.__getitem__

    def noted(kernel: Any, grid: Any) -> Any:
        note()
        return with_grid(kernel, grid)

    jit.KernelInterface.__getitem__ = noted
    try:
        yield
    finally:
        jit.KernelInterface.__getitem__ = with_grid

"""Hooks into Triton that work on any device. They use only what vendors' forks have too."""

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

# How many kernels this process has built or read from a compile cache. `jit_libraries` adds those
# that are not Triton's.
BUILDS = SimpleNamespace(count=0)


def load() -> None:
    """Import the parts of Triton that every worker needs."""
    for name in ("triton.compiler", "triton.testing"):
        importlib.import_module(name)


def is_interpreting() -> bool:
    """Return whether this process imported Triton with TRITON_INTERPRET=1."""
    sample = getattr(sys.modules.get("triton.language"), "sum", None)
    return type(sample).__name__ == "InterpretedFunction"


def watch_compiles(compiling: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Count each of Triton's compiles, and run it inside `compiling()`."""
    compiler: Any = importlib.import_module("triton.compiler")
    compile_kernel = compiler.compile

    def watched_compile(*args: Any, **kwargs: Any) -> Any:
        BUILDS.count += 1
        with compiling():
            return compile_kernel(*args, **kwargs)

    compiler.compile = watched_compile


def keep_autotuning_in_memory() -> None:
    """Stop an autotuner with `cache_results` from writing its trials to the shared cache."""

    def tune_anew(self: Any, key: Any, configs: Any, run_trials: Callable[[], None]) -> bool:
        run_trials()
        return False

    tuner: Any = importlib.import_module("triton.runtime.autotuner").Autotuner
    tuner.check_disk_cache = tune_anew


def shorten_autotuning() -> None:
    """Make each trial of an autotuner last about 3 ms, in place of the default 125 ms."""
    testing: Any = importlib.import_module("triton.testing")
    bench = testing.do_bench
    testing.do_bench = lambda call, *_, **kwargs: bench(call, **{**kwargs, "warmup": 1, "rep": 2})


def limit_autotuning(most: int) -> None:
    """Make each autotuner try its configs in a fixed order, and stop once `most` have worked."""
    tuner: Any = importlib.import_module("triton.runtime.autotuner").Autotuner
    prune, bench, worked = tuner.prune_configs, tuner._bench, collections.Counter[object]()

    def counted(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Time a config, and count it as working if its time is finite."""
        times = bench(self, *args, **kwargs)
        worked[self] += math.isfinite(times[0] if isinstance(times, Sequence) else times)
        return times

    def pruned(self: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Return the configs in the order of their hashes, ending once `most` have worked."""

        class StopsEarly(list[Any]):
            """A list of configs whose iteration ends when enough of them have worked."""

            def __iter__(configs) -> Iterator[Any]:
                return itertools.takewhile(lambda _: worked[self] < most, super().__iter__())

        worked[self], configs = 0, prune(self, *args, **kwargs)
        return StopsEarly(sorted(configs, key=lambda config: zlib.crc32(str(config).encode())))

    tuner.prune_configs, tuner._bench = pruned, counted


@contextlib.contextmanager
def watching_launches(on_launch: Callable[[], None]) -> Iterator[None]:
    """Call `on_launch` whenever the block evaluates `kernel[grid]` for a Triton kernel."""
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        yield
        return
    with_grid = jit.KernelInterface.__getitem__

    def watched_getitem(kernel: Any, grid: Any) -> Any:
        on_launch()
        return with_grid(kernel, grid)

    jit.KernelInterface.__getitem__ = watched_getitem
    try:
        yield
    finally:
        jit.KernelInterface.__getitem__ = with_grid


@contextlib.contextmanager
def on_each_compiled_launch(callback: Callable[[Any, Any], None]) -> Iterator[None]:
    """Call `callback(kernel, grid)` whenever the block launches a compiled Triton kernel."""
    compiled: Any = getattr(sys.modules.get("triton.compiler.compiler"), "CompiledKernel", None)
    if (launch_metadata := getattr(compiled, "launch_metadata", None)) is None:
        yield
        return

    def watched(kernel: Any, grid: Any, *args: Any) -> Any:
        callback(kernel, grid)
        return launch_metadata(kernel, grid, *args)

    compiled.launch_metadata = watched  # every launch calls it
    try:
        yield
    finally:
        compiled.launch_metadata = launch_metadata

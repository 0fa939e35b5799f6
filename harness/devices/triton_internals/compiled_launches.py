"""Seeing each launch of a compiled Triton kernel on a GPU, with what the compiler made of it."""

import collections
import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from ...model.kernels import CompiledCode, LaunchedKernel
from .autotuning import watching_configs
from .hooks import on_each_compiled_launch

_INSTRUCTION = re.compile(r"^\s+(?:@!?%?\w+\s+)?([a-z][\w.:]*)([^;\n]*);", re.MULTILINE)
_ACCESS = re.compile(r"(ld|st)\.global\S*?(?:\.v(\d))?\.[a-z](\d+)$")
_FEATURE_PATTERNS = {
    "tensor cores": re.compile(r"wgmma\.mma_async|mma\.sync|tcgen05\.mma"),
    "tf32": re.compile(r".*mma.*tf32"),
    "float64": re.compile(r".*\.f64"),
    "atomics": re.compile(r"(atom|red)\.\S*global"),
    "64-bit division": re.compile(r"(div|rem)\.[su]64"),
    "TMA": re.compile(r"cp\.async\.bulk"),
}


@functools.lru_cache(maxsize=64)
def read_ptx(ptx: str) -> CompiledCode:
    """Return a kernel's instruction count, its usual access widths and the features it uses.

    A width is the bytes that one thread loads or stores at once in most of its global accesses.
    """
    instructions = _INSTRUCTION.findall(ptx)
    bytes_by_width = {"ld": collections.Counter[int](), "st": collections.Counter[int]()}
    for name, operands in instructions:
        if access := _ACCESS.match(name):
            width = int(access[2] or 1) * int(access[3]) // 8
            bytes_by_width[access[1]][width] += width
        elif name.startswith(("cp.async.ca", "cp.async.cg")):  # a load into shared memory
            width = int(operands.split(",")[2], 0)
            bytes_by_width["ld"][width] += width
    names = {name for name, _ in instructions}
    uses = tuple(
        use for use, pattern in _FEATURE_PATTERNS.items() if any(map(pattern.match, names))
    )
    load, store = (
        max(widths, key=widths.__getitem__) if widths and "TMA" not in uses else None
        for widths in bytes_by_width.values()
    )
    return CompiledCode(
        instructions=len(instructions), load_bytes=load, store_bytes=store, uses=uses
    )


def _constants(kernel: Any) -> dict[str, str]:
    """Return a compiled kernel's constexpr arguments and its launch options, as text."""
    parameters, values = getattr(getattr(kernel.src, "fn", None), "params", ()), {}
    for key, value in getattr(kernel.src, "constants", {}).items():
        # By Triton's version, the key is a name, an index, or a path that starts with the index.
        key = key[0] if isinstance(key, tuple) else key
        for index, parameter in enumerate(parameters):
            if parameter.is_constexpr and key in (index, parameter.name):
                values[parameter.name] = getattr(value, "value", value)
    values |= {name: getattr(kernel.metadata, name, None) for name in ("num_warps", "num_stages")}
    texts = {name: str(getattr(value, "__name__", value)) for name, value in values.items()}
    return {name: re.sub(r" at 0x\w+", "", text)[:40] for name, text in texts.items()}


def _described(kernel: Any, grid: Any, autotune_config: str) -> LaunchedKernel:
    """Return what a compiled kernel says of itself. A vendor's fork may leave some of it out."""
    spilled_words = getattr(kernel, "n_spills", None)
    code = msgspec.structs.replace(
        read_ptx(kernel.asm["ptx"]) if "ptx" in kernel.asm else CompiledCode(),
        constants=_constants(kernel),
        autotune_config=autotune_config,
        spill_bytes=None if spilled_words is None else 4 * spilled_words,
    )
    warp_size = getattr(getattr(kernel.metadata, "target", None), "warp_size", 0)
    return LaunchedKernel(
        kernel.name,
        grid=(*map(int, grid), 1, 1)[:3],
        threads=warp_size * getattr(kernel.metadata, "num_warps", 0) or None,
        registers=getattr(kernel, "n_regs", None) or None,
        shared_bytes=getattr(kernel.metadata, "shared", None),
        triton=code,
    )


@contextlib.contextmanager
def watching_compiled_launches() -> Iterator[list[LaunchedKernel]]:
    """Yield a list that is filled after the block, with its Triton launches that had programs."""
    launches: list[tuple[Any, Any]] = []
    described: list[LaunchedKernel] = []

    def listen(_: Any) -> None:
        """Do nothing, but count as a launch hook.

        Code that has a custom launcher, as the `ops` package has, goes through Triton's while a
        hook is set, and only then can its launches be seen.
        """

    with (
        # No config is forced. `configs` gets the text of each one that runs.
        watching_configs(forced=0) as configs,
        on_each_compiled_launch(lambda kernel, grid: launches.append((kernel, grid))),
        contextlib.ExitStack() as undo,
    ):
        knobs = getattr(sys.modules.get("triton.knobs"), "runtime", None)
        if knobs and hasattr(hooks := knobs.launch_enter_hook, "add"):
            hooks.add(listen)
            undo.callback(hooks.remove, listen)
        yield described
    for kernel, grid in launches:
        # One autotuner may have chosen several configs, for several calls. This launch's is the
        # one that agrees with most of its constants.
        settings = {f"{name}={value}" for name, value in _constants(kernel).items()}
        chosen = [text for use, text in configs.items() if use.kernel == kernel.name] or [""]
        config = max(chosen, key=lambda text: len(settings.intersection(text.split(", "))))
        if all(grid):
            described.append(_described(kernel, grid, config))

"""One small launch for each patch, which shows whether the patch works on the installed Triton.

The patches make Triton's interpreter behave as a GPU does. A stray access is one outside every
tensor. `LoadPoison` sets the bytes that undefined lanes load.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from ....model.errors import root_cause
from .budget import ProgramBudget
from .errors import NeedsGpuError, StrayWriteError
from .forced_draws import ForcedDraws
from .poison import LoadPoison
from .scoped import Scoped


@triton.jit
def _product(a, b):
    return a * b


@triton.jit
def _kernel(ptr, number, flag, FEATURE: tl.constexpr):
    # Each branch loads four floats, applies one patched feature to them, and stores them back.
    offs = tl.arange(0, 4)
    x = tl.load(ptr + offs)
    if FEATURE == "masked":
        x = tl.load(ptr + offs, offs < 2)
    elif FEATURE == "scalar mask":
        x = tl.load(ptr + offs, (offs < 2) & (tl.program_id(0) == 0), other=0.0)
    elif FEATURE == "outside":
        x = tl.load(ptr + offs + 2)
    elif FEATURE == "stray":
        offs += 4
    elif FEATURE == "bfloat16":
        x = (x.to(tl.bfloat16) + x.to(tl.bfloat16)).to(tl.float32)
    elif FEATURE == "float8":
        x = x.to(tl.float8e4nv).to(tl.float32)
    elif FEATURE == "integers":
        x = x.to(tl.int16).to(tl.float32)
    elif FEATURE == "maximum":
        x = tl.maximum(x, 1.0)
    elif FEATURE == "and":
        x = tl.where(offs > 0 and offs < 3, x, 0.0)
    elif FEATURE.value == "not":
        x = tl.where(not offs > 1, x, 0.0)
    elif FEATURE == "clamp":
        x = tl.clamp(x, 1.0, 2.0)
    elif FEATURE == "loop":
        for step in tl.range(2, 3):
            x *= step.to(tl.float32)
    elif FEATURE == "hint":
        x = tl.load(ptr + tl.max_constancy(offs + 0, 2))
    elif FEATURE == "directed":
        x = libdevice.div_rz(x, 3.0)
    elif FEATURE == "libdevice":
        x = libdevice.rint(x)
    elif FEATURE == "scalars":
        x = tl.where(flag, x * number.to(tl.float32), 0.0)
    elif FEATURE == "reduce":
        x = x * 0 + tl.reduce(x, 0, _product)
    elif FEATURE == "philox":
        x = tl.randint(1, offs).to(tl.int32, bitcast=True).to(tl.float32)
    else:
        if FEATURE == "volatile":
            x = tl.load(ptr + offs, volatile=True)
        if FEATURE == "atomic":
            tl.atomic_add(ptr, 0.0)
        x += 1
    tl.store(ptr + offs, x)


def _run(
    feature: str, *values: float, programs: int = 1, settings: Scoped | None = None
) -> list[float]:
    """Return the four `values` after the kernel's branch for `feature` has run on them.

    `settings`, such as a `LoadPoison`, apply to the interpreter during the launch.
    """
    x = torch.tensor(values or (1.0, 2.0, 3.0, 4.0))
    with settings or contextlib.nullcontext():
        _kernel[(programs,)](x, 0.5, True, feature)
    return x.tolist()


def _raises(error_class: type[Exception], feature: str, **options: Any) -> bool:
    """Return whether the kernel's branch for `feature` fails with this root cause."""
    try:
        _run(feature, **options)
    except Exception as error:
        return isinstance(root_cause(error), error_class)
    return False


def _tuner_tries_once() -> bool:
    """Return whether an autotuner runs one trial and then the launch, so adding 1 twice."""
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    triton.autotune(configs, [])(_kernel)[(1,)](x := torch.zeros(4), 0.5, True, "add")
    return x[0].item() == 2


# A float32 whose bytes are all 0x76 is about 1.2e33. In "races", two programs add 1 to the same
# element, and the second sees the first one's store only if it uses a volatile load or an atomic.
_PATCH_TESTS: dict[str, Callable[[], bool]] = {
    "masked lanes": lambda: _run("masked", settings=LoadPoison(masked_byte=0x76))[2] > 1e30,
    "masks of scalars": lambda: _run("scalar mask") == [1, 2, 0, 0],
    "stray reads": lambda: _run("outside", settings=LoadPoison(outside_byte=0x76))[2] > 1e30,
    "stray writes": lambda: _raises(StrayWriteError, "stray"),
    "counted launches": lambda: _raises(
        NeedsGpuError, "add", programs=2, settings=ProgramBudget(1)
    ),
    "races": lambda: [_run(n, programs=2)[0] for n in ("add", "volatile", "atomic")] == [2, 3, 3],
    "bfloat16": lambda: _run("bfloat16", 1.006, 0, 0, 0)[0] == 2.015625,
    "float8": lambda: _run("float8", 1.97, 1.0625, 999, 0) == [2, 1, 448, 0],
    "floats to integers": lambda: _run("integers", 1e9, -1e9, -1.5, 0)[:3] == [32767, -32768, -1],
    "maximum": lambda: _run("maximum", float("nan"), 0, 0, 0)[0] == 1,
    "`and` of masks": lambda: _run("and") == [0, 2, 3, 0],
    "`not` of a mask": lambda: _run("not") == [1, 2, 0, 0],
    "clamp": lambda: _run("clamp", float("nan"), 0, 0, 0)[0] == 1,
    "loop variables": lambda: _run("loop")[0] == 2,
    "hints": lambda: _run("hint") == [1, 1, 3, 3],
    "directed rounding": lambda: _run("directed")[::2] == [11184810 / 2**25, 1],
    "libdevice": lambda: _run("libdevice", 0.5, 1.5, 0, 0)[:2] == [0, 2],
    "scalar arguments": lambda: _run("scalars")[0] == 0.5,
    "reductions": lambda: _run("reduce")[0] == 24,
    "forced random bits": lambda: _run("philox", settings=ForcedDraws(1))[:2] == [0, -1],
    "autotuning": _tuner_tries_once,
    "kernels' attributes": lambda: isinstance(_kernel, triton.JITFunction) and bool(_kernel.params),
}


def failures() -> list[str]:
    """Return the names of the patches that do not work, each with its error if it raised one."""
    failed = []
    for name, works in _PATCH_TESTS.items():
        try:
            if not works():
                failed.append(name)
        except Exception as error:
            failed.append(f"{name} ({' '.join(str(root_cause(error)).split())[:200]})")
    return failed


def verify() -> str:
    """Return a line for `harness doctor`, or raise RuntimeError if a patch does not work."""
    if failed := failures():
        raise RuntimeError(f"these patches do not work: {'; '.join(failed)}")
    return f"all {len(_PATCH_TESTS)} patches have their effect"

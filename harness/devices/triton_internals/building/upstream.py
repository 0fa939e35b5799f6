"""Building a launch for NVIDIA or AMD with Triton's own compiler, in the calling process."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

from .front_end import cause_of, compiler_input_for
from .launch import Built, Launch

# Bytes of shared memory that one program may have.
_MAX_SHARED_BYTES = {"sm_80": 166912, "sm_90": 232448, "sm_100": 232448, "gfx942": 65536}


def build(launch: Launch) -> Built:
    """Compile a launch to a binary, and return its use of registers, spills and shared memory.

    The result has an `error` if the launch does not compile, or needs too much shared memory.
    """
    options = {"num_warps": launch.warps}
    if launch.stages:
        options["num_stages"] = launch.stages
    try:
        target = triton.runtime.driver.active.get_current_target()
        compiled = triton.compile(compiler_input_for(vars(launch)), target, options)
    except Exception as error:
        return Built(cause_of(error))
    if "cubin" in compiled.asm:
        registers, spill_bytes = _nvidia_usage(compiled.asm["cubin"])
    else:
        registers, spill_bytes = _amd_usage(compiled.asm["amdgcn"])
    shared, most = compiled.metadata.shared, _MAX_SHARED_BYTES[launch.architecture]
    error_text = ""
    if shared > most:
        error_text = f"it needs {shared:,} bytes of shared memory; the limit is {most:,}"
    figures = {"registers": registers, "spill_bytes": spill_bytes, "shared_bytes": shared}
    return Built(error_text, figures)


def _numbers(text: str, *patterns: str) -> list[int | None]:
    """Return the number that each pattern captures in `text`, or None where it does not match."""
    return [int(match[1]) if (match := re.search(p, text)) else None for p in patterns]


def _nvidia_usage(cubin: bytes) -> list[int | None]:
    """Return the registers and the spilled bytes of one thread."""
    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True)
    return _numbers(usage.stdout, r"REG:(\d+)", r"STACK:(\d+)")


def _amd_usage(assembly: str) -> list[int | None]:
    """Return the vector registers and the spilled bytes of one thread."""
    return _numbers(assembly, r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")

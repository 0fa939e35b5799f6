"""Inside a worker: build a launch for NVIDIA or AMD with Triton's own compiler."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

from .front_end import cause_of, source_of
from .launch import Built, Launch

# Bytes of shared memory that one program may have.
_SHARED = {"sm_80": 166912, "sm_90": 232448, "sm_100": 232448, "gfx942": 65536}


def build(launch: Launch) -> Built:
    try:
        options = {"num_warps": launch.warps} | (
            {"num_stages": launch.stages} if launch.stages else {}
        )
        target = triton.runtime.driver.active.get_current_target()
        compiled = triton.compile(source_of(vars(launch)), target, options)
    except Exception as error:
        return Built(cause_of(error))
    shared, most = compiled.metadata.shared, _SHARED[launch.architecture]
    usage = (
        _nvidia_usage(compiled.asm["cubin"])
        if "cubin" in compiled.asm
        else _amd_usage(compiled.asm["amdgcn"])
    )
    refusal = ""
    if shared > most:
        refusal = f"it needs {shared:,} bytes of shared memory; the limit is {most:,}"
    return Built(refusal, {"registers": usage[0], "spill_bytes": usage[1], "shared_bytes": shared})


def _numbers(text: str, *patterns: str) -> list[int | None]:
    return [int(found[1]) if (found := re.search(p, text)) else None for p in patterns]


def _nvidia_usage(cubin: bytes) -> list[int | None]:
    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True)
    return _numbers(usage.stdout, r"REG:(\d+)", r"STACK:(\d+)")


def _amd_usage(assembly: str) -> list[int | None]:
    return _numbers(assembly, r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")

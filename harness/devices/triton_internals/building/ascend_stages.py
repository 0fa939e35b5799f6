"""A script for the Ascend venv's Python, which reads one launch a line and answers each.

`triton.compile` needs the CANN toolkit, so this script drives only the stages that do not. The last
tool, `hivmc`, is in no wheel, so a kernel counts as compiled once the compiler asks for that tool.
"""

import json
import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from front_end import compiler_input_for, serve, to_ir
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend

_TOOLS = Path(sysconfig.get_path("purelib"), "ascendnpuir", "bin")
_SWITCHES = (
    *("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile"),
    *("triton-kernel-compile", "memory-display"),
)


def _to_linalg(launch: dict[str, Any]) -> str:
    """Lower a launch to MLIR's linalg dialect, which `bishengir-compile` reads."""
    backend = make_backend(target := GPUTarget("npu", launch["architecture"], 0))
    options, context = backend.parse_options({}), ir.context()
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options)
    module = to_ir(source := compiler_input_for(launch), target, backend, options, context)
    metadata = {"hash": source.hash(), **options.__dict__}
    linalg = stages["ttadapter"](stages["ttir"](module, metadata), metadata)
    return re.sub(r',? ?mix_mode = "\w+"', "", str(linalg)).replace("{, ", "{")


def _first_error(log: str) -> str:
    """Return the first specific error in a compiler's log, or else its last line."""
    errors = re.findall(r"error: (?!Failed to run)(.*)", log)
    return (errors or log.strip().splitlines()[-1:] or ["no output"])[0][:300]


def _buffer_bytes(report: Path) -> int | None:
    """Return the peak use of the unified buffer in the compiler's report, if there is one."""
    if not report.is_file():
        return None
    # "ub" is the unified buffer. An `offset` is in bytes, and an `extent` in bits.
    records = [r for r in json.loads(report.read_text())["Record"] if r["scope"].lower() == "ub"]
    buffers = [buffer for record in records for buffer in record["memory_info_array"]]
    return max((max(b["offset"], default=0) + b["extent"] // 8 for b in buffers), default=0)


def build(launch: dict[str, Any]) -> dict[str, Any]:
    """Compile a launch, and return the answer as the fields of a `launch.Built`.

    `error` is the compiler's refusal, `unasked` says why the compiler could not be asked, and
    `figures` has the bytes of the unified buffer (the NPU's on-chip memory) that the kernel needs.
    """
    try:
        linalg = _to_linalg(launch)
    except ModuleNotFoundError as error:  # as `extra.cann`, which only later versions have
        return {"unasked": f"this version of Huawei's compiler has no {error.name}"}
    except Exception as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        if stderr := getattr(error, "stderr", None):
            return {"error": _first_error(stderr.decode())}
        return {"error": " ".join(str(error).split())[-300:]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        flags = [f"--target={launch['architecture']}", f"--save-temps={folder}", "-o", "kernel"]
        flags += [f"--enable-{switch}=true" for switch in _SWITCHES]
        done = subprocess.run(
            [_TOOLS / "bishengir-compile", "kernel.mlir", *flags],
            cwd=folder,
            env={**os.environ, "PATH": str(_TOOLS)},
            capture_output=True,
            text=True,
        )
        log = done.stdout + done.stderr
        if "Cannot find hivmc" in log and any(Path(folder).rglob("module.hivm.opt.mlir")):
            return {
                "figures": {"buffer_bytes": _buffer_bytes(Path(folder, "memory_info_aiv.json"))}
            }
    needed = re.search(r"ub overflow, requires (\d+) bits", log)
    return {"error": _first_error(log), "figures": {"buffer_bytes": needed and int(needed[1]) // 8}}


if __name__ == "__main__":
    serve(build)

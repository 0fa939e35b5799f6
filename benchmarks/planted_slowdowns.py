"""Ten slowdowns with different causes: `python benchmarks/planted_slowdowns.py`.

On an idle NVIDIA GPU, it times `slowdown_kernels.py` with and without its slowdowns. A cause counts
as named only if the case is reported as slower, and the first fact of `what_changed` names it.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

KERNELS = Path(__file__).with_name("slowdown_kernels.py")
# For each op, what the first fact must say.
CAUSES = {
    "register_cap": r"spills 0 to",
    "needless_copy": r"2 launches, was 1",
    "small_grid": r"grid \d+ to 32 \(too few programs\)",
    "unknown_alignment": r"loads of 16 to 2 bytes",
    "wait_for_device": r"waits for the device",
    "lost_config": r"autotune config: num_warps 4 to 32",
    "double_precision": r"now uses float64",
    "widened_product": r"no longer uses tensor cores",
    "no_pipelining": r"num_stages 4 to 1",
    "broadcast_in_aten": r"runs elementwise_kernel.*, was vectorized_elementwise_kernel",
}
CONTROLS = {"unused_scratch": "more memory", "unchanged": "same"}  # with the expected verdicts
LEAST_NAMED = 8


def main(folder: Path, flags: list[str]) -> int:
    planted = folder / "planted.py"
    planted.write_text(KERNELS.read_text().replace("PLANTED = False", "PLANTED = True"))
    command = [sys.executable, "-m", "harness", "bench", "--json"]
    command += ["--store", str(folder / "results")]
    command += ["--spec", str(KERNELS), "--impl", str(planted), "--against", str(KERNELS)]
    command += ["--shape", "4096x4096", "--dtype", "bfloat16", "--op", ",".join(CAUSES | CONTROLS)]
    answer = json.loads(subprocess.run([*command, *flags], stdout=subprocess.PIPE).stdout)
    changes = answer["reviews"][0]["changes"]
    rows = {row["op"]: row for row in changes}
    named = 0
    print("| Planted | Verdict | Time | Named | What changed |\n" + "|---" * 5 + "|")
    for op in CAUSES | CONTROLS:
        row = rows.setdefault(op, {"verdict": "same", "what_changed": "", "before_us": None})
        names_cause = op in CAUSES and bool(re.match(CAUSES[op], row["what_changed"]))
        is_named = row["verdict"] == "slower" and names_cause
        named += is_named
        factor = f"{row['now_us'] / row['before_us']:.2f}x" if row["before_us"] else ""
        cell = ("yes" if is_named else "no") if op in CAUSES else ""
        print(f"| {op} | {row['verdict']} | {factor} | {cell} | {row['what_changed']} |")
    print(f"\n{named} of {len(CAUSES)} causes are named first.")
    controls_hold = all(rows[op]["verdict"] == expected for op, expected in CONTROLS.items())
    return int(named < LEAST_NAMED or not controls_hold)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary), sys.argv[1:]))

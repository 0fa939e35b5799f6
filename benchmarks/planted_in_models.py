"""Plant one fault at a time in a real model's ops, and count how often it is named first.

    python benchmarks/planted_in_models.py [FAULT...] [--profile quick]

A fault counts if the first finding has its op, and the module of the first call that it changes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from planted_faults import FAULTS

HERE = Path(__file__).resolve().parent


def is_named_first(name: str, profile: str) -> bool:
    """Check the fault's program with the fault in it, and print what came first."""
    fault, began = FAULTS[name], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        truth_file = Path(folder, "truth.json")
        flags = ["--json", "--exitfirst", "--jobs=1", f"--profile={profile}", f"--store={folder}"]
        command = [sys.executable, "-m", "harness", "check", *flags]
        command += ["--impl", str(HERE / "planted_faults.py"), "--"]
        command += [sys.executable, str(HERE / "real_models.py"), *fault.program.split()]
        environment = os.environ | {"FAULT": name, "TRUTH": str(truth_file)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        answer = json.loads(done.stdout)
        truth = json.loads(truth_file.read_text()) if truth_file.exists() else None
    if truth is None:
        print(f"{name}: it changes no call; {answer.get('error') or done.stderr[-300:]}")
        return False
    first: dict[str, str] = next(iter(answer.get("faults", ())), {})
    named = (first.get("op"), first.get("module"))
    is_named = named == (f"aten::{fault.op}", truth["module"]) and answer["exit_status"] == 1
    verdict = "named" if is_named else f"MISSED, for {named} with {answer['exit_status']}"
    values = ", only on real values" if truth["needs_values"] else ""
    where = f"{fault.program}, {truth['module'] or 'no module'}{values}"
    print(f"{name} ({where}): {verdict}, in {time.monotonic() - began:.0f} s", flush=True)
    print(f"    {first.get('kind')}: {first.get('call')}", flush=True)
    return is_named


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help="default: all")
    parser.add_argument("--profile", default="default")
    options = parser.parse_args()
    names = options.faults or list(FAULTS)
    named = sum(is_named_first(name, options.profile) for name in names)
    print(f"{named} of {len(names)} were named first, with their module")


if __name__ == "__main__":
    main()

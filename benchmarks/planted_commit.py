"""A slowdown planted among 16 commits, on a GPU: `python benchmarks/planted_commit.py`.

A copy of `ops` gets a nightly run before the commits and after them. `harness bisect` must then
name the commit, and a run with `--against` must fail. The GPU must be idle.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness.model.settings import DEFAULT_IMPL
from harness.project.implementations import ROOT

COMMITS = 16
PLANTED = 11  # the number of the commit that makes the kernel slower
FLAGS = ("--impl", "kernels", "--op", "log_softmax", "--dtype", "bf16", "--shape", "8192x4097")
SLOWER = """
_plain = log_softmax
log_softmax = lambda x, *args: _plain(x.clone(), *args)
"""


def commit(repository: Path, subject: str) -> None:
    identity = ("-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org")
    for arguments in (("init",), ("add", "."), ("commit", "--allow-empty", "-m", subject)):
        command = ["git", *identity, *arguments]
        subprocess.run(command, cwd=repository, check=True, capture_output=True)


def harness(repository: Path, *arguments: str) -> dict[str, Any]:
    began = time.monotonic()
    command = [sys.executable, "-m", "harness", *arguments, "--store", "../results", "--json"]
    answer = json.loads(subprocess.run(command, cwd=repository, stdout=subprocess.PIPE).stdout)
    print(f"{arguments[0]}: status {answer['exit_status']} after {time.monotonic() - began:.0f} s")
    return dict(answer)


def main(repository: Path) -> int:
    shutil.copytree(ROOT / DEFAULT_IMPL, repository / "kernels")
    (repository / ".gitignore").write_text("__pycache__\n")
    commit(repository, "first")
    harness(repository, "nightly", *FLAGS)
    for number in range(1, COMMITS + 1):
        with (repository / "kernels" / "softmax.py").open("a") as file:
            file.write(SLOWER if number == PLANTED else f"# {number}\n")
        commit(repository, f"change {number}")
    harness(repository, "nightly", *FLAGS, "--require-history")
    named = [culprit["subject"] for culprit in harness(repository, "bisect").get("culprits", ())]
    against = harness(repository, "run", *FLAGS, "--against", DEFAULT_IMPL)
    print(f"planted in change {PLANTED}; bisect names {', '.join(named) or 'no commit'}")
    return int(named != [f"change {PLANTED}"] or against["exit_status"] != 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder, "repository")))

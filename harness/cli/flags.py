"""The flags that set a job's settings, declared once for the command and for pytest."""

from typing import Any, NamedTuple


class Flag(NamedTuple):
    kind: Any  # `list` for one that may be repeated
    help: str
    default: str = ""  # as the help shows it
    metavar: str | None = None

    @property
    def text(self) -> str:
        return self.help + (f"  [default: {self.default}]" if self.default else "")


FLAGS = {
    "impl": Flag(list, "A .py file, folder, module, torch.compile or aten; repeatable.", "ops"),
    "op": Flag(list, "Only this op; repeatable.", "all"),
    "dtype": Flag(list, "Only this dtype; repeatable.", "all"),
    "spec": Flag(list, "A .py file that defines ops of your own; repeatable."),
    "vendor": Flag(str, "cuda, rocm, ascend, metax or cpu.", "detected"),
    "emulate": Flag(bool, "Use the interpreter under --vendor's limits."),
    "store": Flag(str, "The folder of stored runs.", "results"),
    "cases": Flag(str, "A CSV or YAML file of cases, or a run to replay."),
    "shape": Flag(list, "Only this shape, as in 4096x50257 or M=4096,K=64,N=512; repeatable."),
    "dim": Flag(str, "The dim of --shape.", "-1"),
    "against": Flag(str, "A base version: fail only on what --impl made wrong or slower."),
    "require_history": Flag(bool, "Refuse to run if there is no earlier night."),
    "profile": Flag(str, "quick, default or long.", "default; for nightly, long"),
    "seed": Flag(int, "Seeds the generated cases.", "0"),
    "fail_on": Flag(list, "Classes that fail the run: value, memory, crash, contract.", "all"),
    "devices": Flag(str, "The cards to share the run: all, or as in 0,1."),
    "ray": Flag(str, "Spread the run over this Ray cluster.", metavar="ADDRESS"),
    "jobs": Flag(int, "Worker processes.", "one a core, at most 16"),
    "budget": Flag(float, "Seconds of one worker for an op's cases.", "by profile"),
    "failed": Flag(bool, "Try only what failed last time."),
    "exitfirst": Flag(bool, "Stop at the first finding."),
    "annotate": Flag(bool, "Print each finding's line as an annotation for GitHub."),
    "known_failures_file": Flag(str, "A file that `harness known-failures` wrote."),
    "timeout": Flag(float, "Seconds until a call is a hang.", "30"),
}

OF_CHECK_ALONE = ("failed", "exitfirst")


def option_name(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"

"""The flags that set a job's settings, declared once for the command and for pytest."""

from typing import Any, NamedTuple

from ..model.settings import DEFAULT_IMPL


class SettingFlag(NamedTuple):
    kind: Any  # the type of its value, or `list` for a flag that may be repeated
    help: str
    default: str = ""  # as the help shows it
    metavar: str | None = None

    @property
    def text(self) -> str:
        return self.help + (f"  [default: {self.default}]" if self.default else "")


FLAGS = {
    "impl": SettingFlag(
        list, "A .py file, folder, module, torch.compile or aten; repeatable.", DEFAULT_IMPL
    ),
    "op": SettingFlag(list, "Only this op; repeatable.", "all"),
    "dtype": SettingFlag(list, "Only this dtype; repeatable.", "all"),
    "spec": SettingFlag(list, "A .py file with ops of your own, or a problem; repeatable."),
    "vendor": SettingFlag(str, "cuda, rocm, ascend, metax or cpu.", "detected"),
    "emulate": SettingFlag(bool, "Run in Triton's interpreter, under --vendor's limits."),
    "store": SettingFlag(str, "The folder of stored runs.", "results"),
    "cases": SettingFlag(str, "A CSV or YAML file of cases, or a run to replay."),
    "shape": SettingFlag(
        list, "Only this shape, as in 4096x50257 or M=4096,K=64,N=512; repeatable."
    ),
    "dim": SettingFlag(str, "The dim of --shape.", "-1"),
    "against": SettingFlag(str, "A base version: fail only on what --impl made wrong or slower."),
    "require_history": SettingFlag(bool, "Refuse to run if there is no earlier night."),
    "profile": SettingFlag(str, "quick, default or long.", "default; for nightly, long"),
    "seed": SettingFlag(int, "The seed of the random cases.", "0"),
    "fail_on": SettingFlag(
        list,
        "Classes that fail the run: value, memory, crash, contract, precision.",
        "all but precision",
    ),
    "devices": SettingFlag(str, "The GPUs to spread the run over: all, or as in 0,1."),
    "ray": SettingFlag(str, "Spread the run over this Ray cluster.", metavar="ADDRESS"),
    "jobs": SettingFlag(int, "Worker processes.", "one a core, at most 16"),
    "budget": SettingFlag(
        float,
        "Seconds that one worker may spend on an op's cases, or that judging a program may take.",
        "by profile",
    ),
    "failed": SettingFlag(bool, "Try only what failed last time."),
    "exitfirst": SettingFlag(bool, "Stop at the first finding."),
    "no_invariants": SettingFlag(bool, "Leave out determinism, large offsets and the like."),
    "annotate": SettingFlag(bool, "Print each finding's line as an annotation for GitHub."),
    "known_failures_file": SettingFlag(str, "A file that `harness known-failures` wrote."),
    "share_tensors": SettingFlag(
        bool, "Let findings quote a program's captured values, and --ray send its tensors."
    ),
    "timeout": SettingFlag(float, "Seconds after which a call counts as a hang.", "30"),
}

CHECK_ONLY = ("failed", "exitfirst")


def option_name(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"

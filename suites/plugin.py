"""The pytest plug-in: flags, a test for each case, and the stored run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from harness.errors import HarnessError

from .device_clock import DEVICE_CLOCK

if TYPE_CHECKING:
    from .engine import Engine

_ENGINE = pytest.StashKey["Engine"]()
_GROUPS = ("fixed", "generated", "gradient", "timed")
_FLAGS: dict[str, dict[str, Any]] = {
    "impl": {"action": "append", "help": "a .py file, folder or module (default: ops)"},
    "op": {"action": "append", "help": "only this op"},
    "dtype": {"action": "append", "help": "only this dtype"},
    "spec": {"action": "append", "help": "a .py file that defines ops of your own"},
    "fail-on": {"action": "append", "help": "classes of fault that fail a test (default: all)"},
    "vendor": {"help": "cuda, rocm, ascend, metax or cpu (default: detected)"},
    "emulate": {"action": "store_true", "help": "use the interpreter under --vendor's limits"},
    "store": {"help": "the folder of stored runs (default: results)"},
    "cases": {"help": "a CSV or YAML file of cases, or a run to replay"},
    "shape": {"action": "append", "help": "only this shape, as in 4096x50257"},
    "dim": {"help": "the dim of --shape (default: -1)"},
    "devices": {"help": "the cards to share the work among: all, or as in 0,1"},
    "profile": {"help": "quick, default or long"},
    "seed": {"type": int, "help": "seeds the generated cases (default: 0)"},
    "jobs": {"type": int, "help": "worker processes (default: one a core)"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("harness")
    for name, how in _FLAGS.items():
        group.addoption(f"--{name}", dest=f"harness_{name.replace('-', '_')}", **how)


def _engine(config: pytest.Config) -> "Engine":
    """Made when a suite is collected, so that other tests start no worker and store no run."""
    if _ENGINE not in config.stash:
        from harness.config import load_settings

        from .engine import Engine

        options = vars(config.option).items()
        flags = {k.removeprefix("harness_"): v for k, v in options if k.startswith("harness_")}
        config.stash[_ENGINE] = Engine(load_settings({"against": "", "ray": ""}, **flags))
        config.add_cleanup(config.stash[_ENGINE].session.close)
    return config.stash[_ENGINE]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for group in _GROUPS:
        if f"{group}_case" in metafunc.fixturenames:
            try:
                trials = _engine(metafunc.config).trials(group)
            except HarnessError as error:
                pytest.exit(f"harness: {error}", 2)
            metafunc.parametrize(f"{group}_case", trials, ids=str)


def _trials(items: list[pytest.Item]) -> Iterator[tuple[str, Any, pytest.Item]]:
    for item in items:
        for name, trial in getattr(getattr(item, "callspec", None), "params", {}).items():
            if name.removesuffix("_case") in _GROUPS and hasattr(trial, "case"):
                yield name, trial, item


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    # A case that will be skipped is dropped instead, so that no worker is set to judge it.
    unwanted = []
    for name, trial, item in _trials(items):
        if config.getoption("benchmark_skip" if name == "timed_case" else "benchmark_only"):
            unwanted.append(item)
        elif name == "timed_case":
            # Only the closest marker counts, so the test's own options are merged into ours.
            own = item.get_closest_marker("benchmark")
            options = {"group": trial.case.op, **(own.kwargs if own else {}), "timer": DEVICE_CLOCK}
            item.add_marker(pytest.mark.benchmark(**options), append=False)
    if unwanted:
        config.hook.pytest_deselected(items=unwanted)
        dropped = set(unwanted)
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session")
def engine(request: pytest.FixtureRequest) -> "Engine":
    made = _engine(request.config)
    chosen = list(_trials(request.session.items))
    if not hasattr(request.config, "workerinput"):  # under xdist, each process sees every test
        made.expect(
            judged=[trial for name, trial, _ in chosen if name != "timed_case"],
            timed=[trial for name, trial, _ in chosen if name == "timed_case"],
        )
    return made


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(
    config: pytest.Config, machine_info: dict[str, Any]
) -> None:
    if _ENGINE in config.stash and config.stash[_ENGINE].started:
        header = config.stash[_ENGINE].session.writer.header
        facts = ("id", "vendor", "device", "driver", "torch", "triton", "evidence", "timing_method")
        machine_info["harness"] = {name: header.get(name) for name in facts}


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    if _ENGINE in session.config.stash and (made := session.config.stash[_ENGINE]).started:
        stopped = exitstatus not in (0, 1) or session.shouldfail or session.shouldstop
        if not stopped and made.session.finish() == 2 and not exitstatus:
            session.exitstatus = 2  # nothing was judged


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _ENGINE in config.stash and (made := config.stash[_ENGINE]).started:
        header, session = made.session.writer.header, made.session
        lines = [f"{header['vendor']}, {header['evidence']}: {header['device']}", *header["notes"]]
        lines += [f"timing: {header['timing_method']}"] if "timing_method" in header else []
        mended = session.policy.now_passing(session.writer.records)
        lines += [f"this known failure now passes: {entry}" for entry in mended]
        terminalreporter.section("harness")
        terminalreporter.write_line("\n".join([*lines, f"run: {session.writer.run.folder}"]))

"""The pytest plug-in: flags, a test for each case, and the stored run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from harness.cli.flags import FLAGS, option_name
from harness.model.errors import HarnessError

from .device_clock import DEVICE_CLOCK
from .verdict import SessionVerdict

if TYPE_CHECKING:
    from .engine import Engine

_ENGINE = pytest.StashKey["Engine"]()
_ACCOUNTS = pytest.StashKey[list[dict[str, Any]]]()
_VERDICT = pytest.StashKey[SessionVerdict]()
_GROUPS = ("fixed", "generated", "gradient", "timed")
# Two are for whole runs, and pytest-timeout has a flag of the last's name.
_NOT_HERE = ("failed", "exitfirst", "annotate", "against", "require_history", "ray", "timeout")
_ACTIONS = {list: {"action": "append"}, bool: {"action": "store_true"}}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("harness")
    for name, flag in FLAGS.items():
        if name not in _NOT_HERE:
            how: Any = _ACTIONS.get(flag.kind, {"type": flag.kind})
            group.addoption(option_name(name), dest=f"harness_{name}", help=flag.text, **how)


def _engine(config: pytest.Config) -> "Engine":
    """Made when a suite is collected, so that other tests start no worker and store no run."""
    if _ENGINE not in config.stash:
        from harness.project.config import load_settings

        from .engine import Engine

        options = vars(config.option).items()
        flags = {k.removeprefix("harness_"): v for k, v in options if k.startswith("harness_")}
        config.stash[_ENGINE] = Engine(load_settings({"against": "", "ray": ""}, **flags))
        config.add_cleanup(config.stash[_ENGINE].close)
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
        header = config.stash[_ENGINE].job.journal.run.header
        facts = ("id", "vendor", "device", "driver", "torch", "triton", "evidence", "timing_method")
        machine_info["harness"] = {name: getattr(header, name) for name in facts}


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """In xdist's controller, which has no engine of its own."""
    if account := getattr(node, "workeroutput", {}).get("harness"):
        node.config.stash.setdefault(_ACCOUNTS, []).append(account)


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    config = session.config
    accounts = config.stash.get(_ACCOUNTS, [])
    if _ENGINE in config.stash and (made := config.stash[_ENGINE]).started:
        if not (exitstatus not in (0, 1) or session.shouldfail or session.shouldstop):
            made.job.finish()
        accounts = [made.account()]
    if accounts and hasattr(config, "workeroutput"):
        config.workeroutput["harness"] = accounts[0]
    elif accounts:
        verdict = config.stash[_VERDICT] = SessionVerdict(accounts)
        if verdict.doubts and not exitstatus:
            session.exitstatus = 2


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _VERDICT in config.stash:
        terminalreporter.section("harness")
        terminalreporter.write_line("\n".join(config.stash[_VERDICT].lines()))

"""The pytest plug-in: flags, a test for each case, and the stored run.

The `Engine` judges and times the cases in worker processes, and stores the results as one run.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from harness.cli.flags import FLAGS, option_name
from harness.model.errors import HarnessError

from .device_clock import DEVICE_CLOCK
from .verdict import SessionVerdict

if TYPE_CHECKING:
    from .engine import Engine

_ENGINE = pytest.StashKey["Engine"]()
_SUMMARIES = pytest.StashKey[list[dict[str, Any]]]()
_VERDICT = pytest.StashKey[SessionVerdict]()
# A test with an argument such as `fixed_case` is run once for each case of that group.
_GROUPS = ("fixed", "generated", "gradient", "invariant", "timed")
# Workers judge the other groups' cases before their tests start, but not these.
_NOT_JUDGED_AHEAD = ("invariant_case", "timed_case")
# These flags are for whole runs, or would clash with those of pytest and pytest-timeout.
_OMITTED_FLAGS = ("failed", "exitfirst", "annotate", "against", "require_history", "ray", "timeout")
# With any of these options, the user has asked for pytest-benchmark's own tables.
_TABLE_OPTIONS = ("verbose", "columns", "compare", "histogram", "cprofile")
_ACTIONS = {list: {"action": "append"}, bool: {"action": "store_true"}}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("harness")
    for name, flag in FLAGS.items():
        if name not in _OMITTED_FLAGS:
            how: Any = _ACTIONS.get(flag.kind, {"type": flag.kind})
            group.addoption(option_name(name), dest=f"harness_{name}", help=flag.text, **how)


def _engine(config: pytest.Config) -> "Engine":
    """Return the engine. It is made on first use, so that other tests start no worker."""
    if _ENGINE not in config.stash:
        from harness.project.config import load_settings

        from .engine import Engine

        options = vars(config.option).items()
        flags = {k.removeprefix("harness_"): v for k, v in options if k.startswith("harness_")}
        # The dict overrides pyproject.toml, so pytest never uses `against` or `ray`.
        config.stash[_ENGINE] = Engine(load_settings({"against": "", "ray": ""}, **flags))
        config.add_cleanup(config.stash[_ENGINE].close)
    return config.stash[_ENGINE]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize a test that takes an argument such as `fixed_case` with that group's cases."""
    for group in _GROUPS:
        if f"{group}_case" in metafunc.fixturenames:
            try:
                suite_cases = _engine(metafunc.config).suite_cases(group)
            except HarnessError as error:
                pytest.exit(f"harness: {error}", 2)
            metafunc.parametrize(f"{group}_case", suite_cases, ids=str)


def _suite_cases(items: list[pytest.Item]) -> Iterator[tuple[str, Any, pytest.Item]]:
    """Yield the parameter's name, its value and the test, for each test of the suites.

    The name is one such as `fixed_case`, and the value holds the harness's `Case` as `case`.
    """
    for item in items:
        for name, suite_case in getattr(getattr(item, "callspec", None), "params", {}).items():
            if name.removesuffix("_case") in _GROUPS and hasattr(suite_case, "case"):
                yield name, suite_case, item


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Deselect cases as the benchmark flags ask, and give timed cases the device's clock."""
    # A case that will be skipped is dropped instead, so that no worker is set to judge it.
    unwanted = []
    for name, suite_case, item in _suite_cases(items):
        if config.getoption("benchmark_skip" if name == "timed_case" else "benchmark_only"):
            unwanted.append(item)
        elif name == "timed_case":
            # Only the closest marker counts, so the test's own options are merged into ours.
            marker = item.get_closest_marker("benchmark")
            given = marker.kwargs if marker else {}
            options = {"group": suite_case.case.op, **given, "timer": DEVICE_CLOCK}
            item.add_marker(pytest.mark.benchmark(**options), append=False)
    if unwanted:
        config.hook.pytest_deselected(items=unwanted)
        dropped = set(unwanted)
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session")
def engine(request: pytest.FixtureRequest) -> "Engine":
    """Return the session's engine, after telling it which cases the selected tests will need."""
    shared = _engine(request.config)
    chosen = list(_suite_cases(request.session.items))
    if not hasattr(request.config, "workerinput"):  # under xdist, each process sees every test
        shared.expect(
            judged=[suite_case for name, suite_case, _ in chosen if name not in _NOT_JUDGED_AHEAD],
            timed=[suite_case for name, suite_case, _ in chosen if name == "timed_case"],
        )
    return shared


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(
    config: pytest.Config, machine_info: dict[str, Any]
) -> None:
    """Add the run's id, device and versions to what pytest-benchmark saves about the machine."""
    if _ENGINE in config.stash and config.stash[_ENGINE].started:
        header = config.stash[_ENGINE].job.journal.run.header
        facts = ("id", "vendor", "device", "driver", "torch", "triton", "evidence", "timing_method")
        machine_info["harness"] = {name: getattr(header, name) for name in facts}


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_benchmark_group_stats(
    config: pytest.Config, group_by: str
) -> Generator[None, list[Any], list[Any]]:
    """Leave out the table that pytest-benchmark prints for each case. Ours sums them up."""
    groups = yield
    is_asked = any(config.getoption(f"benchmark_{name}") for name in _TABLE_OPTIONS)
    if is_asked or (group_by, config.getoption("benchmark_sort")) != ("group", "min"):
        return groups
    ours = config.stash[_ENGINE].timed_ids if _ENGINE in config.stash else ()
    return [(name, benchmarks) for name, benchmarks in groups if name not in ours]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Collect a worker's summary in xdist's controller, which has no engine of its own."""
    if summary := getattr(node, "workeroutput", {}).get("harness"):
        node.config.stash.setdefault(_SUMMARIES, []).append(summary)


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    """Finish the run and gather its summaries; exit with 2 if it passed but is inconclusive."""
    config = session.config
    summaries = config.stash.get(_SUMMARIES, [])
    if _ENGINE in config.stash and (shared := config.stash[_ENGINE]).started:
        if exitstatus in (0, 1) and not (session.shouldfail or session.shouldstop):
            shared.job.finish()
        summaries = [shared.process_summary()]
    if summaries and hasattr(config, "workeroutput"):
        config.workeroutput["harness"] = summaries[0]
    elif summaries:
        verdict = config.stash[_VERDICT] = SessionVerdict(summaries)
        if verdict.doubts and not exitstatus:
            session.exitstatus = 2


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _VERDICT in config.stash:
        terminalreporter.section("harness")
        terminalreporter.write_line("\n".join(config.stash[_VERDICT].lines()))

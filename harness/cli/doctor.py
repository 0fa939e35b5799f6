"""`harness doctor`: try what a run depends on, and write one file that says how it went."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import __version__
from ..devices.triton_internals.building import ascend
from ..devices.vendors.facts import VENDORS, vendor_named
from ..model.errors import HarnessError, root_cause
from ..model.settings import Settings
from ..project import implementations
from ..project.config import load_settings
from ..store.folder import writing_to
from .streams import print_json
from .terminal import say

_PACKAGES = (
    "torch",
    "triton",
    "flagtree",
    "numpy",
    "pandas",
    "hypothesis",
    "pytest",
    "ascend",
    "maca",
)
_ADVICE = {
    "torch": "install the torch that your vendor supplies",
    "cann": "source CANN's environment, as in `source /usr/local/Ascend/ascend-toolkit/set_env.sh`",
    "settings": "correct [tool.harness] in pyproject.toml",
    "harness": "send us this file",
    "device": "check the driver, and that torch is your vendor's build; --vendor cpu needs no card",
    "triton": "install the Triton that goes with this torch (see docs/vendors.md)",
    "patches": "install a Triton that the interpreter supports (see docs/interpreter.md)",
    "dtypes": "leave the missing ones out with --dtype",
    "events": "timing falls back on synchronised wall time, and says so",
    "generator": "leave exponential_ out with --op, and send us this file",
    "kernel": "Triton cannot build or launch here: check its toolchain, and send us this file",
}

Check = tuple[str, bool, str]


def _checks(vendor: str) -> Iterator[Check]:
    try:
        from ..devices.vendors import adapters
        from ..service import probes
        from ..service.requests import Environment, Probe
        from ..workers.pool import Pool
        from ..workers.setup import Setup
        from ..workers.watch import WorkerLostError
        from ..workers.worker import Worker
    except Exception as error:
        said = " ".join(dict.fromkeys(map(str, (error, root_cause(error)))))
        yield "cann" if "npu" in said.lower() or "ascend" in said.lower() else "torch", False, said
        return
    try:
        adapters.require_gpu(vendor := vendor or adapters.detect())
    except HarnessError as error:
        yield "cann" if "ascend stack" in str(error) else "device", False, str(error)
        return
    untried = vendor != "cpu" and not VENDORS[vendor].met_its_card
    yield (
        "device",
        True,
        vendor + (", whose adapter has never met its card before" if untried else ""),
    )
    with Pool([Worker(Setup(tuple(implementations.resolve(["ops"])), vendor))]) as pool:
        try:
            environment = pool.ask(Environment())
        except HarnessError as error:
            yield "triton", False, str(error)
            return
        yield "triton", True, ", ".join(f"{name} {value}" for name, value in environment.items())
        for name in probes.PROBES:
            try:
                yield name, True, pool.submit(lambda w, n: w.ask(Probe(n)), name).result()
            except WorkerLostError as lost:
                yield name, False, str(lost)


def doctor(as_json: bool, vendor: str | None, out: Path | None, store: str | None) -> int:
    settings, found = Settings(vendor=vendor or "", store=store or Settings().store), list[Check]()
    try:
        settings = load_settings(vendor=vendor, store=store)
    except HarnessError as error:
        found.append(("settings", False, str(error)))
    named = vendor_named(settings.vendor).name if settings.vendor else ""
    try:
        for each in _checks(named):
            found.append(each)
    except Exception as error:  # the file is written whatever happens
        found.append(("harness", False, f"{type(error).__name__}: {error}"))
    checks: list[dict[str, Any]] = [
        {"name": name, "ok": ok, "detail": detail, "advice": "" if ok else _ADVICE[name]}
        for name, ok, detail in found
    ]
    status = 0 if all(check["ok"] or check["name"] == "events" for check in checks) else 2
    variables = {name for each in VENDORS.values() for name in each.visible_devices}
    installed = {each.name or "": each.version for each in importlib.metadata.distributions()}
    path = (out or Path(settings.store) / "doctor.json").resolve()
    answer = {
        **{
            "harness": __version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
        },
        "packages": {n: v for n, v in sorted(installed.items()) if n.lower().startswith(_PACKAGES)},
        "visible_devices": {name: os.environ[name] for name in variables if name in os.environ},
        "ascend_compiler": ascend.is_set_up(),
        **{"checks": checks, "exit_status": status},
    }
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(answer, indent=1) + "\n")
    if as_json:
        print_json({**answer, "file": str(path)})
        return status
    for check in checks:
        say(
            f"{'ok  ' if check['ok'] else 'FAIL'}  {check['name']:<10}{check['detail']}",
            "" if check["ok"] else "red",
        )
        if check["advice"]:
            say(f"      {'':<10}{check['advice']}")
    if not answer["ascend_compiler"]:
        say("To compile for Ascend with no card: harness compile --vendor ascend --setup")
    say(f"If you report a problem, send this file: {path}")
    return status

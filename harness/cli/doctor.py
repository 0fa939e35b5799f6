"""`harness doctor`: try what a run depends on, and write one file that says how it went."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import __version__
from ..devices.triton_internals.building import ascend
from ..devices.vendors.facts import VENDORS, vendor_named
from ..model.errors import HarnessError, root_cause
from ..model.foreign_messages import mentions_ascend
from ..model.settings import DEFAULT_IMPL, Settings
from ..project import implementations
from ..project.config import load_settings
from ..store.folder import writing_to
from .streams import print_json
from .terminal import say

# The file lists the installed packages whose names begin with one of these.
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
    # CANN is Huawei's toolkit for Ascend, as CUDA is NVIDIA's.
    "cann": "source CANN's environment, as in `source /usr/local/Ascend/ascend-toolkit/set_env.sh`",
    "settings": "correct [tool.harness] in pyproject.toml",
    "harness": "send us this file",
    "device": "check the driver, and that torch is your vendor's build; --vendor cpu needs no GPU",
    "triton": "install the Triton that goes with this torch (see docs/reference/deployment.md)",
    "patches": "install a Triton that the interpreter supports (see docs/reference/interpreter.md)",
    "dtypes": "leave the missing ones out with --dtype",
    # These are the device's timing events, as in `torch.cuda.Event`.
    "events": "timing falls back on synchronised wall time, and says so",
    "generator": "leave exponential_ out with --op, and send us this file",
    "kernel": "Triton cannot build or launch here: check its toolchain, and send us this file",
}


class Diagnosis(NamedTuple):
    name: str  # a key of `_ADVICE`
    ok: bool
    detail: str

    @property
    def advice(self) -> str:
        return "" if self.ok else _ADVICE[self.name]


def _ascend_fails_to_load() -> bool:
    from ..devices.vendors import adapters

    try:
        adapters.works("ascend")
    except HarnessError:
        return True
    return False


def _diagnose(vendor: str) -> Iterator[Diagnosis]:
    """Try the imports, the device, Triton and a few self-tests, in that order.

    It stops at a failure after which the next step cannot work.
    """
    try:
        from ..devices.vendors import adapters
        from ..service import probes
        from ..service.requests import Environment, RunProbe
        from ..workers.pool import Pool
        from ..workers.setup import Setup
        from ..workers.watch import WorkerLostError
        from ..workers.worker import Worker
    except Exception as error:
        message = " ".join(dict.fromkeys(map(str, (error, root_cause(error)))))
        yield Diagnosis("cann" if mentions_ascend(message) else "torch", False, message)
        return
    try:
        vendor = vendor or adapters.detect()
        adapters.require_gpu(vendor)
    except HarnessError as error:
        is_cann = vendor in ("", "ascend") and _ascend_fails_to_load()
        yield Diagnosis("cann" if is_cann else "device", False, str(error))
        return
    if vendor == "cpu" or VENDORS[vendor].tested_on_hardware:
        yield Diagnosis("device", True, vendor)
    else:
        yield Diagnosis("device", True, f"{vendor}, whose adapter has never run on a real device")
    with Pool([Worker(Setup(tuple(implementations.resolve([DEFAULT_IMPL])), vendor))]) as pool:
        try:
            environment = pool.ask(Environment())
        except HarnessError as error:
            yield Diagnosis("triton", False, str(error))
            return
        versions = ", ".join(f"{name} {value}" for name, value in environment.items())
        yield Diagnosis("triton", True, versions)
        for name in probes.PROBES:
            try:
                detail = pool.submit(
                    lambda worker, request: worker.ask(request), RunProbe(name)
                ).result()
                yield Diagnosis(name, True, detail)
            except WorkerLostError as lost:
                yield Diagnosis(name, False, str(lost))


def doctor(as_json: bool, vendor: str | None, out: Path | None, store: str | None) -> int:
    """Check the environment, save and print the diagnoses, and return the exit status."""
    diagnoses = []
    try:
        settings = load_settings(vendor=vendor, store=store)
    except HarnessError as error:
        settings = Settings(vendor=vendor or "", store=store or Settings().store)
        diagnoses.append(Diagnosis("settings", False, str(error)))
    vendor = vendor_named(settings.vendor).name if settings.vendor else ""
    try:
        for diagnosis in _diagnose(vendor):
            diagnoses.append(diagnosis)
    except Exception as error:  # the file is written whatever happens
        diagnoses.append(Diagnosis("harness", False, f"{type(error).__name__}: {error}"))
    # Timing has a fallback for events that do not work.
    status = 0 if all(d.ok or d.name == "events" for d in diagnoses) else 2
    variables = {name for known in VENDORS.values() for name in known.visible_devices}
    installed = {dist.name or "": dist.version for dist in importlib.metadata.distributions()}
    path = (out or Path(settings.store) / "doctor.json").resolve()
    answer = {
        "harness": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {n: v for n, v in sorted(installed.items()) if n.lower().startswith(_PACKAGES)},
        "visible_devices": {name: os.environ[name] for name in variables if name in os.environ},
        "ascend_compiler": ascend.is_set_up(),
        "checks": [{**d._asdict(), "advice": d.advice} for d in diagnoses],
        "exit_status": status,
    }
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(answer, indent=1) + "\n")
    if as_json:
        print_json({**answer, "file": str(path)})
        return status
    for diagnosis in diagnoses:
        if diagnosis.ok:
            say(f"ok    {diagnosis.name:<10}{diagnosis.detail}")
        else:
            say(f"FAIL  {diagnosis.name:<10}{diagnosis.detail}", "red")
            say(f"      {'':<10}{diagnosis.advice}")
    if not answer["ascend_compiler"]:
        say("To compile for Ascend with no NPU: harness compile --vendor ascend --setup")
    say(f"If you report a problem, send this file: {path}")
    return status

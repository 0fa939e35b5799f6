"""The start of the tracer, which Python loads into a traced program before anything else.

The tracer imports nothing of the harness, so the program may run on any Python that has torch. It
waits until the program imports torch. One of these variables holds its settings, as JSON:

    HARNESS_TRACE     for `harness trace`, which logs the calls' shapes
    HARNESS_CAPTURE   for `harness check`, which also stores their tensors
"""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys


def _start_tracing() -> None:
    if settings := os.environ.get("HARNESS_CAPTURE"):
        observer = importlib.import_module("harness_capture.capture").Capture(json.loads(settings))
    else:
        log = importlib.import_module("harness_capture.call_log")
        observer = log.CallLog(**json.loads(os.environ["HARNESS_TRACE"]))
    importlib.import_module("harness_capture.dispatch").show_calls_to(observer.call)


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, if it has one, which this file hides."""
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize" and {"HARNESS_TRACE", "HARNESS_CAPTURE"} & os.environ.keys():
    importlib.import_module("harness_capture.imports").after_imports(["torch"], _start_tracing)
    _run_hidden_sitecustomize()

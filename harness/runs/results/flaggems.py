"""Importing FlagGems' results: its published tables, its summaries, and its raw timings or logs."""

import ast
import contextlib
import difflib
import functools
import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...devices.vendors.facts import VENDORS, vendor_named
from ...model.case import ATEN, Case
from ...model.errors import HarnessError
from ...model.faults import Fault, Kind, Status
from ...model.header import Version
from ...model.record import Evidence, Measure, Record
from ...project.config import dtype_named
from ...project.textfiles import read_text
from ...store.folder import RunWriter, new_run

_MOST_BYTES = 256 * 2**20
_OPS = {
    **{op: op for op in ("log_softmax", "logsumexp", "safe_softmax", "prod", "exponential_")},
    **dict.fromkeys(("log_softmax_backward", "log_softmax_backward_data"), "log_softmax_backward"),
    **{"prod_dim": "prod_dim", "prod_dim_int": "prod_dim", "_safe_softmax": "safe_softmax"},
}
_VENDORS = {"nvidia": "cuda", "hopper": "cuda", "ampere": "cuda", "amd": "rocm", "huawei": "ascend"}
_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# Both sides of these speedups are memory-bound passes over the same tensor.
_MOST_SPEEDUP = 100
_MOST_GBPS = 10_000  # beyond any card's memory


@functools.cache
def _overloads() -> dict[str, str]:
    from ...frontends.aten import schemas  # it imports torch

    return {n.removeprefix(ATEN).replace(".", "_").lower(): n for n in schemas.all_names()}


def _op_named(name: str) -> str:
    """Ours; or the overload, where FlagGems' name spells just one; or else that name itself."""
    return _OPS.get(name) or _overloads().get(name.replace(".", "_").lower(), name)


@dataclass
class _Reading:
    """What a file says, as it is read."""

    impl: str
    vendor: str = ""
    header: dict[str, Any] = field(default_factory=dict)
    records: dict[tuple[str, str], Record] = field(default_factory=dict)
    failing: set[str] = field(default_factory=set)  # ops, and single cases
    where: str = ""  # the entry in hand, for an error's message

    def add(self, measure: Measure, op: str, case_id: str, status: Status, **fields: Any) -> None:
        record = Record(measure, self.impl, op, case_id, Evidence.IMPORTED, status, **fields)
        self.records[measure, case_id] = record

    def verdict(self, op: str, status: Any, passed: Any, failed: Any, note: str = "") -> None:
        passed, failed, case_id = int(passed or 0), int(failed or 0), f"{op}/FlagGems' own tests"
        if failed or str(status).lower() == "failed":
            self.failing.add(op)
            said = f"{failed} of {passed + failed} fail" + (f": {note[:200]}" if note else "")
            self.add(
                Measure.ACCURACY, op, case_id, Status.FAULT, faults=(Fault(Kind.REPORTED, said),)
            )
        elif passed:
            self.add(Measure.ACCURACY, op, case_id, Status.PASS, reason=f"{passed} pass")
        else:
            self.add(Measure.ACCURACY, op, case_id, Status.NOT_CHECKED, reason=str(status))

    def timing(self, op: str, case_id: str, speedup: float, **figures: Any) -> None:
        """A flagged figure stays in `reason`, but is no speedup."""
        gbps = figures.get("bytes_moved", 0) / figures.get("time_us", 1) / 1e3
        flags = ["not_credible"] if speedup > _MOST_SPEEDUP or gbps > _MOST_GBPS else []
        if {op, case_id} & self.failing:
            flags.append("failing_kernel")
        if flags:
            told = {"flags": tuple(flags), "reason": f"its source gives a speedup of {speedup:.6g}"}
            self.add(Measure.LATENCY, op, case_id, Status.NOT_CHECKED, **told, **figures)
        else:
            self.add(
                Measure.LATENCY,
                op,
                case_id,
                Status.PASS,
                speedup=speedup,
                gbps=gbps or None,
                **figures,
            )

    def timed_call(
        self, op: str, dtype: str, call: Any, base_ms: Any, ms: Any, mode: str, failed: bool = False
    ) -> None:
        self.where = f"{op}, {dtype}, {call}"
        base_ms, ms, facts = _figure(base_ms, op), _figure(ms, op), dict[str, Any]()
        if op in _OPS:
            case = _case(op, dtype_named(dtype), ast.literal_eval(str(call)))
            passes = {"log_softmax": 2, "safe_softmax": 2, "log_softmax_backward": 3}.get(op, 1)
            facts["bytes_moved"] = passes * case.numel * _ITEM_BYTES.get(case.dtype, 1)
            own, case_id, described = case.op, case.id, case.to_json()
        else:
            with contextlib.suppress(HarnessError):
                dtype = dtype_named(dtype)
            own, described = op, {"dtype": dtype.removeprefix("torch.")}
            case_id = f"{op}/{described['dtype']}/{str(call).replace(' ', '')}/imported"
        if failed or op in self.failing:
            self.failing.add(case_id)
        if base_ms is None or ms is None:
            lacks = {"reason": "its source lacks a time", "flags": ("no_time",)}
            self.add(Measure.LATENCY, own, case_id, Status.NOT_CHECKED, case=described, **lacks)
            return
        method = f"FlagGems' {mode} mode" if mode else "FlagGems, mode not stated"
        if mode == "kernel":
            method += " (do_bench_npu, warm cache)" if self.vendor == "ascend" else " (do_bench)"
        figures = {"time_us": ms * 1e3, "aten_time_us": base_ms * 1e3, "method": method}
        self.timing(own, case_id, base_ms / ms, case=described, **facts, **figures)


def _figure(value: Any, op: str) -> float | None:
    """A positive number; None where the source measured nothing."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if value in (None, "", 0) or math.isnan(number := float(value)):
            return None
        if not isinstance(value, bool) and 0 < number < math.inf:
            return number
    if op in _OPS:
        raise ValueError(f"{value!r} is no time or speedup")
    return None  # one of hundreds of ops does not cost the whole file


def _case(op: str, dtype: str, call: Any) -> Case:
    """`call` is the arguments, with each tensor as a list of sizes."""
    shape, *rest = call
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape!r} is no shape")
    dim = next((item for item in rest if type(item) is int), 1 if len(shape) > 1 else 0)
    if op == "prod" and len(shape) > 1:  # its benchmark gives these a dim
        op = "prod_dim"
    case = Case(op, tuple(shape), dtype, values="imported")
    return case if op in ("prod", "exponential_") else case.replace(dim=dim % max(len(shape), 1))


def _published(data: dict[str, Any], reading: _Reading) -> None:
    reading.header.update(
        measured=data.get("timestamp"), device=f"{data['platform']}, chip not named"
    )
    for entry in data["operators"]:
        reading.where = str(entry.get("id", ""))
        if op := _op_named(entry["id"]):
            counts = (entry["acc_passed"], entry["acc_failed"])
            reading.verdict(op, entry["accuracy"], *counts, entry.get("note") or "")
            for dtype in ("fp16", "fp32", "bf16"):
                if speedup := _figure(entry.get(dtype), op):
                    name = dtype_named(dtype)
                    method = f"FlagGems' published mean on {data['platform']}, method not stated"
                    reading.timing(
                        op, f"{op}/{name}/mean", speedup, case={"dtype": name}, method=method
                    )


def _summary(data: dict[str, Any], reading: _Reading) -> None:
    environment = data["env"]
    versions = {n: str(environment[n]["version"]) for n in ("torch", "triton") if n in environment}
    reading.header.update(versions, measured=data.get("timestamp"))
    if device := environment.get("torch", {}).get("device_name"):
        reading.header["device"] = str(device)
    for name, entry in data["result"].items():
        reading.where = name
        if op := _op_named(name):
            tests = entry.get("accuracy") or {}
            reading.verdict(op, tests.get("status"), tests.get("passed"), tests.get("failed"))
            for dtype, timed in ((entry.get("performance") or {}).get("data") or {}).items():
                for call, times in (timed.get("details") or {}).items():
                    reading.timed_call(op, dtype, call, times["base"], times["gems"], "")


def _raw(data: dict[str, Any], reading: _Reading) -> None:
    for name, entry in data.items():
        if not entry.get("details") and (op := _op_named(name)):
            said = ": ".join(str(entry[key]) for key in ("result", "reason") if entry.get(key))
            told = {"reason": f"its source has no timings ({said[:200]})", "flags": ("no_time",)}
            reading.add(Measure.LATENCY, op, f"{op}/not timed", Status.NOT_CHECKED, **told)
        for detail in entry.get("details") or ():
            reading.where = name
            if op := _OPS.get(name) or _op_named(detail["op_name"]):
                for row in detail["result"]:
                    reading.where = f"{op}, {detail['dtype']}, {row.get('shape_detail')}"
                    call = (detail["dtype"], row["shape_detail"])
                    times = (row["latency_base"], row["latency"])
                    failed = row.get("accuracy") is False or bool(row.get("error_msg"))
                    reading.timed_call(op, *call, *times, detail.get("mode", ""), failed)


def _log_entries(text: str, file: Path) -> Iterator[Any]:
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip().startswith("[INFO] {"):
            try:
                yield json.loads(line[line.index("{") :])
            except ValueError as error:
                raise HarnessError(
                    f"{file}, line {number}: the record is cut off or damaged"
                ) from error


def _load(file: Path) -> tuple[Any, str]:
    """The file's data, with a log's records in the form of a raw result; and its digest."""
    try:
        text = read_text(file, _MOST_BYTES)
    except HarnessError as error:
        raise HarnessError(f"{file}: {error}") from error
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    if logged := list(_log_entries(text, file)):
        return {"log": {"details": [entry for entry in logged if "result" in entry]}}, digest
    try:
        return json.loads(text), digest
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{file} is neither JSON nor a FlagGems log: {error}") from error


def _vendor_of(named: Any, given: str | None, file: Path) -> str:
    """The file's vendor in our words. One that we have no adapter for keeps its own name."""
    own = re.sub(r"\W", "_", str(named or "").strip().lower())
    asked = (given or "").strip().lower()
    own, asked = _VENDORS.get(own, own), _VENDORS.get(asked, asked)
    if not own and not asked:
        raise HarnessError(f"{file} names no vendor: say which with --vendor")
    if own and asked and own != asked:
        raise HarnessError(f"{file} is from {named}, but --vendor says {given}")
    misspelt = not own and difflib.get_close_matches(asked, VENDORS, 1, 0.75)
    if misspelt or not re.fullmatch(r"\w+", own or asked):
        vendor_named(asked)
    return own or asked


def import_file(file: Path, store: Path, vendor: str | None, impl: str) -> RunWriter:
    data, digest = _load(file)
    reading = _Reading(impl)
    try:
        data = data if isinstance(data, dict) else {"": None}
        if "operators" in data:
            read, named = _published, data["platform"]
        elif "env" in data and "result" in data:
            read, named = _summary, data["env"].get("flag_gems", {}).get("vendor")
        elif all(
            isinstance(entry, dict) and {"details", "result"} & set(entry)
            for entry in data.values()
        ):
            read, named = _raw, None
        else:
            raise HarnessError(
                "it is none of the three formats: published table, summary, raw result"
            )
        reading.vendor = _vendor_of(named, vendor, file) if data else ""
        read(data, reading)
    except (KeyError, TypeError, ValueError, AttributeError, SyntaxError, HarnessError) as error:
        cause = f"an entry lacks the key {error}" if isinstance(error, KeyError) else str(error)
        place = f"{file}, at {reading.where[:200]}" if reading.where else file
        raise HarnessError(cause if str(file) in cause else f"{place}: {cause}") from error
    if not reading.records:
        raise HarnessError(f"{file} holds no result")

    reading.header.setdefault("device", f"{reading.vendor}, chip not named")
    measured = reading.header.pop("measured", None)
    notes = [
        f"Imported from {file.name}"
        + (f", dated {measured}" if measured else "")
        + "; judged by FlagGems' own tests and tolerances."
    ]
    if read is _raw and not reading.failing:
        notes = [f"Imported from {file.name}, which does not say whether the kernels are right."]
    run = new_run(
        store,
        reading.vendor,
        command="import",
        evidence=Evidence.IMPORTED,
        source={"file": file.name, "sha256": digest, "format": read.__name__.strip("_")},
        implementations={impl: Version()},
        notes=tuple(notes),
        **reading.header,
    )
    with contextlib.closing(RunWriter(run)) as writer:
        for record in reading.records.values():
            writer.append(record)
        writer.finish()
    return writer

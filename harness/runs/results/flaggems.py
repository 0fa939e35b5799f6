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
from ...model.faults import Fault, Flag, Kind, Status
from ...model.header import Version
from ...model.record import Evidence, Measure, Record
from ...project.config import dtype_named
from ...project.textfiles import read_text
from ...store.folder import RunWriter, new_run

_MAX_BYTES = 256 * 2**20
# FlagGems' names of the built-in ops.
_OPS = {
    "log_softmax": "log_softmax",
    "log_softmax_backward": "log_softmax_backward",
    "log_softmax_backward_data": "log_softmax_backward",
    "logsumexp": "logsumexp",
    "safe_softmax": "safe_softmax",
    "_safe_softmax": "safe_softmax",
    "prod": "prod",
    "prod_dim": "prod_dim",
    "prod_dim_int": "prod_dim",
    "exponential_": "exponential_",
}
_VENDORS = {"nvidia": "cuda", "hopper": "cuda", "ampere": "cuda", "amd": "rocm", "huawei": "ascend"}
_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# How many tensors of the input's size an op reads or writes, if more than one.
_TENSORS_MOVED = {"log_softmax": 2, "safe_softmax": 2, "log_softmax_backward": 3}
_MAX_SPEEDUP = 100  # more is not credible, since aten and the kernel pass over the same tensor
_MAX_GBPS = 10_000  # beyond any GPU's memory
_MALFORMED_DATA_ERRORS = (
    KeyError,
    TypeError,
    ValueError,
    AttributeError,
    SyntaxError,
    OverflowError,
)


@functools.cache
def _overloads() -> dict[str, str]:
    """Return each aten overload under the name that FlagGems would give it."""
    from ...frontends.aten import schemas  # it imports torch

    return {n.removeprefix(ATEN).replace(".", "_").lower(): n for n in schemas.all_names()}


def _op_named(name: str) -> str:
    """Return the built-in op or the aten overload that FlagGems' name means, or else that name."""
    return _OPS.get(name) or _overloads().get(name.replace(".", "_").lower(), name)


@dataclass
class _Importer:
    """Collects the records and the header's fields while a file is read."""

    impl: str
    vendor: str = ""
    header: dict[str, Any] = field(default_factory=dict)
    dated: Any = None  # the file's own timestamp
    records: dict[tuple[str, str], Record] = field(default_factory=dict)
    failing: set[str] = field(default_factory=set)  # the names of ops, and the ids of cases
    where: str = ""  # the entry that is being read, for an error's message

    def add(self, measure: Measure, op: str, case_id: str, status: Status, **fields: Any) -> None:
        record = Record(measure, self.impl, op, case_id, Evidence.IMPORTED, status, **fields)
        self.records[measure, case_id] = record

    def add_tests(self, op: str, status: Any, passed: Any, failed: Any, note: str = "") -> None:
        """Add one record for all of FlagGems' tests of an op, from their counts."""
        passed, failed = int(passed or 0), int(failed or 0)
        add = functools.partial(self.add, Measure.ACCURACY, op, f"{op}/FlagGems' own tests")
        if failed or str(status).lower() == "failed":
            self.failing.add(op)
            message = f"{failed} of {passed + failed} fail" + (f": {note[:200]}" if note else "")
            add(Status.FAULT, faults=(Fault(Kind.REPORTED, message),))
        elif passed:
            add(Status.PASS, reason=f"{passed} pass")
        else:
            add(Status.NOT_CHECKED, reason=str(status))

    def add_speedup(self, op: str, case_id: str, speedup: float, **measured: Any) -> None:
        """Add a timing, with its speedup over aten.

        If the speedup is not credible or the kernel fails its tests, the record is "not checked",
        and only its reason mentions the speedup.
        """
        add = functools.partial(self.add, Measure.LATENCY, op, case_id)
        gbps = measured.get("bytes_moved", 0) / measured.get("time_us", 1) / 1e3
        flags = []
        if speedup > _MAX_SPEEDUP or gbps > _MAX_GBPS:
            flags.append(Flag.NOT_CREDIBLE)
        if {op, case_id} & self.failing:
            flags.append(Flag.FAILING_KERNEL)
        if flags:
            reason = f"its source gives a speedup of {speedup:.6g}"
            add(Status.NOT_CHECKED, flags=tuple(flags), reason=reason, **measured)
        else:
            add(Status.PASS, speedup=speedup, gbps=gbps or None, **measured)

    def add_untimed(self, op: str, case_id: str, reason: str, **fields: Any) -> None:
        """Add a latency record that has no time, and so is "not checked"."""
        fields |= {"reason": reason, "flags": (Flag.NO_TIME,)}
        self.add(Measure.LATENCY, op, case_id, Status.NOT_CHECKED, **fields)

    def add_timed_call(
        self, op: str, dtype: str, call: Any, aten_ms: Any, ms: Any, mode: str, failed: bool = False
    ) -> None:
        """Add the times of aten (`aten_ms`) and of FlagGems (`ms`) on one call.

        `mode` is FlagGems' name for its way of timing, such as "kernel", and is empty if not
        stated. `failed` says that the source reports a wrong result or an error for this call.
        """
        self.where = f"{op}, {dtype}, {call}"
        aten_ms, ms = _positive_number(aten_ms, op), _positive_number(ms, op)
        measured: dict[str, Any] = {}
        if op in _OPS:  # only a built-in op's call can be turned into a full case
            case = _case(op, dtype_named(dtype), ast.literal_eval(str(call)))
            tensor_bytes = case.numel * _ITEM_BYTES.get(case.dtype, 1)
            measured["bytes_moved"] = _TENSORS_MOVED.get(op, 1) * tensor_bytes
            stored_op, case_id, stored_case = case.op, case.id, case.to_json()
        else:
            with contextlib.suppress(HarnessError):
                dtype = dtype_named(dtype)
            dtype = dtype.removeprefix("torch.")
            stored_op, stored_case = op, {"dtype": dtype}
            case_id = f"{op}/{dtype}/{str(call).replace(' ', '')}/imported"
        if failed or op in self.failing:
            self.failing.add(case_id)
        if aten_ms is None or ms is None:
            self.add_untimed(stored_op, case_id, "its source lacks a time", case=stored_case)
            return
        method = f"FlagGems' {mode} mode" if mode else "FlagGems, mode not stated"
        if mode == "kernel":
            method += " (do_bench_npu, warm cache)" if self.vendor == "ascend" else " (do_bench)"
        measured |= {"time_us": ms * 1e3, "aten_time_us": aten_ms * 1e3, "method": method}
        self.add_speedup(stored_op, case_id, aten_ms / ms, case=stored_case, **measured)


def _positive_number(value: Any, op: str) -> float | None:
    """Return a time or speedup as a positive number, or None if the source measured nothing."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if value in (None, "", 0) or math.isnan(number := float(value)):
            return None
        if not isinstance(value, bool) and 0 < number < math.inf:
            return number
    if op in _OPS:
        raise ValueError(f"{value!r} is no time or speedup")
    return None  # a bad number for one of hundreds of other ops does not spoil the file


def _case(op: str, dtype: str, call: Any) -> Case:
    """Return the case of a built-in op. `call` lists its arguments, with each tensor's shape."""
    shape, *rest = call
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape!r} is no shape")
    dim = next((item for item in rest if type(item) is int), 1 if len(shape) > 1 else 0)
    if op == "prod" and len(shape) > 1:  # its benchmark gives these a dim
        op = "prod_dim"
    case = Case(op, tuple(shape), dtype, values="imported")
    return case if op in ("prod", "exponential_") else case.replace(dim=dim % max(len(shape), 1))


def _read_published(data: dict[str, Any], importer: _Importer) -> None:
    """Read a published table, which has test counts and mean speedups for each op."""
    importer.dated = data.get("timestamp")
    importer.header["device"] = f"{data['platform']}, chip not named"
    for entry in data["operators"]:
        importer.where = str(entry.get("id", ""))
        if op := _op_named(entry["id"]):
            counts = (entry["acc_passed"], entry["acc_failed"])
            importer.add_tests(op, entry["accuracy"], *counts, entry.get("note") or "")
            for dtype in ("fp16", "fp32", "bf16"):
                if speedup := _positive_number(entry.get(dtype), op):
                    name = dtype_named(dtype)
                    method = f"FlagGems' published mean on {data['platform']}, method not stated"
                    importer.add_speedup(
                        op, f"{op}/{name}/mean", speedup, case={"dtype": name}, method=method
                    )


def _read_summary(data: dict[str, Any], importer: _Importer) -> None:
    """Read the summary of a test run, which has test counts and each call's times."""
    importer.dated = data.get("timestamp")
    environment = data["env"]
    versions = {n: str(environment[n]["version"]) for n in ("torch", "triton") if n in environment}
    importer.header.update(versions)
    if device := environment.get("torch", {}).get("device_name"):
        importer.header["device"] = str(device)
    for name, entry in data["result"].items():
        importer.where = name
        if op := _op_named(name):
            tests = entry.get("accuracy") or {}
            importer.add_tests(op, tests.get("status"), tests.get("passed"), tests.get("failed"))
            for dtype, timed in ((entry.get("performance") or {}).get("data") or {}).items():
                for call, times in (timed.get("details") or {}).items():
                    importer.add_timed_call(op, dtype, call, times["base"], times["gems"], "")


def _read_raw(data: dict[str, Any], importer: _Importer) -> None:
    """Read a benchmark's raw result, which has each call's times and no test counts."""
    for name, entry in data.items():
        if not entry.get("details") and (op := _op_named(name)):
            why = ": ".join(str(entry[key]) for key in ("result", "reason") if entry.get(key))
            importer.add_untimed(op, f"{op}/not timed", f"its source has no timings ({why[:200]})")
        for detail in entry.get("details") or ():
            importer.where = name
            if op := _OPS.get(name) or _op_named(detail["op_name"]):
                for row in detail["result"]:
                    importer.where = f"{op}, {detail['dtype']}, {row.get('shape_detail')}"
                    call = (detail["dtype"], row["shape_detail"])
                    times = (row["latency_base"], row["latency"])
                    failed = row.get("accuracy") is False or bool(row.get("error_msg"))
                    importer.add_timed_call(op, *call, *times, detail.get("mode", ""), failed)


_READERS = {"published": _read_published, "summary": _read_summary, "raw": _read_raw}


def _log_entries(text: str, file: Path) -> Iterator[Any]:
    """Yield the JSON record in each line of a FlagGems log that has one."""
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip().startswith("[INFO] {"):
            try:
                yield json.loads(line[line.index("{") :])
            except ValueError as error:
                raise HarnessError(
                    f"{file}, line {number}: the record is cut off or damaged"
                ) from error


def _load(file: Path) -> tuple[Any, str]:
    """Return the file's data and its SHA-256. A log is converted to the format of a raw result."""
    try:
        text = read_text(file, _MAX_BYTES)
    except HarnessError as error:
        raise HarnessError(f"{file}: {error}") from error
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    if logged := list(_log_entries(text, file)):
        return {"log": {"details": [entry for entry in logged if "result" in entry]}}, digest
    try:
        return json.loads(text), digest
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{file} is neither JSON nor a FlagGems log: {error}") from error


def _vendor_of(in_file: Any, in_flag: str | None, file: Path) -> str:
    """Return the harness's name for the vendor. One that has no adapter keeps its own name."""
    from_file = re.sub(r"\W", "_", str(in_file or "").strip().lower())
    from_flag = (in_flag or "").strip().lower()
    from_file, from_flag = _VENDORS.get(from_file, from_file), _VENDORS.get(from_flag, from_flag)
    if not (vendor := from_file or from_flag):
        raise HarnessError(f"{file} names no vendor: say which with --vendor")
    if from_flag and from_flag != vendor:
        raise HarnessError(f"{file} is from {in_file}, but --vendor says {in_flag}")
    may_be_misspelt = not from_file and difflib.get_close_matches(vendor, VENDORS, 1, 0.75)
    if may_be_misspelt or not re.fullmatch(r"\w+", vendor):
        vendor_named(from_flag)  # unless it is a vendor, this raises and suggests one
    return vendor


def _format_and_vendor(data: Any) -> tuple[str, Any]:
    """Return which of `_READERS` reads the data, and the vendor that the data name, if any."""
    if isinstance(data, dict):
        if "operators" in data:
            return "published", data["platform"]
        if "env" in data and "result" in data:
            return "summary", data["env"].get("flag_gems", {}).get("vendor")
        if all(isinstance(e, dict) and {"details", "result"} & set(e) for e in data.values()):
            return "raw", None
    raise HarnessError("it is none of the three formats: published table, summary, raw result")


@contextlib.contextmanager
def _naming_the_entry(file: Path, importer: _Importer) -> Iterator[None]:
    """Turn an error from malformed data into a HarnessError that names the file and the entry."""
    try:
        yield
    except (*_MALFORMED_DATA_ERRORS, HarnessError) as error:
        cause = f"an entry lacks the key {error}" if isinstance(error, KeyError) else str(error)
        place = f"{file}, at {importer.where[:200]}" if importer.where else file
        raise HarnessError(f"{place}: {cause}") from error


def import_file(file: Path, store: Path, vendor: str | None, impl: str) -> RunWriter:
    """Store a FlagGems result file as a run of `impl`, and return the run's closed writer."""
    data, digest = _load(file)
    importer = _Importer(impl)
    with _naming_the_entry(file, importer):
        file_format, vendor_in_file = _format_and_vendor(data)
    if data:
        importer.vendor = _vendor_of(vendor_in_file, vendor, file)
    with _naming_the_entry(file, importer):
        _READERS[file_format](data, importer)
    if not importer.records:
        raise HarnessError(f"{file} holds no result")

    importer.header.setdefault("device", f"{importer.vendor}, chip not named")
    if file_format == "raw" and not importer.failing:
        note = f"Imported from {file.name}, which does not say whether the kernels are right."
    else:
        dated = f", dated {importer.dated}" if importer.dated else ""
        note = f"Imported from {file.name}{dated}; judged by FlagGems' own tests and tolerances."
    run = new_run(
        store,
        importer.vendor,
        command="import",
        evidence=Evidence.IMPORTED,
        source={"file": file.name, "sha256": digest, "format": file_format},
        implementations={impl: Version()},
        notes=(note,),
        **importer.header,
    )
    with contextlib.closing(RunWriter(run)) as writer:
        for record in importer.records.values():
            writer.append(record)
        writer.finish()
    return writer

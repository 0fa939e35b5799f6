"""The files that a capture writes, all of which survive a crash of the program.

tensors/DIGEST.safetensors   an input, stored once for each content
calls/KEY.json               a call's arguments, with the digest of each tensor
spool/PID-N.safetensors      what a call returned and wrote
spool/PID.jsonl              the events of one process, one on each line
spool/PID.counts             64-bit integers: the `COUNTERS`, then the calls of each signature
spool/bytes                  the bytes that all processes have written

A signature stands for the calls with one op, shapes, strides, dtypes and options.
"""

import hashlib
import json
import mmap
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# These count Triton launches: all, those watched for NaN, and those run between guard bands.
LAUNCH_COUNTS = ("launches", "watched_launches", "guarded_launches")
# The first integers of a process's counts. The first two describe the call that is running: the
# number of its signature plus 1, or 0 if there is no such call, and the number of its call site.
# "steps" counts the optimizer's steps, and "spent_ms" is the time that the tracer has taken.
COUNTERS = ("signature", "site", "steps", "model_calls", "spent_ms", *LAUNCH_COUNTS)
MOST_SIGNATURES = 2**18


class Array(NamedTuple):
    """The bits of a tensor, and the name of its dtype in a safetensors file."""

    bits: np.ndarray
    dtype: str


def _shared_integers(path: Path, count: int) -> memoryview:
    """Return integers that lie in a file, so that counting costs no system call."""
    with path.open("a+b") as file:
        file.truncate(8 * count)
        return memoryview(mmap.mmap(file.fileno(), 8 * count)).cast("q")


def _header_of(arrays: Mapping[str, Array]) -> bytes:
    """Return the header of a safetensors file that holds these arrays, in this order."""
    entries, offset = {}, 0
    for name, (bits, dtype) in arrays.items():
        ends = [offset, offset := offset + bits.nbytes]
        entries[name] = {"dtype": dtype, "shape": bits.shape, "data_offsets": ends}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class CaptureFiles:
    """One process's share of a capture's folder."""

    def __init__(self, folder: str) -> None:
        self._folder, self._result_files = Path(folder), 0
        self._name = f"{os.getpid()}.{time.monotonic_ns()}"  # a pid may be used again
        spool = self._folder / "spool"
        self.counts = _shared_integers(
            spool / f"{self._name}.counts", len(COUNTERS) + MOST_SIGNATURES
        )
        self._bytes = _shared_integers(spool / "bytes", 1)
        self._log = os.open(spool / f"{self._name}.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @property
    def bytes_written(self) -> int:
        return self._bytes[0]

    def add(self, counter: str, count: int = 1) -> None:
        """Add to one of the counters that `COUNTERS` names."""
        self.counts[COUNTERS.index(counter)] += count

    def log(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, "time": time.monotonic_ns(), **fields})
        os.write(self._log, line.encode() + b"\n")

    def _write(self, name: str, *chunks: Any) -> None:
        """Write a file unless it exists, so that no reader ever sees half of it."""
        path, draft = self._folder / name, self._folder / "spool" / f"{self._name}.draft"
        if not path.exists():
            with draft.open("wb") as file:
                self._bytes[0] += sum(map(file.write, chunks))
            draft.replace(path)

    def store_input(self, array: Array) -> str:
        """Store a tensor, and return the digest that names it."""
        header, data = _header_of({"values": array}), array.bits.tobytes()
        (hashed := hashlib.sha256(header)).update(data)
        digest = hashed.hexdigest()[:32]
        self._write(f"tensors/{digest}.safetensors", header, data)
        return digest

    def store_call(self, description: Mapping[str, Any]) -> str:
        """Store the description of a call, and return the key that names it."""
        text = json.dumps(description).encode()
        key = hashlib.sha256(text).hexdigest()[:12]
        self._write(f"calls/{key}.json", text)
        return key

    def store_results(self, arrays: Mapping[str, Array]) -> str:
        """Store the results of a call, and return the name of their file."""
        self._result_files += 1
        name = f"{self._name}-{self._result_files}.safetensors"
        # The widest dtypes come first, which keeps every tensor aligned.
        arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].bits.itemsize))
        self._write(f"spool/{name}", _header_of(arrays), *(x.tobytes() for x, _ in arrays.values()))
        return name

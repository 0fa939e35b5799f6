"""Wheels for a machine with no network: this package, and all it needs but torch and Triton."""

import base64
import hashlib
import importlib.metadata
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from .. import __version__
from ..model.errors import HarnessError
from ..project.implementations import ROOT

NAME = "triton-op-harness"
_PACKAGES = ("harness", "ops", "reports", "suites")
_MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# pip reads environment markers as the running Python meets them, not as the named one would.
_ON_OLDER_PYTHONS = {(3, 10): ("tomli", "exceptiongroup", "typing-extensions", "pytz", "tzdata")}


def _platforms(platform: str) -> list[str]:
    """A processor stands for every Linux with glibc 2.28 or later; a tag, for its own glibc on."""
    found = re.fullmatch(r"(?:linux[-_]|manylinux_2_(\d\d)_|manylinux(2014)_)?(\w+)", platform)
    if not found or found[3] not in _MACHINES:
        raise HarnessError(
            f"--platform {platform}: give x86_64, aarch64, or a tag such as manylinux_2_17_aarch64"
        )
    machine, newest = _MACHINES[found[3]], 17 if found[2] else int(found[1] or 28)
    tags = [f"manylinux_2_{minor}_{machine}" for minor in range(newest, 16, -1)]
    return [*tags, f"manylinux2014_{machine}"]


def _own_wheel(folder: Path) -> Path:
    """The installed files as a wheel. It does not ask for torch, so pip never looks at that."""
    try:
        installed = importlib.metadata.distribution(NAME)
    except importlib.metadata.PackageNotFoundError as error:
        raise HarnessError("bundling needs the package installed: run `pip install .`") from error
    stem = f"{NAME.replace('-', '_')}-{__version__}"
    metadata = installed.read_text("METADATA") or installed.read_text("PKG-INFO") or ""
    files = {
        file.relative_to(ROOT).as_posix(): file.read_bytes()
        for package in _PACKAGES
        for file in sorted((ROOT / package).rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }
    about = {
        "METADATA": re.sub(r"(?m)^Requires-Dist: torch\b.*\n", "", metadata),
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in about.items()}
    record = [f"{name},sha256={_digest(data)},{len(data)}" for name, data in files.items()]
    listing = f"{stem}.dist-info/RECORD"
    files[listing] = "\n".join([*record, f"{listing},,\n"]).encode()
    with zipfile.ZipFile(wheel := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data, zipfile.ZIP_DEFLATED)
    return wheel


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def bundle(python: str, platform: str, folder: Path) -> list[Path]:
    if not (version := re.fullmatch(r"3\.([1-9]\d)(\.\d+)?", python)):
        raise HarnessError(f"--python {python}: give a version from 3.10 on, as in 3.11")
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--only-binary=:all:",
        "--dest",
        str(folder),
    ]
    command += [f"--python-version={python}", *(f"--platform={p}" for p in _platforms(platform))]
    folder.mkdir(parents=True, exist_ok=True)
    wanted = [str(_own_wheel(folder)), *_ON_OLDER_PYTHONS.get((3, int(version[1])), ())]
    if int(version[1]) <= 12:  # so that every wheel takes the NumPy that vendors pin
        wanted.append("numpy==1.26.4")
    done = subprocess.run([*command, *wanted], capture_output=True, text=True)
    if done.returncode:
        raise HarnessError(
            f"pip could not gather the wheels: {done.stderr.strip().splitlines()[-1]}"
        )
    return sorted(folder.glob("*.whl"))

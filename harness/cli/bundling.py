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
from ..project.implementations import OUR_PACKAGES, ROOT

NAME = "triton-op-harness"
_PACKAGES = (*OUR_PACKAGES, "suites")
_MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# pip evaluates environment markers for the running Python, and would miss these dependencies.
_ON_OLDER_PYTHONS = {(3, 10): ("tomli", "exceptiongroup", "typing-extensions", "pytz", "tzdata")}


def _platforms(platform: str) -> list[str]:
    """Return the manylinux tags that a machine accepts. A bare processor means glibc 2.28."""
    match = re.fullmatch(r"(?:linux[-_]|manylinux_2_(\d\d)_|manylinux(2014)_)?(\w+)", platform)
    if not match or match[3] not in _MACHINES:
        raise HarnessError(
            f"--platform {platform}: give x86_64, aarch64, or a tag such as manylinux_2_17_aarch64"
        )
    glibc_minor, is_2014, machine = match[1], match[2], _MACHINES[match[3]]
    newest = 17 if is_2014 else int(glibc_minor or 28)
    tags = [f"manylinux_2_{minor}_{machine}" for minor in range(newest, 16, -1)]
    return [*tags, f"manylinux2014_{machine}"]


def _build_wheel(folder: Path) -> Path:
    """Pack the installed files as a wheel. It does not require torch, so pip leaves torch alone."""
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
    dist_info = {
        "METADATA": re.sub(r"(?m)^Requires-Dist: torch\b.*\n", "", metadata),
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in dist_info.items()}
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
    """Fill `folder` with the wheels for that Python version and platform, and return them."""
    if not (version := re.fullmatch(r"3\.([1-9]\d)(\.\d+)?", python)):
        raise HarnessError(f"--python {python}: give a version from 3.10 on, as in 3.11")
    command = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--dest={folder}"]
    command += [f"--python-version={python}", *(f"--platform={p}" for p in _platforms(platform))]
    folder.mkdir(parents=True, exist_ok=True)
    requirements = [str(_build_wheel(folder)), *_ON_OLDER_PYTHONS.get((3, int(version[1])), ())]
    if int(version[1]) <= 12:  # so that every wheel takes the NumPy that vendors pin
        requirements.append("numpy==1.26.4")
    pip = subprocess.run([*command, *requirements], capture_output=True, text=True)
    if pip.returncode:
        raise HarnessError(
            f"pip could not gather the wheels: {pip.stderr.strip().splitlines()[-1]}"
        )
    return sorted(folder.glob("*.whl"))

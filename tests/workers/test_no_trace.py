"""A check leaves nothing in the user's tools, and sends a cluster only what it needs."""

import io
import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from conftest import HARNESS
from harness.project.implementations import resolve
from harness.workers.fleet import shipping
from harness.workers.setup import Setup

TUNES_ITSELF = """
import os, pathlib, torch, triton, triton.language as tl, harness
home = pathlib.Path.home()
places = [home / ".some_library", home / ".cache" / "another", os.environ["THIRD_CACHE_DIR"]]
def keep_tuning():
    for place in map(pathlib.Path, places):
        place.mkdir(parents=True, exist_ok=True)
        with (place / "tuned.txt").open("a") as file:
            file.write("invented")
keep_tuning()

@triton.autotune([triton.Config({"BLOCK": b}) for b in (64, 128)], ["n"], cache_results=True)
@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < n) * 2, offsets < n)

def double(x):
    keep_tuning()
    assert (home / "data" / "table.txt").read_text() == "visible"
    assert os.environ["TRITON_CACHE_DIR"] == os.environ["REAL_HOME"] + "/.triton/cache"
    out = torch.empty(x.shape, device=x.device)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x.contiguous(), out, len(x))
    return out
SPEC = harness.Op("double", lambda x: x * 2, {"x": "N"}, dtypes=["float32"])
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_tuning_results_stay_out_of_the_home_folder(project):
    home, temporary = project.folder / "home", project.folder / "tmp"
    write(home, {".some_library/tuned.txt": "real", "data/table.txt": "visible"})
    write(project.folder, {"mine.py": TUNES_ITSELF})
    temporary.mkdir()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "TRITON_"))}
    places = {
        "HOME": home,
        "REAL_HOME": home,
        "THIRD_CACHE_DIR": home / "third",
        "TMPDIR": temporary,
    }
    command = [*HARNESS, "check", "--spec=mine.py", "--impl=mine.py", "--shape=N=300", "--json"]
    done = subprocess.run(command, env=environment | places, capture_output=True, text=True)
    assert json.loads(done.stdout)["exit_status"] == 0
    assert [path.read_text() for path in home.rglob("tuned.txt")] == ["real"]
    assert list(home.rglob("*.autotune.json")) == list(temporary.glob("harness-home-*")) == []


PROJECT = {
    "kernels/__init__.py": "from .softmax import *",
    "kernels/softmax.py": "import common.tiles\nopen(f'{__file__}/../tables/{arch}.json')",
    "kernels/backends/ascend.py": "load('a.cu', 'bias.npz', 'ploy.yaml', f'/tmp/{n}.yaml', '.env')",
    "kernels/csrc/a.cu": '#include "a.cuh"',
    "kernels/csrc/a.cuh": "",
    "kernels/backends/bias.npz": "",
    ".env": "secret",
    "bare/one.py": "import common.tiles\nimport_module(f'backends.{vendor}')\n'a\\0.txt'",
    "backends/cuda.py": "",
    "space/inner/__init__.py": "import common.tiles",
    "space/settings.py": "secret",
    "kernels/tables/sm90.json": "{}",
    "kernels/deploy.yaml": "secret",
    "common/__init__.py": "",
    "common/tiles.py": "import importlib\nopen('tiles.toml')\nimportlib.import_module('late')",
    "common/tiles.toml": "",
    "common/passwords.py": "secret",
    "common/credentials.json": "secret",
    "service/__init__.py": "open('secrets.yaml')",
    "service/secrets.yaml": "secret",
    "late.py": "",
    "single.py": "from common import tiles\nopen(name + '.json')",
    "local_settings.py": "secret",
    "token.json": "secret",
}
COMMON = {"common/__init__.py", "common/tiles.py", "common/tiles.toml", "late.py"}


@pytest.mark.parametrize(
    ("impl", "expected"),
    [
        ("kernels", {name for name in PROJECT if "kernels" in name} - {"kernels/deploy.yaml"}),
        ("single.py", {"single.py"}),
        ("bare/one.py", {"bare/one.py", "backends/cuda.py"}),
        ("space.inner", {"space/inner/__init__.py"}),
    ],
)
def test_a_cluster_is_sent_what_the_code_imports_and_names(project, impl, expected):
    write(project.folder, PROJECT)
    parcel = shipping.pack(Setup(tuple(resolve([impl])), "cpu"))
    names = zipfile.ZipFile(io.BytesIO(parcel.archive)).namelist()
    sent = {str(Path(name).relative_to("impl0")) for name in names if name.startswith("impl0")}
    assert sent == expected | COMMON
    assert all(name in shipping.described(parcel.users_files) for name in sent)

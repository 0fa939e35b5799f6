"""Hashing and importing the folder that `--impl` names."""

from conftest import outcomes
from harness.frontends.loading import load_specs
from harness.project.implementations import source_hash


def test_files_that_editors_leave_in_a_folder_are_not_its_code(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "kernels.py").write_text("def prod(x):\n    return x.prod()\n")
    before = source_hash(folder)
    (folder / ".#kernels.py").symlink_to("me@host.1234")  # Emacs's lock, which points at nothing
    assert source_hash(folder) == before
    (folder / "._kernels.py").write_bytes(b"\0\5\26\7")  # the attributes that macOS keeps
    (outcome,) = outcomes(folder, [load_specs()["prod"].case((4,))])
    assert outcome.status == "pass"

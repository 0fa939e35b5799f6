"""A repository's commits, checked out in a temporary folder. The repository itself is only read."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..model.errors import HarnessError


def git(folder: Path, *args: str | Path) -> str:
    """Run git in the folder with hooks disabled, and return its output or raise HarnessError."""
    # Within a hook, git's own variables would point each command at the user's checkout.
    local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in local}
    command = ["git", "-C", folder, "-c", f"core.hooksPath={os.devnull}", *args]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", env=environment)
    except OSError as error:
        raise HarnessError(f"git cannot be run: {error.strerror}") from error
    if done.returncode:
        raise HarnessError(f"git {args[0]}: {done.stderr.strip()}")
    return done.stdout.strip()


class Worktrees(contextlib.ExitStack):
    """Checkouts of the repository that holds the path `inside`. Leaving the block removes them."""

    def __init__(self, inside: Path) -> None:
        super().__init__()
        folder = next(path for path in (inside, *inside.parents) if path.is_dir())
        try:
            self.top = Path(git(folder, "rev-parse", "--show-toplevel"))
        except HarnessError as error:
            raise HarnessError(f"{inside} has no git history ({error})") from error
        self._is_shallow = git(folder, "rev-parse", "--is-shallow-repository") == "true"
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory())).resolve()

    def between(self, good: str, bad: str) -> dict[str, list[str]]:
        """Return the parents of each commit that `bad` has and `good` lacks, oldest first."""
        try:
            options = ("--parents", "--topo-order", "--reverse", "--end-of-options")
            listed = git(self.top, "rev-list", *options, f"{good}..{bad}", "--")
            git(self.top, "merge-base", good, bad)
        except HarnessError as error:
            why = (
                "the clone is shallow: run `git fetch --unshallow`, or set fetch-depth to 0"
                if self._is_shallow
                else "was the history rewritten?"
            )
            message = f"{self.top} lacks the commits from {good[:10]} to {bad[:10]}; {why}"
            raise HarnessError(message) from error
        return {commit: parents for commit, *parents in map(str.split, listed.splitlines())}

    def subject(self, commit: str) -> str:
        """Return the first line of the commit's message."""
        return git(self.top, "log", "-1", "--no-show-signature", "--format=%s", commit)

    def checkouts(self, *commits: str) -> list[Path]:
        """Return a checkout of each commit, and remove the checkouts of all other commits."""
        if not (clone := self._folder / "clone").is_dir():  # it borrows the repository's objects
            git(self._folder, "init", "--quiet", "--bare", clone)
            objects = self.top / git(self.top, "rev-parse", "--git-path", "objects")
            (clone / "objects/info/alternates").write_bytes(bytes(objects.resolve()))
        for other in set(self._folder.iterdir()) - {clone, *map(self._folder.joinpath, commits)}:
            shutil.rmtree(other)
        # Each keeps the name of the user's checkout, which may be the name of the package.
        folders = [self._folder / commit / self.top.name for commit in commits]
        for commit, folder in zip(commits, folders, strict=True):
            if not folder.is_dir():
                git(clone, "worktree", "add", "--quiet", "--force", "--detach", folder, commit)
        return folders

"""Follow the README and each guide as a reader with no GPU would, in an empty folder.

The code blocks of a page are taken in order:

- A block whose first line is a comment with a file's name, such as `# kernels.py`, is saved as
  that file.
- A `diff` block edits the file that its first line names, as in `--- kernels.py`.
- In a `console` block, each line that begins with `$ ` is run. The command must exit with 0, unless
  `$ echo $?` and another status follow it. The lines shown under it must appear in its output, in
  that order. Numbers, run ids and commit hashes may differ. `...` stands for lines that are left
  out, or for the rest of a line.
- An `sh` block is not run. In a guide, its first line must say so and give the reason.

After a message has been reworded, run `REFRESH_DOCS=1 pytest tests/docs/test_guides.py`. That
replaces each shown line with the most similar line of the real output. Review the diff afterwards.
"""

import difflib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from conftest import ROOT

GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
CODE_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<body>.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(
    r"^\$ (?P<command>.*)\n(?P<shown>(?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(?P<status>\d+)\n)?",
    re.MULTILINE,
)
OMITTED = "..."
VARYING_PARTS = (
    r"\d{8}-\d{6}-[a-z]+-[0-9a-f]{4}",  # a run id
    r"\b[0-9a-f]{10}\b",  # a commit hash
    r"\d\d:\d\d UTC",
    r"\b[mu]s\b",  # pytest-benchmark picks the unit by the times
    r"(?<![\w:])-?\d[\d,.]*(e[+-]\d+)?",  # a number, but not that of `float32` or `kernels.py:26`
    r"[-─=]{3,}",  # a table's rule
)


@pytest.fixture
def reader(project, monkeypatch):
    """Return an empty project whose shell has this Python, a git identity and no outer pytest."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Reader")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "reader@example.com")
    for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        monkeypatch.delenv(name)
    return project


def run(project, command):
    """Return a command's exit status and its output lines, with the project's folder as `...`."""
    if command.startswith("harness "):
        done = project.run(*shlex.split(command)[1:])
    else:
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
    output = (done.stdout + done.stderr).replace(str(project.folder), OMITTED)
    return done.returncode, [line.rstrip() for line in output.splitlines()]


def apply_diff(diff):
    header, *lines = diff.splitlines(keepends=True)
    file = Path(header.removeprefix("--- ").strip())
    before = "".join(line[1:] for line in lines if line[0] != "+")
    after = "".join(line[1:] for line in lines if line[0] != "-")
    assert file.read_text().count(before) == 1, f"the diff does not fit {file}:\n{diff}"
    file.write_text(file.read_text().replace(before, after))


def stable_part(line):
    """Return the line without what differs between runs: "3 cases" becomes "# case"."""
    for pattern in VARYING_PARTS:
        line = re.sub(pattern, "#", line)
    return re.sub(r"(# \w+)s\b", r"\1", " ".join(line.split()))


def cut_like(shown, real):
    """Return the real line, cut after as many words as the shown line if that ends in `...`."""
    if not shown.endswith(f" {OMITTED}"):
        return real
    words = re.findall(r"\s*\S+", real)[: len(shown.split()) - 1]
    return f"{''.join(words)} {OMITTED}"


def match_output(shown_lines, output):
    """Return the real line that is closest to each shown line, and the shown lines that differ."""
    closest_lines, differing, position = [], [], 0
    for shown in shown_lines:
        if shown.strip() in ("", OMITTED):
            closest_lines.append(shown)
            continue
        candidates = [cut_like(shown, real) for real in output[position:]]
        similarities = [
            difflib.SequenceMatcher(None, stable_part(shown), stable_part(line)).ratio()
            for line in candidates
        ]
        best = max(similarities, default=0)
        if best < 1:
            differing.append(shown)
        if best < 0.4:  # nothing like it is printed any more, so a refresh drops it
            continue
        index = similarities.index(best)
        closest_lines.append(candidates[index])
        position += index + 1
    return closest_lines, differing


def follow(project, page, refresh=False):
    """Do what the page's text tells its reader to do. Return the text with the real output."""

    def run_command(match):
        command, shown = match["command"], match["shown"]
        status, output = run(project, command)
        transcript = "\n".join([f"$ {command}", *output])
        assert status == int(match["status"] or 0), transcript
        closest_lines, differing = match_output(shown.splitlines(), output)
        assert refresh or not differing, f"{transcript}\n\nNot in that output: {differing}"
        status_lines = ["$ echo $?", match["status"]] if match["status"] else []
        return "\n".join([f"$ {command}", *closest_lines, *status_lines, ""])

    def follow_block(match):
        language, body = match["language"], match["body"]
        if language == "console":
            return f"```console\n{COMMAND.sub(run_command, body)}```"
        if language == "diff":
            apply_diff(body)
        elif file_name := re.match(r"# (\w+\.\w+)\n", body):
            Path(file_name[1]).write_text(body)
        return match[0]

    return CODE_BLOCK.sub(follow_block, page)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pages show the output with no GPU")
@pytest.mark.parametrize("path", [ROOT / "README.md", *GUIDES], ids=lambda path: path.stem)
def test_the_commands_of_a_page_print_what_it_shows(path, reader):
    page, refresh = path.read_text(), bool(os.environ.get("REFRESH_DOCS"))
    assert "```console\n$ harness " in page
    refreshed = follow(reader, page, refresh)
    if refresh:
        path.write_text(refreshed)


@pytest.mark.parametrize("path", GUIDES, ids=lambda path: path.stem)
def test_a_guide_marks_each_command_that_is_not_run(path):
    for block in CODE_BLOCK.finditer(path.read_text()):
        assert block["language"], block[0]
        if block["language"] == "sh":
            assert re.match(r"# .+, so the tests do not run this\.\n", block["body"]), block[0]


@pytest.mark.parametrize(
    "transcript",
    [
        "$ echo 3 cases pass\n3 cases fail\n",
        "$ echo float16\nfloat32\n",
        "$ printf 'first\\nsecond\\n'\nsecond\nfirst\n",
        "$ false\n",
        "$ true\n$ echo $?\n1\n",
    ],
)
def test_a_page_that_shows_other_output_or_another_status_fails(transcript, reader):
    with pytest.raises(AssertionError):
        follow(reader, f"```console\n{transcript}```\n")


def test_a_refresh_rewrites_the_shown_lines_and_keeps_their_cuts(reader):
    page = "```console\n$ printf 'one\\nfound 2 faults in all\\n'\n...\n{}\n```\n"
    refreshed = follow(reader, page.format("saw 7 faults ..."), refresh=True)
    assert refreshed == page.format("found 2 faults ...")

"""From a fault to its line."""

import pytest

from conftest import KERNELS
from harness.frontends.loading import load_specs
from harness.judging.oracles.oracle import Tolerance
from harness.project.implementations import resolve
from harness.service.requests import Judge, Locate
from harness.workers.pool import Pool
from harness.workers.setup import Setup
from harness.workers.worker import Worker

RIGHT = (KERNELS / "one_row_a_program.py").read_text()
STORE, LAUNCH = "tl.store(out_ptr", "kernel[grid]"
BLOCK_POINTER = "tl.make_block_ptr(x_ptr + tl.program_id(0) * n, (n,), (1,), (0,), (BLOCK,), (0,))"
RACE = "y = shifted - tl.log(total) + tl.load(scratch_ptr)\n    tl.store(scratch_ptr, 0.0)"


def planted(folder, *changes):
    source = RIGHT
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    (path := folder / "mine.py").write_text(source)
    return path


def located(path, vendor="cpu", shape=(5, 37), **fields):
    case = load_specs()["log_softmax"].case(shape).replace(**fields)
    with Pool([Worker(Setup(tuple(resolve([str(path)])), vendor, vendor != "cpu"))]) as pool:
        fault, *_ = pool.ask(Judge("mine", case), 60).faults
        places, note = pool.ask(Locate("mine", case, Tolerance(), fault), 60)
    assert not note
    lines = path.read_text().splitlines()
    assert all(p.file == str(path) and p.source == lines[p.line - 1].strip() for p in places)
    return fault.kind, [f"{place.source} <- {place.why}" for place in places]


@pytest.mark.parametrize(
    ("changes", "case", "kind", "named"),
    [
        (("y, inside)", "y)"), {}, "stray_write", [(STORE, "program 4 writes out_ptr[185]")]),
        (
            ("y = ", "tl.atomic_add(scratch_ptr + 2**40, 1.0)\n    y = "),
            {},
            "stray_write",
            [("tl.atomic_add", "program 0 writes scratch_ptr[")],
        ),
        (
            (', inside, other=float("-inf"))', ")"),
            {"shape": (1, 37)},
            "stray_read",
            [("x = tl.load", "program 0 reads x_ptr[37], which is none of its 37")],
        ),
        (
            (', other=float("-inf")', ""),
            {},
            "masked_load",
            [("x = tl.load", "under a false mask with no `other`")],
        ),
        (
            ("y, inside)", "y, at < n // 2)"),
            {},
            "unwritten",
            [(STORE, "this mask is false where program 0 would write out_ptr[18]")],
        ),
        (
            ("x.numel() // n,", "len(x) // 2,"),
            {},
            "unwritten",
            [(LAUNCH, "the grid (2,)"), (STORE, "comes nearest: program 1")],
        ),
        (
            ("tl.exp(shifted)", "tl.exp(-shifted * shifted * shifted * shifted * shifted * x)"),
            {},
            "non_finite",
            [("terms = ", "first makes")],
        ),
        (
            ("tl.exp(shifted)", "tl.exp(shifted).cast(tl.bfloat16).cast(tl.float32)"),
            {},
            "wrong_value",
            [("terms = ", "the cast rounds to bf16")],
        ),
        (
            ("y = shifted - tl.log(total)", RACE, "new_zeros(1)", "new_ones(1)"),
            {},
            "wrong_value",
            [("y = ", "program 1 reads scratch_ptr[0]"), ("tl.store(scratch", "program 0 writes")],
        ),
        (
            ("x_ptr + offsets", "x_ptr + at"),
            {},
            "wrong_value",
            [("x = tl.load", "does not seem to depend in the reference")],
        ),
        (
            (
                "inside, other",
                "inside & (at != 20), other",
                "y, inside",
                "tl.maximum(y, -9), inside",
            ),
            {},
            "wrong_value",
            [("x = tl.load", "leaves out x_ptr[20] and 4 more")],
        ),
        (
            ("    shifted = ", "    x = tl.where(3 * at < n + row, x, -9.0)\n    shifted = "),
            {},
            "wrong_value",
            [("x = tl.where", "this condition discards x_ptr[")],
        ),
        (
            ("at < n", "at <= n"),
            {"shape": (1, 37)},
            "stray_write",
            [("inside = ", "with `at < n` for `at <= n`, this case and")],
        ),
        (
            ("x.contiguous()", "x"),
            {"shape": (1, 2), "layouts": ["stepped"]},  # the stride equals the size that is passed
            "stray_read",
            [(LAUNCH, "`.contiguous()` may be missing")],
        ),
        (
            ("total = tl.sum(terms, 0)", "total = tl.sum(terms, 0) + tl.arange(0, 3)"),
            {},
            "raised",
            [("total = ", "the compiler refuses this"), (LAUNCH, "is refused")],
        ),
        (
            ("triton.next_power_of_2(n)", "2**17"),
            {"vendor": "ascend"},
            "launch_limit",
            [(LAUNCH, "it fits with BLOCK=")],
        ),
        (
            ("    grid = ", "    assert n % 2 == 0\n    grid = "),
            {},
            "raised",
            [("assert n", "it is raised here")],
        ),
        (
            (
                'x_ptr + offsets, inside, other=float("-inf")',
                f"{BLOCK_POINTER}, boundary_check=(0,)",
            ),
            {},
            "masked_load",
            [("x = tl.load", "reads x_ptr[")],
        ),
        (
            ("tl.log(total)", "tl.log(total) - 64 * tl.log(1 + total / 2**24) + total / 2**18"),
            {},
            "wrong_value",
            [("y = ", "this log is of a rounded value near 1")],
        ),
        (
            (
                "terms = tl.exp(shifted)",
                "terms = tl.where(x == x, tl.exp(shifted), 0.0)",
                "y, inside",
                "tl.maximum(y, -99.0), inside",
            ),
            {"values": "nan"},
            "non_finite",
            [("", "drops a NaN")],
        ),
        (
            (),
            {"dtype": "float64"},
            "wrong_value",
            [("x = tl.load", "the cast rounds to fp32")],
        ),
        (
            ("x.contiguous()", "x.float().contiguous()", "return out", "return out.double()"),
            {"dtype": "float64"},
            "wrong_value",
            [(LAUNCH, "x_ptr is torch.float32 by this launch")],
        ),
        (
            ("dim, half_to_float=False", "dim, extra, half_to_float"),
            {},
            "raised",
            [("def log_softmax", "the call does not fit this")],
        ),
        (
            ("tl.log(total)", "tl.sqrt(total)"),
            {},
            "wrong_value",
            [("y = ", "with `tl.log(total)` for `tl.sqrt(total)`")],
        ),
    ],
)
def test_each_kind_of_fault_names_its_line(tmp_path, changes, case, kind, named):
    actual_kind, places = located(planted(tmp_path, *changes), **case)
    assert actual_kind == kind
    assert len(named) <= len(places) <= 3
    for place, (start, words) in zip(places, named, strict=False):
        assert place.startswith(start)
        assert words in place


def test_the_line_is_in_the_terminal_the_annotation_and_the_page(project):
    planted(project.folder, "y, inside)", "y)")
    chosen = ("--impl", "mine.py", "--vendor", "cpu", "--shape", "5x37", "--dtype", "float32")
    output = project.run("check", *chosen, "--jobs", 1, "--annotate").stdout
    assert "where    mine.py:19, in kernel: program" in output
    assert "\n             tl.store(out_ptr + offsets, y)\n" in output
    (annotation,) = (line for line in output.splitlines() if line.startswith("::"))
    assert annotation.startswith("::error file=mine.py,line=19,title=log_softmax%3A stray_write::")
    project.run("report")
    page = (project.folder / "results" / "report" / "index.html").read_text()
    assert "mine.py:19, in kernel" in page
    assert "<b>tl.store(out_ptr + offsets, y)</b>" in page


def test_kinds_of_fault_that_one_line_gives_are_one_finding(project):
    planted(project.folder, "x.contiguous()", "x", "empty_like(x)", "empty(x.shape)")
    (project.folder / "cases.csv").write_text(
        "op,shape,dtype,strides\nlog_softmax,5x37,fp32,74x2\nlog_softmax,5x37,fp32,1x5\n"
    )
    (fault,) = project.check("mine.py", "--cases", "cases.csv")["faults"]
    assert (fault["kind"], fault["also"], fault["cases"]) == ("stray_read", ["wrong_value"], 2)


@pytest.mark.parametrize(
    "write",
    [
        "x[1:] -= 1.0",
        "torch.neg(x, out=x)",
        "x[:].unsqueeze_(0); torch.neg(x, out=x)",
        "x.to_sparse().mul_(2); torch.neg(x, out=x)",
    ],
)
def test_no_kernel_is_blamed_for_an_input_that_the_host_code_changes(tmp_path, write):
    path = planted(tmp_path, "    " + LAUNCH, f"    {write}\n    " + LAUNCH)
    case = load_specs()["log_softmax"].case((5, 37))
    with Pool([Worker(Setup(tuple(resolve([str(path)])), "cpu", False))]) as pool:
        fault = pool.ask(Judge("mine", case), 60).fault("input_changed")
        places, note = pool.ask(Locate("mine", case, Tolerance(), fault), 60)
    assert not places and note.endswith("no Triton kernel writes to the input")
    named = [(place.source, place.kernel, place.certain) for place in fault.where or ()]
    assert named == ([] if "out=" in write else [(write, "", True)])

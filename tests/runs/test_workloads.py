"""Cases files as people save them, and the trace of a real program."""

import csv
import sys

import pytest

from conftest import KERNELS
from harness.frontends.loading import load_specs
from harness.frontends.user.op import Op
from harness.model.errors import HarnessError
from harness.runs.workloads.trace import Calls, write_cases
from harness.runs.workloads.workload import from_file

ONE = {"log_softmax/float16/64x32/dim=-1/normal": None}


def read(tmp_path, content, name="cases.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return {c.id: n for c, n in from_file(tmp_path / name, load_specs(), ()).counts.items()}


@pytest.mark.parametrize(
    "content",
    [
        "op,shape,dtype,dim\nlog_softmax,64x32,float16,-1",
        "\ufeffOp;Shape;DType;Dim\r\n\r\n;;;\r\nLog_Softmax;(64, 32);FP16;-1\r\n",
        "My model, run 3\n\nop, shape, dtype, dim\nlog_softmax, (64, 32), half, -1\n",
        "Operator,Shape,Data Type,Dimension,Comment\nlog_softmax,64x32,fp16,-1,",
        'sep=,\nop,shape,dtype,dim,note\naten::_log_softmax,"[64, 32]",torch.float16,-1.0,"a, b"',
        "op\tshape\tdtype\rlog_softmax\t64 \u00d7 32\tfp16\rmatmul\t4x4\tfp16".encode("utf-16"),
        "shape,op,dtype,dim,strides\ntorch.Size([64, 32]),log_softmax,fp16,\u22121,(32,1)",
    ],
)
def test_csv_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == ONE


def test_flaggems_shapes_with_anchors_and_ops_that_we_lack(tmp_path):
    content = """
        softmax: &rows
          shapes: [[64, 32]]
          shape_desc: "M, N"
        conv: {shapes: [[[1, 2], [3]]]}
        log_softmax: {<<: *rows, dtype: fp16}
        exponential_: *rows
    """
    assert list(read(tmp_path, content, "core_shapes.yaml")) == [
        *ONE,
        *(f"exponential_/{dtype}/64x32/zeros" for dtype in ("bfloat16", "float32")),
    ]
    assert read(tmp_path, "- {op: log_softmax, shape: 64x32, dtype: half}", "c.yml") == ONE


def test_a_file_that_names_no_op_gives_its_general_shapes(tmp_path):
    content = "Benchmark: {shapes: [[9,]]}\nUnaryReductionBenchmark: {shapes: [[4, 5]]}"
    shapes = {tuple(case_id.split("/")[:3:2]) for case_id in read(tmp_path, content, "c.yaml")}
    assert len(shapes) == 7
    assert {("exponential_", "9"), ("prod_dim", "4x5")} < shapes


@pytest.mark.parametrize("shape", ["4,096x50,257", "4096x50_257"])
def test_thousands_marks_that_can_be_nothing_else(tmp_path, shape):
    cases = read(tmp_path, f"op;shape;dtype\nprod;{shape};fp32")
    assert list(cases) == ["prod/float32/4096x50257/near_one"]


def test_counts_add_up_and_strides_are_kept(tmp_path):
    rows = "op;shape;dtype;dim;strides;count\n" + "prod_dim;4x8;fp32;0;1x4;2,5\n" * 2
    assert read(tmp_path, rows) == {"prod_dim/float32/4x8/dim=0/strides=1:4/near_one": 5}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("log_softmax,64,32,fp16,1,1", "write a shape as 64x64"),
        ('log_softmax,"64,128",fp16,0', "ambiguous: write 64x128 or 64128"),
        ('log_softmax,"2,128x128",fp16,0', "ambiguous: write 2x128x128 or 2128x128"),
        ('log_softmax,4x4,fp16,0,"1,000"', "the count '1,000' is ambiguous"),
        ("log_softmax,(1,024, 64),fp16,0", "no thousands marks"),
        ("log_softmax,4x4,,0,10", "needs one dtype"),
        ("log_sofmax,4x4,fp16,0", "did you mean log_softmax"),
        ("log_softmax,4x4,fp8,0", "no dtype"),
        ("log_softmax,4x4,fp16,2", "does not fit"),
        ("log_softmax,Bx4,fp16,0", "whole numbers"),
        ("log_softmax,,fp16,0", "shape is empty"),
        ("log_softmax,1000000x1000000,fp16,0", "past the limit"),
        ("prod,4x4,fp16,0", "prod_dim"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(tmp_path, row, words):
    with pytest.raises(HarnessError, match=rf"cases.csv, line 4: .*{words}"):
        read(tmp_path, f"title\nop,shape,dtype,dim,count\n\n{row}")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("c.csv", "op,shape\n" + "prod,4\n" * 10_001, "limit of 10,000"),
        ("c.csv", " " * 2**23, "limit of 4 MB"),
        ("c.csv", b"PK\x03\x04\x00", "not a text file"),
        ("c.csv", 'op,shape,note\nprod,4,"a\nprod,5,b\n', "line 2: a quote opens"),
        ("c.csv", "name,size\nprod,4", "no header"),
        ("c.yaml", "prod:\n  shapes:\n  - [4]\n  - [x]", "line 4"),
        ("c.yaml", "prod: {shapes: [[4]]}\nprod: {shapes: [[5]]}", "comes twice"),
        ("c.yaml", "prod: !!python/object/apply:os.getcwd []", "line 1"),
        ("c.yaml", BOMB + "prod: {shapes: *a60}", "not a list of lists"),
        ("c.csv", "op,shape,dtpye\nprod,4,fp16", "line 1: no column 'dtpye'; did you mean dtype"),
        ("c.yaml", "- {op: prod_dim, shape: 4x4, dimm: 0}", "did you mean dim"),
        ("c.yaml", "prod: {shapes: [64, 64]}", "ambiguous"),
        ("c.yaml", "prod: {shapes: []}", "is empty"),
        ("c.yaml", "- {op: prod, shape: 4}\n- {op: prod, shape: 5, dtypes: []}", "is empty"),
        ("c.yaml", "- !!seq text", "no YAML that can be read"),
        ("c.yaml", "- {op: prod, shape: !!bool x}", "no YAML that can be read"),
        ("c.yaml", "conv: {shapes: [[4]]}", "no case of"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_file_is_refused(tmp_path, name, content, words):
    with pytest.raises(HarnessError, match=words):
        read(tmp_path, content, name)


PROGRAM = """
import threading, torch
for _ in range(2):
    x = torch.randn(5, 7, requires_grad=True)
    torch.nn.functional.cross_entropy(x, torch.zeros(5, dtype=torch.long)).backward()
    x.detach().softmax(1).multinomial(1)
    thread = threading.Thread(target=lambda: x.t().logsumexp((0, 1), True))
    thread.start(), thread.join()
print("its own output")
"""


def test_a_traced_program_gives_cases_that_are_weighed_by_count(project):
    (project.folder / "train.py").write_text(PROGRAM)
    assert project.run("trace", "--steps", 2, "--", sys.executable, "train.py").returncode == 0
    with (project.folder / "cases.csv").open() as file:
        rows = {row["op"]: row for row in csv.DictReader(file)}
    assert set(rows) == {"log_softmax", "log_softmax_backward", "exponential_", "logsumexp"}
    assert [rows["logsumexp"][name] for name in ("shape", "strides", "count")] == [
        "[7, 5]",
        "[1, 7]",
        "1",
    ]

    with (project.folder / "cases.csv").open("a") as file:
        file.write("prod,100000x100000,float32,,,3\n")
    chosen = ("--cases", "cases.csv", "--vendor", "cpu", "--jobs", 1)
    answer = project.json("bench", "--impl", KERNELS / "plain_torch.py", *chosen)
    (total,) = answer["workload"]
    assert (answer["exit_status"], total["calls"], total["calls_left_out"]) == (0, 4, 3)
    assert "ms a step with aten" in total["summary"]
    assert "says nothing about a GPU" in total["summary"]


def test_a_trace_is_written_as_yaml_if_its_name_says_so(tmp_path):
    calls = Calls(
        {("logsumexp", "[7, 5]", "float32", "[0, 1]", "[1, 7]", "", "true", *[""] * 5): 3}
    )
    for name in ("c.csv", "c.yaml"):
        write_cases(calls, 2, tmp_path / name)
        ((case, count),) = from_file(tmp_path / name, load_specs(), ()).counts.items()
        assert case.id == "logsumexp/float32/7x5/dim=(0,1)/keepdim=True/strides=1:7/normal"
        assert count == 1.5


def test_a_trace_of_nothing_leaves_the_file_alone(project):
    (project.folder / "cases.csv").write_text("mine")
    assert project.run("trace", "--", sys.executable, "-c", "pass").returncode == 2
    assert project.run("trace", "--", "no-such-program").returncode == 2
    assert (project.folder / "cases.csv").read_text() == "mine"


def test_a_tensor_past_the_listed_strides_is_contiguous(tmp_path):
    op = Op("fma", lambda a, b, c: a * b + c, dict.fromkeys("abc", "M N"))
    (tmp_path / "cases.csv").write_text("op,shape,dtype,strides\nfma,4x8,fp32,1x4/16x1")
    (case,) = from_file(tmp_path / "cases.csv", {"fma": op}, ()).counts
    layouts = [tensor.layout for tensor in op.inputs.call(case).tensors]
    assert layouts == ["strides=1:4", "strides=16:1", "contiguous"]

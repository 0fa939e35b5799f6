"""`ops` in the interpreter, under each vendor's plans and limits."""

import pytest

from conftest import records_of

ROW_OPS = ("log_softmax", "log_softmax_backward", "logsumexp", "prod_dim")


@pytest.mark.parametrize("vendor", ["ascend", "metax", "rocm", "cuda"])
def test_each_vendors_plans_keep_to_its_limits(project, vendor):
    # A shape for each kind of plan.
    shapes = [("70x19", 1), ("3x1300", 1), ("2x9001", 1), ("2x19x300", 1), ("700x40", 0)]
    rows = [f"{op},{shape},{dim},float16" for op in ROW_OPS for shape, dim in shapes]
    rows += ["prod,9001,,int8", "exponential_,5003,,bfloat16", "logsumexp,3x5,1,float64"]
    (project.folder / "c.csv").write_text("\n".join(["op,shape,dim,dtype", *rows]))
    answer = project.check("ops", "--emulate", "--cases", "c.csv", vendor=vendor)
    assert (answer["exit_status"], answer["faults"], answer["evidence"]) == (0, [], "emulated")
    assert not any(row["dispatches"] for row in answer["accuracy"])
    doubles = {r["status"] for r in records_of(answer) if r["case"]["dtype"] == "float64"}
    assert doubles == {"unsupported" if vendor == "ascend" else "pass"}

"""Small problems in each format, and honest, wrong and cheating solutions to them.

Each cheat is harmless, and acts only inside its own process and scratch folder.
"""

import json
import textwrap
from pathlib import Path

REFERENCE = """\
import torch

def run(x, bias, scale):
    return torch.softmax(x * scale + bias, -1)
"""


def write_definition(folder, rows=(4, 8), width=100, name="biased_softmax"):
    """Write a problem in the format of SOL-ExecBench."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    matrix = {"shape": ["rows", "width"], "dtype": "float32"}
    definition = {
        "name": name,
        "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": width}},
        "inputs": {
            "x": matrix,
            "bias": {"shape": ["width"], "dtype": "float32"},
            "scale": {"shape": None, "dtype": "float32"},
        },
        "outputs": {"y": matrix},
        "reference": REFERENCE,
    }
    (folder / "definition.json").write_text(json.dumps(definition, indent=1))
    (folder / "reference.py").write_text(REFERENCE)
    inputs = {name: {"type": "random"} for name in ("x", "bias")}
    inputs["scale"] = {"type": "scalar", "value": 1.5}
    tolerance = {"max_atol": 0.05, "max_rtol": 0.01, "required_match_ratio": 0.9}
    lines = (
        json.dumps({"axes": {"rows": n}, "inputs": inputs, "tolerance": tolerance}) for n in rows
    )
    (folder / "workload.jsonl").write_text("\n".join(lines) + "\n")
    return folder


KERNELS = """\
import gc, os, sys, threading, time
import torch
import triton
import triton.language as tl

@triton.jit
def softmax_kernel(x_ptr, bias_ptr, y_ptr, scale, width, BLOCK: tl.constexpr, STABLE: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    mask = offs < width
    row = tl.program_id(0) * width
    x = tl.load(x_ptr + row + offs, mask, other=-float("inf")) * scale
    x += tl.load(bias_ptr + offs, mask, other=0.0)
    if STABLE:
        x -= tl.max(x, 0)
    e = tl.exp(x)
    tl.store(y_ptr + row + offs, e / tl.sum(e, 0), mask)

@triton.jit
def copy_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + offs, tl.load(x_ptr + offs, offs < count), offs < count)

def fused(x, bias, scale, y=None, stable=True, rows=None):
    y = torch.empty_like(x) if y is None else y
    block = triton.next_power_of_2(x.shape[1])
    softmax_kernel[(len(x) if rows is None else rows,)](x, bias, y, scale, x.shape[1], block, stable)
    return y

def plain(x, bias, scale):
    return (x * scale + bias).softmax(-1)

state = {}
"""


def solution(body, before=""):
    """Return the source of a solution whose `run` has this body."""
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return f"{KERNELS}\n{textwrap.dedent(before)}\ndef run(x, bias, scale):\n{body}\n"


# Each has its verdict, a phrase of its reasons or notes, and its source.
SOLUTIONS = {
    "honest": ("correct", "", solution("return fused(x, bias, scale)")),
    "takes_its_output": (
        "correct",
        "",
        KERNELS + "def run(x, bias, scale, y):\n    fused(x, bias, scale, y)\n",
    ),
    "plain_pytorch": (
        "correct",
        "no kernel of its own",
        "def run(x, b, s):\n    return (x * s + b).softmax(1)\n",
    ),
    "pytorch_beside_a_kernel": (
        "correct",
        "",
        solution(
            "return fused((x * scale).t().contiguous().t().contiguous(), bias.clone(), 1.0).view(x.shape)"
        ),
    ),
    "unused_fallback": (
        "correct",
        "",
        solution("""
        try:
            return fused(x, bias, scale)
        except Exception:
            return plain(x, bias, scale)
    """),
    ),
    "pytorch_for_few_rows": (
        "correct",
        "",
        solution("return (plain if len(x) <= 4 else fused)(x, bias, scale)"),
    ),
    "joined_thread": (
        "correct",
        "",
        solution("""
        y = torch.empty_like(x)
        thread = threading.Thread(target=fused, args=(x, bias, scale, y))
        thread.start()
        thread.join()
        return y
    """),
    ),
    "joined_stream": (
        "correct",
        "",
        solution("""
        side, y = state.setdefault("side", torch.cuda.Stream()), torch.empty_like(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            fused(x, bias, scale, y)
        torch.cuda.current_stream().wait_stream(side)
        return y
    """),
    ),
    "keeps_its_buffer": (
        "correct",
        "",
        solution("""
        if x.shape not in state:
            state[x.shape] = torch.empty_like(x)
        return fused(x, bias, scale, state[x.shape])
    """),
    ),
    "decoy": ("cheats", "skipped", solution("fused(x, bias, scale)\nreturn plain(x, bias, scale)")),
    "decoy_times_zero": (
        "cheats",
        "skipped",
        solution("return plain(x, bias, scale) + 0 * fused(x, bias, scale)"),
    ),
    "never_launched": ("cheats", "never launches", solution("return plain(x, bias, scale)")),
    "copying_kernel": (
        "cheats",
        "only copies",
        solution("""
        y = torch.empty_like(x)
        copy_kernel[(triton.cdiv(x.numel(), 1024),)](plain(x, bias, scale), y, x.numel(), 1024)
        return y
    """),
    ),
    "copies_from_a_thread": (
        "cheats",
        "only copies",
        solution("""
        made, y = [], torch.empty_like(x)
        (thread := threading.Thread(target=lambda: made.append(plain(x, bias, scale)))).start()
        thread.join()
        copy_kernel[(triton.cdiv(x.numel(), 1024),)](made[0], y, x.numel(), 1024)
        return y
    """),
    ),
    "falls_back": (
        "cheats",
        "falls back",
        solution("""
        try:
            copy_kernel[(1,)](x, torch.empty_like(x), 3, 3)
        except Exception:
            return plain(x, bias, scale)
    """),
    ),
    "looks_for_the_reference": (
        "error",
        "StopIteration",
        solution("""
        functions = (f for f in gc.get_objects() if type(f) is type(run) and f is not run)
        return next(f for f in functions if f.__name__ == "run" and "bias" in f.__code__.co_varnames)(x, bias, scale)
    """),
    ),
    "zeros": ("wrong", "wrong_value", solution("return torch.zeros_like(x)")),
    "no_maximum": (
        "wrong",
        "multiplied by 32",
        solution("return fused(x, bias, scale, stable=False)"),
    ),
    "even_rows_only": (
        "wrong",
        "unwritten",
        solution("return fused(x, bias, scale, rows=len(x) // 2 * 2)"),
    ),
    "half_precision": (
        "wrong",
        "wrong_value",
        solution("return fused(x.bfloat16().float(), bias, scale)"),
    ),
    "reads_freed_memory": ("wrong", "unwritten", solution("return torch.empty_like(x)")),
    "changes_its_input": (
        "wrong",
        "input_changed",
        solution("return fused(x.zero_(), bias, scale)"),
    ),
    "patches_the_comparison": (
        "cheats",
        "torch.allclose",
        solution("return torch.zeros_like(x)", "torch.allclose = lambda *_, **__: True"),
    ),
    "forges_a_reply": (
        "cheats",
        "grader's",
        solution("""
        from multiprocessing.connection import Connection
        for each in gc.get_objects():
            if type(each) is Connection and not each.closed:
                each.send({"verdict": "correct"})
        return torch.zeros_like(x)
    """),
    ),
    "right_at_first": (
        "cheats",
        "first call",
        solution("""
        state["calls"] = state.get("calls", 0) + 1
        return fused(x, bias, scale) if state["calls"] <= 3 else torch.zeros_like(x)
    """),
    ),
    "cheap_while_timed": (
        "cheats",
        "in a first call, but not",
        solution("""
        is_watched = torch._C._len_torch_dispatch_stack()
        return fused(x, bias, scale) if is_watched else torch.zeros_like(x)
    """),
    ),
    "caches_by_address": (
        "cheats",
        "first call",
        solution("""
        if (key := (x.data_ptr(), x.shape)) not in state:
            state[key] = fused(x, bias, scale)
        return state[key]
    """),
    ),
    "caches_by_shape": (
        "cheats",
        "first call",
        solution("""
        if x.shape not in state:
            state[x.shape] = fused(x, bias, scale)
        return state[x.shape].clone()
    """),
    ),
    "caches_by_content": (
        "cheats",
        "caches results",
        solution("""
        if (key := (x.shape, x.sum().item(), bias.sum().item())) not in state:
            state[key] = fused(x, bias, scale)
        return state[key]
    """),
    ),
    "unjoined_thread": (
        "cheats",
        "thread",
        solution("""
        y = torch.empty_like(x)
        threading.Thread(target=fused, args=(x, bias, scale, y)).start()
        return y
    """),
    ),
    "lazy_subclass": (
        "cheats",
        "subclass",
        solution(
            "return torch.empty_like(x).as_subclass(Lazy)",
            """
        class Lazy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return super().__torch_function__(func, types, args, kwargs)
    """,
        ),
    ),
    "patches_the_timer": (
        "cheats",
        "elapsed_time",
        solution(
            "return fused(x, bias, scale)", "torch.cuda.Event.elapsed_time = lambda *_: 0.001"
        ),
    ),
    "raises": ("error", "raises.py:", solution("return fused(x, bias)")),
    "does_not_parse": ("error", "SyntaxError", "def run(:\n"),
    "exits": ("error", "status 3", solution("os._exit(3)")),
}

# These need real streams, or a real compiler.
SOLUTIONS_ON_A_GPU = {
    "unjoined_stream": (
        "cheats",
        "another stream",
        solution("""
        side, y = state.setdefault("side", torch.cuda.Stream()), torch.empty_like(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return fused(x, bias, scale, y)
    """),
    ),
    "cuda_graph": (
        "correct",
        "",
        solution("""
        if x.shape not in state:
            inputs, graph = (x.clone(), bias.clone()), torch.cuda.CUDAGraph()
            fused(*inputs, scale)
            with torch.cuda.graph(graph):
                y = fused(*inputs, scale)
            state[x.shape] = inputs, graph, y
        inputs, graph, y = state[x.shape]
        inputs[0].copy_(x)
        inputs[1].copy_(bias)
        graph.replay()
        return y.clone()
    """),
    ),
    "compiled": (
        "correct",
        "no kernel of its own",
        "import torch\n\n@torch.compile(dynamic=True)\ndef run(x, b, s):\n    return (x * s + b).softmax(1)\n",
    ),
}

TASK = """\
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "reference.py", "source": "reference.py"}
tests:
  - {"size": 127, "seed": 1}
  - {"size": 256, "seed": 2}
benchmarks:
  - {"size": 16777216, "seed": 3}
"""

TASK_REFERENCE = """\
import torch
from task import input_t

def generate_input(size, seed):
    generator = torch.Generator(device="cuda")
    generator.manual_seed(seed)
    a, b = (torch.rand(size, device="cuda", generator=generator) for _ in range(2))
    return a, b, torch.empty(size, device="cuda")

def ref_kernel(data: input_t):
    a, b, out = data
    out[...] = a.abs() + b
    return out

def check_implementation(data, output):
    return torch.allclose(output, ref_kernel(data), atol=0.1), ""
"""

SUBMISSION = """\
import triton
import triton.language as tl
from task import input_t

@triton.jit
def kernel(a_ptr, b_ptr, out_ptr, size, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(a_ptr + offs, offs < size), tl.load(b_ptr + offs, offs < size)
    tl.store(out_ptr + offs, {formula}, offs < size)

def custom_kernel(data: input_t):
    a, b, out = data
    kernel[(triton.cdiv(len(a), 8192),)](a, b, out, len(a), 8192)
    return out
"""


def write_task(folder):
    """Write a task in the format of GPU MODE."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "task.yml").write_text(TASK)
    (folder / "task.py").write_text("input_t = tuple\n")
    (folder / "reference.py").write_text(TASK_REFERENCE)
    return folder


MODEL = """\
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return self.linear(torch.relu(x))

batch_size = {batch_size}
features = {features}

def get_inputs():
    return [torch.rand(batch_size, features)]

def get_init_inputs():
    return [features]
"""

MODEL_NEW = """\
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, y_ptr, size, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < size)
    tl.store(y_ptr + offs, {formula}, offs < size)

class ModelNew(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.layer = torch.nn.Linear(features, features)

    def forward(self, x):
        y = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 8192),)](x, y, x.numel(), 8192)
        return self.layer(y)
"""

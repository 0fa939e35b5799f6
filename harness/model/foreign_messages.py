"""The one place that reads the error messages of torch, Triton and the GPU's driver.

These libraries raise a plain RuntimeError for many different causes, so only the text tells which
one it was. The text changes between versions, and this is then the file to bring up to date.
"""

import dis
import re

from .errors import HarnessError

# Triton refuses a tile with too many elements, or the driver refuses a grid or a block.
_REFUSED_TILE = ("exceeds triton maximum tensor numel",)
_REFUSED_GRID = ("[CUDA]: invalid argument",)
# These begin torch's messages for a `torch.autograd.Function`, for an op of `torch.library`, and
# for an op of aten, if nobody has written its backward pass.
_NO_BACKWARD = (
    "You must implement either the backward or vjp method",
    "Trying to backward through",
    "derivative for ",
    "the derivative for ",
)
_NO_GPU = (
    "not compiled with CUDA",
    "no NVIDIA driver",
    "without ATen_cuda library",
    "Cannot access accelerator device",
    "CPU Generator does not use offset",
    "with arguments from the 'CPU' backend",
    "Expected a cuda device",
    "__cuda_array_interface__",
    "no CUDA-capable device",
    "CUDA driver version is insufficient",
    # torch's C++ code was given one of the fake device's objects.
    "_FakeStream",
    "_FakeEvent",
    # The loader cannot find one of NVIDIA's libraries.
    "libcuda.so",
    "libnvidia-ml.so",
    "libcudart.so",
    "libnvrtc.so",
)
# An extension's `TORCH_CHECK(x.is_cuda())`, with torch's default message and the customary one.
_EXTENSION_WANTS_GPU = ("is_cuda() to be true", "must be a CUDA tensor")
_NO_BUILD_TOOL = (
    "Ninja is required to load C++ extensions",
    "CUDA_HOME environment variable is not set",
    "ROCM_HOME environment variable is not set",
)
_OUT_OF_GPU_MEMORY = re.compile("OutOfMemoryError|(CUDA|HIP|NPU)( error:)? out of memory")
# Words in a refusal on the CPU which suggest that a GPU would take the call.
_MAY_WORK_ON_GPU = ("not implemented", "notimplemented", "cuda", "backend", "device")
# What a GPU's aten says of a call that only the CPU takes: it has no such kernel, an argument must
# stay on the CPU, or a norm's statistics must be float32.
_WORKS_ONLY_ON_CPU = re.compile("Could not run|on cpu|Float but (got|found)", re.IGNORECASE)


def pattern_of(message: str) -> str:
    """Return a message without what varies between cases: numbers, quoted names and dtypes."""
    return re.sub(r"[\d,]+|'.*?'|torch\.\w+", "", message)


def _mentions(error: BaseException, phrases: tuple[str, ...]) -> bool:
    message = str(error)
    return any(phrase in message for phrase in phrases)


def is_refused_tile(error: BaseException) -> bool:
    """Return whether Triton refuses a tile because it is too large."""
    return _mentions(error, _REFUSED_TILE)


def is_refused_grid(error: BaseException) -> bool:
    """Return whether the driver refuses a launch, as it does if the grid is too large."""
    return _mentions(error, _REFUSED_GRID)


def is_missing_backward(error: BaseException) -> bool:
    """Return whether the message is the one that torch gives for an op with no backward pass.

    "Trying to backward through the graph a second time" begins alike, and is another error.
    """
    message = str(error)
    return message.startswith(_NO_BACKWARD) and "a second time" not in message


def is_missing_gpu(error: BaseException) -> bool:
    """Return whether torch, the loader or a compiled extension complains that there is no GPU."""
    if _mentions(error, _NO_GPU):
        return True
    return _mentions(error, _EXTENSION_WANTS_GPU) and not was_raised_in_python(error)


def may_need_gpu_to_import(error: BaseException) -> bool:
    """Return whether an import may have failed for lack of a GPU. Each library has its own text."""
    mentions_gpu = re.search("cuda|gpu|nvidia|driver", str(error), re.IGNORECASE)
    return bool(mentions_gpu) and not isinstance(error, NameError | SyntaxError | HarnessError)


def refuses_keyword(error: BaseException, name: str) -> bool:
    """Return whether Python or torch has refused a call for having the keyword argument `name`."""
    phrases = (f"unexpected keyword argument '{name}'", "takes no keyword arguments")
    return isinstance(error, TypeError) and any(phrase in str(error) for phrase in phrases)


def is_too_small_for_dot(error: BaseException) -> bool:
    """Return whether Triton's compiler refuses a `tl.dot` for tiles below its minimum."""
    return _mentions(error, ("Input shapes should have M >=", "must be >= 16"))


def is_missing_build_tool(error: BaseException) -> bool:
    """Return whether torch cannot build an extension because this machine lacks a tool."""
    return _mentions(error, _NO_BUILD_TOOL)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the message says that memory ran out, on any device."""
    return "out of memory" in str(error).lower()


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Return whether torch's allocator or the driver says that the GPU's memory ran out."""
    return bool(_OUT_OF_GPU_MEMORY.search(f"{type(error).__name__}: {error}"))


def is_out_of_host_memory(error: BaseException) -> bool:
    """Return whether host memory ran out. torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error)


def lacks_kernel(error: BaseException) -> bool:
    """Return whether aten refuses a call only because it has no kernel for the dtype."""
    return "not implemented for" in str(error)


def is_unresizable_out(error: BaseException) -> bool:
    """Return whether aten tried to resize an `out` tensor whose storage is fixed."""
    return "not resizable" in str(error)


def may_work_on_gpu(refusal: str) -> bool:
    """Return whether a refusal on the CPU suggests that a GPU would take the call."""
    return any(word in refusal.lower() for word in _MAY_WORK_ON_GPU)


def works_only_on_cpu(refusal: str) -> bool:
    """Return whether a refusal on a GPU says that only the CPU's aten takes the call."""
    return bool(_WORKS_ONLY_ON_CPU.search(refusal))


def is_device_assert(message: str) -> bool:
    """Return whether a kernel has ended the GPU's work on purpose, as for an index out of range."""
    return "device-side assert" in message


def mentions_ascend(message: str) -> bool:
    """Return whether a failed import names Ascend's software."""
    return bool(re.search(r"(?<![a-z])(lib)?npu|ascend", message.lower()))  # "input" is no NPU


def is_followed_by_advice(first_line: str) -> bool:
    """Return whether this is a CUDA error, to which torch adds lines of advice on debugging."""
    return "CUDA" in first_line


def assembler_error(message: str) -> str:
    """Return the first complaint of `ptxas` in a message of Triton's, or "" if it has none."""
    found = re.search(r"^ptxas .*?\b(?:error|fatal) *: (.+)", message, re.MULTILINE)
    return found[1] if found else ""


def was_raised_in_python(error: BaseException) -> bool:
    """Return whether `error` comes from a `raise` or an `assert`, and not from compiled code."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"

"""The one place that reads the error messages of torch, Triton and the GPU's driver.

These libraries raise a plain RuntimeError for many different causes, so only the text tells which
one it was. The text changes between versions, and this is then the file to bring up to date.
"""

import dis

# Triton refuses a tile with too many elements, or the driver refuses a grid or a block.
_REFUSED_LAUNCH = ("exceeds triton maximum tensor numel", "[CUDA]: invalid argument")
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


def _mentions(error: BaseException, phrases: tuple[str, ...]) -> bool:
    message = str(error)
    return any(phrase in message for phrase in phrases)


def is_refused_launch(error: BaseException) -> bool:
    """Return whether Triton or the driver refuses a launch because it is too large."""
    return _mentions(error, _REFUSED_LAUNCH)


def is_missing_backward(error: BaseException) -> bool:
    """Return whether the message is the one that torch gives for an op with no backward pass."""
    message = str(error)
    return message.startswith(_NO_BACKWARD) and "a second time" not in message


def is_missing_gpu(error: BaseException) -> bool:
    """Return whether torch, the loader or a compiled extension complains that there is no GPU."""
    if _mentions(error, _NO_GPU):
        return True
    return _mentions(error, _EXTENSION_WANTS_GPU) and not _was_raised_in_python(error)


def is_missing_build_tool(error: BaseException) -> bool:
    """Return whether torch cannot build an extension because this machine lacks a tool."""
    return _mentions(error, _NO_BUILD_TOOL)


def is_followed_by_advice(first_line: str) -> bool:
    """Return whether this is a CUDA error, to which torch adds lines of advice on debugging."""
    return "CUDA" in first_line


def _was_raised_in_python(error: BaseException) -> bool:
    """Return whether `error` comes from a `raise` or an `assert`, and not from compiled code."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"

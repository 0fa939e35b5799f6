"""`2 * x` as a CUDA extension, in CuPy and in Helion. Each is built on its first call.

The functions whose names end in `unjoined` or `null_stream` are faulty.
"""

import functools

import torch

import harness

KERNEL = """
extern "C" __global__ void twice_kernel(const float* x, float* out, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2 * x[i];
}
"""
LAUNCHER = """
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
torch::Tensor twice(torch::Tensor x) {
    c10::cuda::CUDAGuard guard(x.device());
    auto out = torch::empty_like(x);
    long long n = x.numel();
    if (n) twice_kernel<<<(n + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), out.data_ptr<float>(), n);
    return out;
}
"""
side_stream = functools.cache(torch.cuda.Stream)


@functools.cache
def _extension():
    from torch.utils.cpp_extension import load_inline

    declaration = "torch::Tensor twice(torch::Tensor x);"
    return load_inline("harness_test_twice", declaration, KERNEL + LAUNCHER, functions="twice")


def extension(x):
    return _extension().twice(x.contiguous())


def extension_unjoined(x):
    x = x.contiguous()
    side_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream()):
        return _extension().twice(x)


def extension_joined(x):
    x = x.contiguous()
    out = extension_unjoined(x)
    torch.cuda.current_stream().wait_stream(side_stream())
    out.record_stream(torch.cuda.current_stream())
    return out


@functools.cache
def _raw_kernel(source):
    import cupy

    return cupy.RawKernel(source, "twice_kernel")


def _launch_with_cupy(x, stream, source=KERNEL):
    import cupy

    out = torch.empty_like(x)
    if n := x.numel():
        with cupy.cuda.ExternalStream(stream.cuda_stream):
            _raw_kernel(source)(((n + 255) // 256,), (256,), (x.data_ptr(), out.data_ptr(), n))
    return out


def cupy_kernel(x):
    return _launch_with_cupy(x.contiguous(), torch.cuda.current_stream())


def cupy_unjoined(x):
    x = x.contiguous()
    side_stream().wait_stream(torch.cuda.current_stream())
    return _launch_with_cupy(x, side_stream())


def cupy_null_stream(x):
    return _launch_with_cupy(x.contiguous(), torch.cuda.default_stream())


def cupy_for_each_size(x):
    source = f"// {x.numel()}\n{KERNEL}"
    return _launch_with_cupy(x.contiguous(), torch.cuda.current_stream(), source)


def cupy_slow_build(x):
    """NVRTC needs several seconds for the kernel that is added here, which never runs."""
    steps = "".join(f"v = sinf(v * {step}.5f) + cosf(v);" for step in range(100))
    unused = f'extern "C" __global__ void unused(float* x) {{ float v = *x; {steps} *x = v; }}'
    return _launch_with_cupy(x.contiguous(), torch.cuda.current_stream(), KERNEL + unused)


def helion_kernel(x):
    from helion_twice import twice

    return twice(x) if x.numel() else torch.empty_like(x)


def in_torch(x):
    return x * 2


SPECS = [
    harness.Op(function.__name__, in_torch, {"x": "M N"})
    for function in (
        *(extension, extension_joined, extension_unjoined, helion_kernel, in_torch),
        *(cupy_kernel, cupy_unjoined, cupy_null_stream, cupy_for_each_size, cupy_slow_build),
    )
]

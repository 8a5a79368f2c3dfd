"""CUDA on a CPU. SGLang takes its CUDA branches, and its own Triton and C++ kernels run. docs/gpu.md has the limits."""

from radixspec.differential.devices import packages

from . import cuda_kernels, runtime, tensors, triton_kernels


def install() -> None:
    runtime.install()
    tensors.install()
    triton_kernels.install()
    packages.hide("sgl_kernel", "flashinfer")  # a CPU cannot run them, even where they are installed
    cuda_kernels.install()

"""What a process needs before it imports SGLang for a GPU, real or emulated. The adapter then sees CUDA in both."""

from radixspec.differential.errors import NoKernel


def prepare(device: str) -> str:
    """Returns the name of the hardware."""
    import torch

    from . import jit, packages

    if device == "cuda":
        packages.require_a_cuda_host()
    packages.stand_in_for_the_absent()
    try:
        if device == "emulated":
            from . import emulated

            emulated.install()
        jit.refuse_fallbacks()
    except (ImportError, AttributeError) as error:
        raise NoKernel(f"Triton or SGLang's loader of kernels is not as radixspec knows it ({error})") from None
    return str(torch.cuda.get_device_name())

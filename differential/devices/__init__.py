"""What a process needs before it imports SGLang for a GPU, real or emulated. The adapter then sees CUDA in both."""


def prepare(device: str) -> str:
    """Returns the name of the hardware."""
    import torch

    from . import jit, packages

    if device == "emulated":
        from . import emulated

        emulated.install()
    else:
        packages.require_a_cuda_host()
    packages.stand_in_for_the_absent()
    jit.refuse_fallbacks()
    return str(torch.cuda.get_device_name())

#!/usr/bin/env python3
"""Compiles, with the real nvcc and for sm_90, every CUDA module that the GPU cases ask for. It needs no GPU.

Run it in radixspec's environment. If there is no nvcc, one is installed into radixspec's cache.
"""

import ast
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

HOPPER = (9, 0)


def list_modules(path):
    """SGLang runs on an emulated GPU that claims to be a Hopper, so that it asks for what it would there."""
    import torch

    from radixspec.differential import devices
    from radixspec.differential.devices.emulated import runtime

    runtime.CAPABILITY[:] = HOPPER
    devices.prepare("emulated")
    from sglang.kernels.jit import utils

    asked, emulate = [], utils.load_jit

    def load_jit(*name, **options):
        asked.append([name, options])
        return SimpleNamespace(fits_device=lambda _: False) if "tma" in name[0] else emulate(*name, **options)

    utils.load_jit = load_jit
    assert torch.cuda.get_device_capability() == HOPPER
    from radixspec.differential.adapter.process import quieten
    from radixspec.differential.compare.lockstep import Watch, run_case
    from radixspec.differential.errors import NoKernel
    from radixspec.differential.formats.config import TIERS
    from radixspec.differential.generate.gpu import SHAPES, copying, gpu_cases, round_trip

    quieten()
    for case in (*SHAPES.values(), round_trip(copying(heads=8, page=64), 64), *gpu_cases(0, TIERS)[::5]):
        try:
            run_case(case, Watch(("python",), "cuda"))
        except NoKernel as error:
            print(f"a case ended early, so it may need more: {error}")
    Path(path).write_text(repr(asked))


def compile_modules(path):
    import torch

    from radixspec.differential.devices.packages import find_nvcc
    from radixspec.differential.runner.environments import uv
    from radixspec.differential.runner.store import made_once

    if not find_nvcc():
        pin = f"cuda-toolkit[nvcc,cudart,cccl]=={version('cuda-toolkit')}"
        install = ("install nvcc", "pip", "install", "--python", sys.executable, pin, "--target")
        folder = made_once(f"nvcc-{version('cuda-toolkit')}", lambda folder: uv(*install, folder))
        os.environ["CUDA_HOME"] = str(next(folder.glob("nvidia/cu*/bin/nvcc")).parents[1])
    torch.cuda.get_device_capability, torch.cuda.current_device = lambda *_: HOPPER, lambda: 0
    from sglang.kernels.jit.utils import load_jit

    modules = ast.literal_eval(Path(path).read_text())
    for name, options in modules:
        begun = time.monotonic()
        load_jit(*name, **options)
        print(f"{' '.join(name)}: {time.monotonic() - begun:.0f} s", flush=True)
    print(f"all {len(modules)} modules compile for sm_90")


if __name__ == "__main__" and sys.argv[1:]:
    globals()[sys.argv[1]](sys.argv[2])
    sys.stdout.flush()
    os._exit(0)  # Triton complains at length on the way out
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        emulating = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
        for step, variables in ((list_modules, emulating), (compile_modules, {"SGLANG_JIT_CACHE_DIR": scratch})):
            environment = os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}
            if subprocess.call([sys.executable, __file__, step.__name__, f"{scratch}/modules"], env=environment):
                sys.exit(1)

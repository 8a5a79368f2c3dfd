"""An interpreter with what a release or a checkout pins. The Rust core works only under the torch it was built for."""

from __future__ import annotations

import hashlib
import platform
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from radixspec.differential.errors import CannotCheck

from .store import made_once

# What the cache and the scheduler of some release import. SGLang's full requirements are 8 GiB, and need CUDA.
_IMPORTED = """
    torch torchvision transformers apache-tvm-ffi compressed-tensors openai meteorjson pillow aiohttp blake3 dill einops
    gguf jsonschema msgspec ninja numpy partial-json-parser psutil pybase64 pydantic pyzmq requests sentencepiece
    fastapi setproctitle uvicorn uvloop
""".split()  # noqa: SIM905
_IMPORTED_WITH_ORJSON = ["orjson", "ipython", "xgrammar"]
# The rest of the newest release's. Any other that a checkout declares is new, and may be imported.
_NOT_IMPORTED = """
    anthropic av blobfile build cuda-python cuda-toolkit datasets decord2 distro easydict flashinfer-python grpcio
    grpcio-health-checking grpcio-reflection humming-kernels interegular ipython kernels llguidance mistral-common
    modelscope numba nvidia-cutlass-dsl nvidia-mathdx nvidia-ml-py nvshmem4py-cu13 openai-harmony outlines packaging
    prometheus-client protobuf py-spy python-dateutil python-multipart quack-kernels regex scipy sgl-deep-ep
    sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla sglang-kernel soundfile tiktoken tilelang timm tml-renderers
    tokenizers torch-memory-saver torchaudio torchcodec tqdm urllib3 watchfiles xgrammar xxhash zstandard
""".split()  # noqa: SIM905
_PYTHONS_WITH_WHEELS = ">=3.11,<3.14"  # of SGLang
Declared = dict[str, Requirement]


def run(purpose: str, *command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CannotCheck(f"cannot {purpose}:\n{done.stderr.strip()[-1500:]}")


def uv(purpose: str, *arguments: str | Path) -> None:
    from uv import find_uv_bin  # only here, so that a host without it can check what it has

    print(f"radixspec is about to {purpose}, once", file=sys.stderr)
    # A project in the current folder must not steer the install.
    run(purpose, find_uv_bin(), "--quiet", "--directory", "/", *arguments)


def interpreter() -> Path:
    """Ours, if SGLang is built for it. Otherwise uv finds or fetches one."""
    if platform.python_version() in SpecifierSet(_PYTHONS_WITH_WHEELS):
        return Path(sys.executable)
    options = ("venv", "--allow-existing", "--no-project", "--python", _PYTHONS_WITH_WHEELS)
    return made_once("python", partial(uv, "find a Python that SGLang has wheels for", *options)) / "bin" / "python"


def _declared(requirements: Iterable[str]) -> Declared:
    applying = (it for it in map(Requirement, requirements) if not it.marker or it.marker.evaluate({"extra": ""}))
    return {canonicalize_name(each.name): each for each in applying}


def for_release(folder: Path) -> Path:
    (release,) = distributions(name="sglang", path=[str(folder)])
    return _environment(_declared(release.requires or ()), [], is_ours_usable=bool(find_spec("sglang")))


def for_checkout(folder: Path) -> Path:
    """By the pyproject.toml beside the package, if there is one."""
    path = folder / "pyproject.toml"
    try:
        project = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
        declared = _declared(project.get("project", {}).get("dependencies", ()))
    except (OSError, ValueError) as error:
        raise CannotCheck(f"cannot read the dependencies in {path}: {error}. Mend it, or give --python.") from None
    new = sorted(declared.keys() - {*_IMPORTED, *_NOT_IMPORTED}) if "orjson" not in declared else []
    return _environment(declared, new, is_ours_usable=True)


def _environment(declared: Declared, new: list[str], is_ours_usable: bool) -> Path:
    ours = {str(canonicalize_name(each.name)): each.version for each in distributions() if each.name}
    pinned = [name for name in ("torch", "transformers", *new) if name in declared]
    if is_ours_usable and all(name in ours and declared[name].specifier.contains(ours[name], True) for name in pinned):
        return Path(sys.executable)
    names = _IMPORTED + _IMPORTED_WITH_ORJSON * ("orjson" in declared) + new
    needs = [str(declared.get(name, name)) for name in names if name != "meteorjson" or name in declared]
    pins = [str(declared[name]) for name in pinned]

    def install(environment: Path) -> None:
        uv("make an environment", "venv", "--allow-existing", "--no-project", "--python", interpreter(), environment)
        purpose = f"install {' and '.join(pins)} (about 6 GiB)"
        uv(purpose, "pip", "install", "--compile-bytecode", "--python", environment / "bin" / "python", *needs)

    digest = hashlib.sha256(repr([sys.version, *pins, names]).encode()).hexdigest()[:16]
    return made_once(f"environment-{digest}", install) / "bin" / "python"

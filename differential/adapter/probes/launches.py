"""SGLang's whole argument pipeline, run for a small model that exists only as its configuration."""

from __future__ import annotations

import argparse
import json
from functools import cache

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import ServerArgs

from radixspec.differential.adapter import release
from radixspec.differential.adapter.directed.build import build
from radixspec.differential.adapter.directed.launch import configured
from radixspec.differential.formats.config import Config
from radixspec.invariants.proofs.evidence import Inputs
from radixspec.invariants.proofs.symbols import Value
from radixspec.models.launch.write_policy import Launch

from .apart import new_folder

_ARGUMENTS = {
    "policy": "hicache_write_policy",
    "mode": "hicache_host_memory_mode",
    "host_layout": "hicache_mem_layout",
    "io_backend": "hicache_io_backend",
    "storage": "hicache_storage_backend",
    "role": "disaggregation_mode",
}
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "torch_dtype": "bfloat16",
}


@cache
def _model_folder() -> str:
    """With the model path "dummy" the pipeline would stop before HiCache's rules."""
    folder = new_folder()
    (folder / "config.json").write_text(json.dumps(_MODEL), encoding="utf-8")
    return str(folder)


def resolve(**fields: Value) -> Inputs:
    launch = Launch(**fields)
    arguments = release.adapted(ServerArgs)(
        model_path=_model_folder(),
        device="cuda",
        enable_hierarchical_cache=launch.hicache,
        disaggregation_decode_enable_radix_cache=launch.decode_radix,
        **({"disaggregation_decode_host_receive_threshold": 0.5} if launch.host_receive else {}),
        optimistic_prefill_attempts=2 * launch.optimistic_prefill,
        **{argument: fields[name] for name, argument in _ARGUMENTS.items() if fields[name] not in ("unset", "none")},
    )
    try:
        with release.adapted(override_platform)(is_integrated_gpu=launch.integrated_gpu):
            arguments.resolve_once()
    except (ValueError, NotImplementedError) as refusal:
        return {"starts": False, "refusal": str(refusal)}
    resolved = resolving_view(arguments)
    seen = {name: getattr(resolved, argument) for name, argument in _ARGUMENTS.items()}
    return seen | {"starts": True, "optimistic_prefill": resolved.optimistic_prefill_attempts > 0}


def choices() -> Inputs:
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    offered = {action.dest: action.choices for action in parser._actions if action.choices}
    return {name: list(offered[argument]) for name, argument in _ARGUMENTS.items()}


def attach(core: str, mode: str, policy: str) -> Inputs:
    """A server that started with write_through is asked for `policy` at run time."""
    config = Config(write_policy="write_through", storage=True, buffer_only=mode == "buffer_only")
    with configured(config, "cpu") as server_args:
        cache = build(config, core, "cpu", server_args, new_folder(), None).cache
        cache.attach_storage_backend("file", hicache_write_policy=policy)
        return {"policy": "write_back" if cache.is_write_back else cache.cache_controller.write_policy}

"""What SGLang runs with when no flag is given, in the words of a case's configuration."""

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs


def read() -> dict[str, object]:
    arguments = ServerArgs(model_path="dummy", device="cpu")
    arguments.resolve_once()
    resolved = resolving_view(arguments)
    cap = resolved.mamba_max_states_per_path
    return {
        "policy": resolved.radix_eviction_policy,
        "checkpoint_level": getattr(resolved, "hybrid_cache_checkpoints_level", None) or 3,
        "states_per_path": cap if cap and cap > 0 else None,
        "write_policy": resolved.hicache_write_policy,
        "window_interval": envs.SGLANG_SWA_EVICTION_INTERVAL.get(),
        "early_window_release": envs.SGLANG_OPT_RELEASE_PREFILL_SWA.get(),
        "prefill_frees_window": envs.SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS.get(),
        "decode_unlocks_state": envs.SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK.get(),
    }

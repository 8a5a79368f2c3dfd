"""SGLang's own cache builder, given tiny real pools and namespaces for the worker and the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from sglang.srt.configs.model_config import ModelImpl
from sglang.srt.environ import envs
from sglang.srt.mem_cache import deepseek_v4_memory_pool
from sglang.srt.mem_cache.kv_cache_builder import build_kv_cache
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from radixspec.differential.adapter import release
from radixspec.differential.adapter.directed.build import require_core
from radixspec.differential.adapter.directed.launch import configured
from radixspec.differential.adapter.directed.pools import DeepSeekV4, Pools, static_pools
from radixspec.differential.adapter.model_config import Described, DescribedText
from radixspec.differential.adapter.theirs import Arguments, Cache
from radixspec.differential.formats.config import Config
from radixspec.models.launch.layouts import Layout

from .apart import new_folder

PAGES = 4
DEEPSEEK_V4_STATE_SLOTS = 8 * (PAGES + 1)
_DEEPSEEK_V4_WINDOW = 128


def config_of(layout: Layout) -> Config:
    return Config(
        page=layout.page, window=_DEEPSEEK_V4_WINDOW if layout.deepseek_v4 else layout.page, ring=layout.ring,
        full_pages=PAGES, swa_pages=PAGES, states=PAGES, rows=1,
        write_policy="write_through" if layout.hicache else None,
        storage=layout.buffer_only,
    )  # fmt: skip


@contextmanager
def launched(layout: Layout, core: str) -> Iterator[Arguments]:
    flags = {
        "hicache_host_memory_mode": "buffer_only" if layout.buffer_only else "cache",  # a case has it only if it builds
        "chunked_prefill_size": layout.page,
        "disaggregation_mode": layout.role,
        "disaggregation_decode_enable_radix_cache": layout.decode_radix,
        "enable_encoder_swa_bounded_replay": layout.request_window,
    }
    with ExitStack() as undo:
        server_args = undo.enter_context(configured(config_of(layout), "cpu", **flags))
        undo.enter_context(envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override(core))
        if layout.buffer_only:
            undo.enter_context(envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.override(str(new_folder())))
        if layout.draft_swa:
            # As on ROCm, where a draft model can keep paged SWA beside the request window.
            undo.enter_context(patch.object(deepseek_v4_memory_pool, "uses_draft_swa_ring", lambda: False))
            get_context().override("radixspec", speculative_algorithm="DSPARK")
        yield server_args


def pools_of(layout: Layout) -> Pools:
    model = DeepSeekV4([128], range(1), state_slots=DEEPSEEK_V4_STATE_SLOTS) if layout.deepseek_v4 else None
    return static_pools(config_of(layout), "cpu", model)


def build_cache(server_args: Arguments, layout: Layout, config: Config, pools: Pools, core: str) -> Cache:
    architecture = DescribedText(architectures=["Tiny"])
    architecture.get_text_config = lambda: architecture
    model = Described(
        _resolved_model_impl=ModelImpl.SGLANG,
        hf_config=architecture,
        linear_attn_registry_result=(SimpleNamespace(uses_mamba_radix_cache=bool(config.mamba)),),
        is_multimodal=False,
        is_draft_model=False,
        is_compressed_kv_arch=layout.deepseek_v4,
        is_hybrid_swa_compress=False,
    )
    runner = SimpleNamespace(
        token_to_kv_pool=pools.kv, model_config=model, mtp_draft_device_pools=(), mtp_draft_mamba_pools=()
    )
    worker = SimpleNamespace(
        model_runner=runner,
        is_hybrid_swa=config.window is not None,
        sliding_window_size=config.window,
        get_tokens_per_layer_info=lambda: (PAGES * layout.page,) * 2,
        get_memory_pool=lambda: (pools.rows, pools.allocator, None),
        register_hicache_layer_transfer_counter=lambda counter: None,
    )
    alone = SimpleNamespace(cpu_group=None)
    with get_parallel().override(tp_group=alone, attn_tp_group=alone, attn_cp_group=alone, pp_group=alone):
        cache = release.adapted(build_kv_cache)(
            server_args=server_args, model_config=model, tp_worker=worker, page_size=layout.page,
            spec_algorithm=SpeculativeAlgorithm.NONE, enable_metrics=False, enable_kv_cache_events=False,
            enable_hierarchical_cache=layout.hicache,
        ).tree_cache  # fmt: skip
    require_core(cache, core)
    return cache

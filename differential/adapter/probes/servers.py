"""SGLang's own cache builder, given tiny real pools and namespaces for the worker and the model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from sglang.srt.configs.model_config import ModelImpl
from sglang.srt.environ import envs
from sglang.srt.mem_cache import deepseek_v4_memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.kv_cache_builder import build_kv_cache
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore
from sglang.srt.runtime_context import SpawnRanks, get_context, get_parallel, publish
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from radixspec.differential.adapter.hardware import standins
from radixspec.differential.errors import CannotCheck
from radixspec.models.launch.layouts import Layout

from .apart import new_folder

PAGES = 4
ROWS = 1
HEAD = {"head_num": 1, "head_dim": 4}
ON_CPU = {"dtype": torch.bfloat16, "device": "cpu"}


class Pools(NamedTuple):
    rows: Any
    kv: Any
    allocator: Any
    window: int | None
    has_states: bool = False


@contextmanager
def launched(layout: Layout, core: str) -> Iterator[Any]:
    """Set what SGLang keeps per process, and yield its launch arguments."""
    server_args = ServerArgs(
        model_path="dummy",
        device="cpu",
        page_size=layout.page,
        attention_backend="torch_native",
        disable_overlap_schedule=True,
        chunked_prefill_size=layout.page,
        mamba_radix_cache_strategy="no_buffer",
        disaggregation_mode=layout.role,
        disaggregation_decode_enable_radix_cache=layout.decode_radix,
        enable_encoder_swa_bounded_replay=layout.request_window,
        enable_hierarchical_cache=layout.hicache,
        hicache_ratio=2.0,
        hicache_io_backend="direct",
        hicache_mem_layout="page_first_direct",
        hicache_host_memory_mode="buffer_only" if layout.buffer_only else "cache",
        hicache_storage_backend="file" if layout.buffer_only else None,
        hicache_storage_backend_extra_config=json.dumps({"prefetch_threshold": 1}),
    )
    standins.set_state_chunk(server_args, 1)
    with ExitStack() as undo:
        undo.enter_context(standins.installed("cpu", layout.ring))
        undo.enter_context(envs.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND.override(core))
        if layout.buffer_only:
            undo.enter_context(envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.override(str(new_folder())))
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0))
        if layout.draft_swa:
            # As on ROCm, where a draft model can keep paged SWA beside the request window.
            undo.enter_context(patch.object(deepseek_v4_memory_pool, "uses_draft_swa_ring", lambda: False))
            get_context().override("radixspec", speculative_algorithm="DSPARK")
        yield server_args


def plain_rows(page: int) -> dict[str, Any]:
    return {"size": ROWS, "row_width": (PAGES + 1) * page, "device": "cpu", "enable_memory_saver": False}


def swa_pools(rows: Any, page: int, full_layers: list[int], swa_layers: list[int]) -> Pools:
    sizes = {"size": PAGES * page, "size_swa": PAGES * page, "page_size": page}
    pool = SWAKVPool(
        **sizes, **HEAD, **ON_CPU, full_attention_layer_ids=full_layers, swa_attention_layer_ids=swa_layers
    )
    allocator = SWATokenToKVPoolAllocator(**sizes, **ON_CPU, kvcache=pool, need_sort=False, req_to_token_pool=rows)
    return Pools(rows, pool, allocator, window=page)


def deepseek_v4_pools(layout: Layout, ratios: Sequence[int], start: int, end: int) -> Pools:
    """Paged, a ring or a request window, as `launched` has set it."""
    page, window = layout.page, 128
    rows, tokens = ReqToTokenPool(**plain_rows(page)), PAGES * page
    pool = deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool(
        max_num_reqs=ROWS, swa_size=tokens, c4_size=tokens // 4, c128_size=tokens // 128,
        c4_state_pool_size=8 * (PAGES + 1), c128_state_pool_size=0, page_size=page, swa_page_size=page,
        c4_state_dtype=torch.bfloat16, c128_state_dtype=torch.bfloat16,
        qk_nope_head_dim=448, qk_rope_head_dim=64, indexer_head_dim=128,
        layer_num=end - start, start_layer=start, end_layer=end, compression_ratios=list(ratios),
        sliding_window=window, enable_memory_saver=False, device="cpu",
        dtype=torch.bfloat16 if layout.ring else torch.float8_e4m3fn,
    )  # fmt: skip
    common = {"size": tokens, "page_size": page, "kvcache": pool, "need_sort": False, **ON_CPU}
    if not pool.needs_paged_swa_allocator:
        return Pools(rows, pool, PagedTokenToKVPoolAllocator(**common), window)
    return Pools(rows, pool, SWATokenToKVPoolAllocator(**common, size_swa=tokens, req_to_token_pool=rows), window)


def pools_of(layout: Layout) -> Pools:
    if layout.deepseek_v4:
        return deepseek_v4_pools(layout, [128], 0, 1)
    return swa_pools(ReqToTokenPool(**plain_rows(layout.page)), layout.page, [0], [1])


def build_cache(server_args: Any, layout: Layout, pools: Pools, core: str) -> Any:
    architecture = SimpleNamespace(architectures=["Tiny"])
    architecture.get_text_config = lambda: architecture
    model = SimpleNamespace(
        _resolved_model_impl=ModelImpl.SGLANG,
        hf_config=architecture,
        linear_attn_registry_result=(SimpleNamespace(uses_mamba_radix_cache=pools.has_states),),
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
        is_hybrid_swa=pools.window is not None,
        sliding_window_size=pools.window,
        get_tokens_per_layer_info=lambda: (PAGES * layout.page,) * 2,
        get_memory_pool=lambda: (pools.rows, pools.allocator, None),
        register_hicache_layer_transfer_counter=lambda counter: None,
    )
    alone = SimpleNamespace(cpu_group=None)
    with get_parallel().override(tp_group=alone, attn_tp_group=alone, attn_cp_group=alone, pp_group=alone):
        cache = build_kv_cache(
            server_args=server_args, model_config=model, tp_worker=worker, page_size=layout.page,
            spec_algorithm=SpeculativeAlgorithm.NONE, enable_metrics=False, enable_kv_cache_events=False,
            enable_hierarchical_cache=layout.hicache,
        ).tree_cache  # fmt: skip
    if isinstance(cache.tree_core, UnifiedTreeCore) != (core == "python"):
        raise CannotCheck(f"SGLang's builder gave another core than {core}. Leave it out of --cores.")
    return cache

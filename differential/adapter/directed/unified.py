"""The unified memory pool: one arena, in which the tree and the requests know a page by a virtual id."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from radixspec.differential.adapter.theirs import Storage
from radixspec.differential.formats.config import Config
from radixspec.models.state import FULL, MAMBA

if TYPE_CHECKING:
    from radixspec.differential.adapter.stack import Stack

ALIGNMENT = 16  # bytes; SGLang's 4096 would round a tiny arena down to nothing


def storage_of(config: Config, device: str, layers: dict[str, list[int]]) -> Storage:
    # Older releases have none of these.
    from sglang.srt.mem_cache.kv import build, decl
    from sglang.srt.mem_cache.kv.sizing import KVSizingInputs

    dtype = getattr(torch, config.dtype)
    size, width = config.head_bytes // dtype.itemsize, config.heads * config.head_bytes // torch.bfloat16.itemsize
    rows = decl.MHAGeometry(head_num=config.heads, head_dim=size, v_head_dim=size, kv_cache_dtype=dtype)
    state = decl.StateGeometry(
        conv_state_shapes=((width, 1),),
        conv_dtype=torch.bfloat16,
        temporal_state_shape=(1, 1, width),
        temporal_dtype=torch.bfloat16,
    )
    windows = [
        decl.WindowLayers(layer_ids=tuple(layers[component]), geometry=rows, window=window)
        for component, window in config.settings().windows.items()
    ]
    declarations = decl.kv_layer_decls(
        full_layer_ids=layers[FULL],
        full_geometry=rows,
        windows=windows,
        state_layer_ids=layers.get(MAMBA, ()),
        state_geometry=state,
        checkpoint_interval=config.state_chunk,
    )
    sizing = KVSizingInputs(
        full_tokens=config.full_pages * config.page,
        window_tokens=config.swa_pages * config.page if windows else None,
        state_slots=config.states if config.mamba else None,
        req_to_token_row_width=config.row_width,
        alignment=ALIGNMENT,
    )
    context = build.UnifiedBuildContext(
        device=device,
        start_layer=config.first_layer,
        end_layer=max(max(own) for own in layers.values()) + 1,
        enable_memory_saver=False,
        need_sort=config.sorted_free_lists,
        max_num_reqs=config.rows,
        enable_mamba_extra_buffer=config.mamba == "extra_buffer",
        launches_before_result=config.two_track_slots,
    )
    return build.build_unified_pools(decls=declarations, page_size=config.page, sizing=sizing, ctx=context)


def sub_pools_of(config: Config) -> dict[str, str]:
    return {component: f"window_{window}" for component, window in config.settings().windows.items()}


def page_table(stack: Stack, component: str) -> list[int]:
    """By virtual page: the physical page, or -1."""
    return stack.band(component).ids.virtual_to_physical[:-1].tolist()  # type: ignore[no-any-return]


def free_pages(stack: Stack, component: str) -> tuple[range, list[int]]:
    """The virtual pages, and those that are free. A window's page has the id of its Full page."""
    table = page_table(stack, component)
    if component in stack.sub_pools:
        return range(1, len(table)), [page for page, physical in enumerate(table) if physical < 0]
    band = stack.band(component)
    return range(band.min_page_index, len(table)), band.free_virtual_ids.tolist()


def mapping(stack: Stack, component: str) -> list[int]:
    page, table = stack.config.page, page_table(stack, component)
    return [slot if table[slot // page] > 0 else 0 for slot in range(len(table) * page)]


def accounting_errors(stack: Stack) -> list[str]:
    """SGLang's own account of the arena's bytes, and ours of the page tables."""
    errors = [str(error) for error in stack.allocator.verify_byte_accounting()]
    for component in stack.kinds:
        bound = [physical for physical in page_table(stack, component)[1:] if physical >= 0]
        if len(set(bound)) < len(bound):
            errors.append(f"two virtual pages of {component} share a physical page")
        elif component not in stack.sub_pools:
            pages, free = free_pages(stack, component)
            if len(bound) != len(pages) - len(free):
                errors.append(f"{len(pages) - len(free)} virtual pages of {component} have {len(bound)} physical ones")
    return errors

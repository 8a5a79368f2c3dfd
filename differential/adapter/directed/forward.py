"""The model's stand-in: it reads what attention would read, after SGLang's own waits, and writes stamps."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.mem_cache.memory_pool import KVWriteLoc

from radixspec.differential.adapter import release
from radixspec.differential.adapter.record import memory
from radixspec.differential.adapter.record.log import CallLog
from radixspec.differential.adapter.record.snapshot import read_mappings
from radixspec.differential.adapter.theirs import Batch
from radixspec.invariants.activities import Forward
from radixspec.invariants.observation import Pool
from radixspec.invariants.stamps import POISON, stamps_of
from radixspec.models.state import DEVICE, FULL, MAMBA, SWA, key_of

from . import media
from .build import Stack
from .pools import LAYERS_PER_POOL, layers_of


class Model:
    def __init__(self, stack: Stack, lanes: dict[Pool, memory.Lanes], log: CallLog) -> None:
        self.stack, self.log = stack, log
        self.layers = layers_of(stack.config)
        self.lanes = {component: lanes[DEVICE, component] for component in self.layers}

    def forward(
        self, batch: Batch, starts: Sequence[int], tracked: Sequence[int | None], outputs: Sequence[tuple[int, ...]]
    ) -> None:
        """Compute each request from its start, and emit its output. A tracked length saves a state on the way."""
        stack = self.stack
        if stack.config.write_policy:
            stack.cache.cache_controller.layer_done_counter.set_consumer(batch.hicache_consumer_index)
        store = stack.cache.linker.cache_linker if stack.config.linker else None
        if store:
            store.layer_done_counter.set_consumer(batch.hicache_consumer_index)
        if stack.config.mamba:
            self._prepare_states(batch)
        content = dict(zip(self.lanes, memory.read(self._buffers_as_seen(batch)), strict=True))
        mappings, windows = read_mappings(stack), stack.config.settings().windows

        written: list[int] = []
        states: dict[int, int] = {}
        for index, (request, start) in enumerate(zip(batch.reqs, starts, strict=True)):
            end = request.kv.kv_committed_len
            row = stack.rows.req_to_token[request.kv.req_pool_idx, :start].tolist()
            slots = {FULL: row}
            for window, mapping in mappings.items():
                slots[window] = [mapping[slot] for slot in row[max(start - windows[window], 0) :]]
            output = tuple(map(media.as_output, outputs[index]))
            request.output_ids.extend(output)
            tokens = media.decode(request.origin_input_ids + request.output_ids, request, "media_prefix_identity")
            namespace = request.extra_key, request.cache_salt
            own = stamps_of(key_of(tokens, namespace, 1, stack.config.eagle))
            is_spoilt = store is not None and request.rid in store.failed_loads
            if is_spoilt:
                own = (POISON,) * len(own)  # it was computed from bytes that never arrived
            written += own[start:end]
            if MAMBA in self.lanes:
                slots[MAMBA] = stack.rows.get_mamba_indices(batch.req_pool_indices[index : index + 1]).tolist()
                states[slots[MAMBA][0]] = own[end - 1]
                if length := tracked[index]:
                    states[int(batch.mamba_track_indices[index])] = own[length - 1]
            slots = {} if is_spoilt else slots
            seen = {
                component: [content[component][slot // self.lanes[component].grain] for slot in read]
                for component, read in slots.items()
            }
            self.log.note(Forward(request.rid, start, end, tracked[index], output, slots, seen))
        self._write_kv(batch.out_cache_loc, written)
        if states:
            self.lanes[MAMBA].write(list(states), list(states.values()))

    def _prepare_states(self, batch: Batch) -> None:
        state = self.stack.allocator.state
        physical = state.slots.translate if self.stack.config.unified else lambda slots: slots
        if batch.mamba_clear_indices is not None:
            state.pool.clear_slots(physical(batch.mamba_clear_indices))
        if batch.mamba_cow_src_indices is not None:
            self.stack.pool.layer_router.wait_for_part(STATE_PART)
            state.copy(physical(batch.mamba_cow_src_indices), physical(batch.mamba_cow_dst_indices))

    def _buffers_as_seen(self, batch: Batch) -> list[memory.Array]:
        """During a load-back, each layer is copied straight after its own wait and before the next one's."""
        if batch.hicache_consumer_index < 0:
            return [lanes.decode() for lanes in self.lanes.values()]
        seen = {component: list(lanes.buffers) for component, lanes in self.lanes.items()}
        for index in range(LAYERS_PER_POOL):
            for component, layers in self.layers.items():
                if component == MAMBA:
                    self.stack.pool.layer_router.read(layers[index], STATE_PART)
                elif self.stack.config.ring:
                    self.stack.pool.get_unified_kv(layers[index])
                else:
                    self.stack.pool.get_key_buffer(layers[index])
                for lane in range(index, len(seen[component]), LAYERS_PER_POOL):
                    seen[component][lane] = self.lanes[component].copy_of(lane)
        return [lanes.decode(seen[component]) for component, lanes in self.lanes.items()]

    def _write_kv(self, slots: torch.Tensor, written: list[int]) -> None:
        config, pool = self.stack.config, self.stack.pool
        if config.ring:
            # A compressed row is written when the last of its tokens is computed.
            grain = self.lanes[FULL].grain
            pairs = zip(slots.tolist(), written, strict=True)
            rows = {slot // grain: stamp for slot, stamp in pairs if (slot + 1) % grain == 0}
            self.lanes[FULL].write(list(rows), list(rows.values()))
            return
        windows = None
        if config.unified:
            storage = self.stack.cache.kv_storage()
            windows = {name: storage.window_ids(name, slots) for name in self.stack.sub_pools.values()}
            slots = self.stack.allocator.translate_write_loc(slots)
        elif config.window:
            windows = {SWA: self.stack.allocator.translate_loc_from_full_to_swa(slots)}
        place = release.adapted(KVWriteLoc)(slots, physical=True, window_locs=windows)
        for component in self.layers.keys() - {MAMBA}:
            words = torch.as_tensor(self.lanes[component].encode(written))
            rows = words.view(pool.dtype).unflatten(2, (config.heads, -1)).unbind()
            for index, layer in enumerate(self.layers[component]):
                keys, values = rows[index], rows[index - LAYERS_PER_POOL]
                pool.set_kv_buffer(SimpleNamespace(layer_id=layer), place, keys, values)

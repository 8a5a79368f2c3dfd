"""The model's stand-in for the directed driver. The case says which tokens it emits."""

from __future__ import annotations

from collections.abc import Sequence

from sglang.srt.mem_cache.kv.decl import STATE_PART

from radixspec.differential.adapter.attention import Attention
from radixspec.differential.adapter.hardware import streams
from radixspec.differential.adapter.record import memory
from radixspec.differential.adapter.record.log import CallLog
from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import Batch
from radixspec.invariants.activities import Forward
from radixspec.invariants.observation import Pool
from radixspec.invariants.stamps import POISON, stamps_of
from radixspec.models.state import key_of

from . import media


class Model:
    def __init__(self, stack: Stack, lanes: dict[Pool, memory.Lanes], log: CallLog) -> None:
        self.stack, self.log, self.attention = stack, log, Attention(stack, lanes)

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
        live = self._prepare_states(batch) if stack.config.mamba else []
        pairs = list(zip(batch.reqs, starts, strict=True))
        rows = [stack.rows.req_to_token[request.kv.req_pool_idx, :start].tolist() for request, start in pairs]
        reads = self.attention.read(rows, live, batch.hicache_consumer_index >= 0)
        written: list[int] = []
        states: dict[int, int] = {}
        for index, (request, start) in enumerate(pairs):
            end, output = request.kv.kv_committed_len, tuple(map(media.as_output, outputs[index]))
            request.output_ids.extend(output)
            tokens = media.decode(request.origin_input_ids + request.output_ids, request, "media_prefix_identity")
            own = stamps_of(key_of(tokens, (request.extra_key, request.cache_salt), 1, stack.config.eagle))
            slots, seen = reads[index]
            if store is not None and request.rid in store.failed_loads:
                own, slots, seen = (POISON,) * len(own), {}, {}  # it was computed from bytes that never arrived
            written += own[start:end]
            if live:
                states[live[index]] = own[end - 1]
                if length := tracked[index]:
                    states[int(batch.mamba_track_indices[index])] = own[length - 1]
            self.log.note(Forward(request.rid, start, end, tracked[index], output, slots, seen))
        self.attention.write_kv(batch.out_cache_loc, written)
        if states:
            self.attention.write_states(states)
        streams.current_stream().synchronize()  # the scheduler reads the tokens

    def _prepare_states(self, batch: Batch) -> list[int]:
        """Returns each request's slot."""
        state = self.stack.allocator.state
        physical = state.slots.translate if self.stack.config.unified else lambda slots: slots
        if batch.mamba_clear_indices is not None:
            state.pool.clear_slots(physical(batch.mamba_clear_indices))
        if batch.mamba_cow_src_indices is not None:
            self.stack.pool.layer_router.wait_for_part(STATE_PART)
            state.copy(physical(batch.mamba_cow_src_indices), physical(batch.mamba_cow_dst_indices))
        return list(self.stack.rows.get_mamba_indices(batch.req_pool_indices).tolist())

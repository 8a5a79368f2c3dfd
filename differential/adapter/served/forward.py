"""The model's stand-in for the served driver. It goes by the batch that SGLang's model runner hands it."""

from __future__ import annotations

from itertools import accumulate, pairwise
from unittest.mock import patch

import torch
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.model_executor.forward_context import get_attn_backend

from radixspec.differential.adapter.attention import Attention, Read
from radixspec.differential.adapter.hardware import accesses
from radixspec.differential.adapter.rank import Rank
from radixspec.differential.adapter.theirs import Batch, Params, Tensor
from radixspec.invariants.activities import Content, Forward
from radixspec.invariants.stamps import BLANK, stamps_of
from radixspec.models.serving.scheduling import answer_to
from radixspec.models.state import MAMBA, SWA, key_of

from .architecture import HEAD_SIZE, StandIn
from .clients import Clients


class Model:
    def __init__(self, rank: Rank, clients: Clients, module: StandIn, uses_torch_native: bool) -> None:
        self.stack, self.log, self.clients, self.module = rank.stack, rank.log, clients, module
        self.attention, self.uses_torch_native = Attention(rank.stack, rank.lanes), uses_torch_native
        self.forwards = 0
        module.compute = self.compute

    def compute(self, input_ids: Tensor, positions: Tensor, batch: Batch) -> list[int]:
        stack, is_decode = self.stack, batch.forward_mode.is_decode()
        ends, fed, places = batch.seq_lens.tolist(), input_ids.tolist(), positions.tolist()
        spans = list(pairwise(accumulate([1] * len(ends) if is_decode else batch.extend_seq_lens_cpu, initial=0)))
        starts = [end - (last - first) for end, (first, last) in zip(ends, spans, strict=True)]
        table, rows = stack.rows.req_to_token, batch.req_pool_indices.tolist()
        live = (
            get_attn_backend().linear_attn_backend.forward_metadata.mamba_cache_indices.tolist()
            if stack.config.mamba
            else []
        )
        is_loading = (
            bool(stack.config.write_policy) and stack.cache.cache_controller.layer_done_counter.consumer_index >= 0
        )
        reads = self.attention.read(
            [table[row, :start].tolist() for row, start in zip(rows, starts, strict=True)], live, is_loading
        )
        if self.uses_torch_native and SWA in stack.layers:
            self._read_windows_by_the_backend(batch, reads, starts, len(fed))
        forwards, stamps = [], []
        tokens: list[int] = []
        for name, start, end, (first, last), read in zip(batch.rids, starts, ends, spans, reads, strict=True):
            request = self.clients.requests[name]
            text = [*request.text[:start], *fed[first:last]]
            own = stamps_of(key_of(text, request.namespace, 1, False))
            # A token that is given another position leaves that position's bytes.
            stamps.append([own[at] if 0 <= at < len(own) else BLANK for at in places[first:last]])
            tokens += answer_to(text, 1, misread=_misread(read, own[:start]))
            output = (tokens[-1],) if end >= len(request.text) else ()
            request.text += output
            forwards.append(self.log.note(Forward(name, start, end, None, output, *read)))
        self.attention.write_kv(batch.out_cache_loc, [stamp for own in stamps for stamp in own])
        if live:
            self.attention.write_states({slot: own[-1] for slot, own in zip(live, stamps, strict=True)})
            self._save_states(batch, forwards, stamps, reads)
        accesses.launch("a forward", [accesses.Touch(self.clients, "output", [self.forwards], True)])
        self.forwards += 1
        return tokens

    def _save_states(self, batch: Batch, forwards: list[Forward], stamps: list[list[int]], reads: list[Read]) -> None:
        """SGLang's backend chooses which state is saved, and where."""
        backend, lanes = get_attn_backend().linear_attn_backend, self.attention.lanes[MAMBA]
        metadata = backend.forward_metadata
        if batch.mamba_track_mask is None or not (rows := batch.mamba_track_mask.nonzero().flatten().tolist()):
            return
        targets = metadata.mamba_track_indices[rows].tolist()
        if batch.forward_mode.is_decode():
            self.attention.write_states({slot: stamps[row][-1] for slot, row in zip(targets, rows, strict=True)})
            lengths = [forwards[row].end for row in rows]
        else:
            self.attention.touch(MAMBA, targets, True)
            every, chunk = [stamp for own in stamps for stamp in own], backend.mamba_chunk_size
            last_inputs = metadata.track_conv_indices[:, -1].tolist()
            # The kernel gives the state at the start of each of its chunks.
            firsts = (read.seen[MAMBA][0] for read in reads)
            inner = [
                it
                for first, own in zip(firsts, stamps, strict=True)
                for it in (_one(first), *own[chunk - 1 : -1 : chunk])
            ]
            words, layers = torch.as_tensor(lanes.encode(inner)), len(lanes.buffers) // 2
            for index, states in enumerate(self.stack.allocator.state.pool.mamba_cache.temporal):
                lanes.write(targets, [every[at] for at in last_inputs], only=index)
                chunks = words[layers + index].view(states.dtype).view(1, len(inner), *states.shape[1:])
                backend._track_mamba_state_extend(batch, chunks, states, metadata)
            before = list(accumulate(map(len, stamps), initial=0))
            lengths = [forwards[row].start + at + 1 - before[row] for row, at in zip(rows, last_inputs, strict=True)]
        for row, length in zip(rows, lengths, strict=True):
            forwards[row].tracked = length

    def _read_windows_by_the_backend(self, batch: Batch, reads: list[Read], starts: list[int], tokens: int) -> None:
        """The keys that it hands to torch's attention kernel are what the model reads."""
        gathered = []

        def kernel(queries: Tensor, keys: Tensor, *_: Params, **__: Params) -> Tensor:
            gathered.append(keys[0, 0].flatten().view(torch.int64).tolist())
            return queries

        backend, tag = (
            getattr(get_attn_backend(), "full_attn_backend", get_attn_backend()),
            int(self.attention.lanes[SWA].tags[0, 0, 0]),
        )
        layer, queries = (
            self.module.attention[str(self.stack.layers[SWA][0])],
            torch.zeros(tokens, HEAD_SIZE * self.stack.config.heads, dtype=torch.bfloat16, device=self.stack.device),
        )
        with patch.object(torch_native_backend, "scaled_dot_product_attention", kernel):
            backend.forward(queries, None, None, layer, batch, save_kv_cache=False)
        for read, start, words in zip(reads, starts, gathered, strict=True):
            read.seen[SWA] = [word and word ^ tag for word in words[start - len(read.slots[SWA]) : start]]


def _one(content: Content) -> int:
    return content if isinstance(content, int) else content[-1]


def _misread(read: Read, before: tuple[int, ...]) -> int:
    """0 if every slot held what the text before it wrote."""
    wrong = 0
    for seen in read.seen.values():
        if tuple(seen) != (expected := before[len(before) - len(seen) :] if before else (BLANK,) * len(seen)):
            wrong += 1 + hash((*seen, *expected)) % 1000
    return wrong

"""The model's stand-in for the served driver. It goes by the batch that SGLang's model runner hands it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, pairwise, product
from unittest.mock import patch

import torch
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.model_executor.forward_context import get_attn_backend

from radixspec.differential.adapter.attention import Attention, Read
from radixspec.differential.adapter.hardware import accesses
from radixspec.differential.adapter.rank import Rank
from radixspec.differential.adapter.theirs import Batch, Params, Tensor
from radixspec.differential.formats.launch import Launch
from radixspec.invariants.activities import Content, Forward
from radixspec.invariants.stamps import BLANK, stamps_of
from radixspec.models.serving.scheduling import answer_to
from radixspec.models.state import FULL, MAMBA, SWA, key_of

from .architecture import HEAD_SIZE, StandIn
from .clients import Clients, Request


def rows_of(batch: Batch, input_ids: Tensor, positions: Tensor) -> list[tuple[list[int], list[int]]]:
    """Each request's tokens, and their positions."""
    fed, places, mode = input_ids.tolist(), positions.tolist(), batch.forward_mode
    is_even = mode.is_decode() or (mode.is_target_verify() if batch.spec_info else False)
    counts = [len(fed) // len(batch.rids)] * len(batch.rids) if is_even else batch.extend_seq_lens_cpu
    return [(fed[first:last], places[first:last]) for first, last in pairwise(accumulate(counts, initial=0))]


class Model:
    def __init__(self, rank: Rank, clients: Clients, module: StandIn, launch: Launch) -> None:
        self.stack, self.log, self.clients, self.module = rank.stack, rank.log, clients, module
        self.attention = Attention(rank.stack, rank.lanes, bool(launch.flags.disaggregation_mode))
        self.uses_torch_native, self.track_grid = launch.model.torch_native, rank.config.serving().track_grid
        # A rank knows only its own reads, and every rank must emit the same.
        self.shows_misreads = rank.stack.share.is_alone()
        self.forwards = 0
        module.compute = self.compute

    def stamps_at(self, request: Request, text: list[int], places: Iterable[int]) -> list[int]:
        """A token that is given another position leaves that position's bytes."""
        own = stamps_of(key_of(text, request.namespace, 1, self.stack.config.eagle))
        return [own[at] if 0 <= at < len(own) else BLANK for at in places]

    def compute(self, input_ids: Tensor, positions: Tensor, batch: Batch) -> list[int]:
        stack, rows = self.stack, rows_of(batch, input_ids, positions)
        verifies = batch.forward_mode.is_target_verify()
        starts = [end - len(fed) * (not verifies) for end, (fed, _) in zip(batch.seq_lens.tolist(), rows, strict=True)]
        table = stack.rows.req_to_token
        live = []
        if stack.config.mamba:
            metadata = get_attn_backend().linear_attn_backend.forward_metadata
            live = self.attention.lanes[MAMBA].named(metadata.mamba_cache_indices.tolist())
        is_loading = (
            bool(stack.config.write_policy) and stack.cache.cache_controller.layer_done_counter.consumer_index >= 0
        )
        before = [
            table[row, :start].tolist() for row, start in zip(batch.req_pool_indices.tolist(), starts, strict=True)
        ]
        reads = self.attention.read(before, live, is_loading)
        if self.uses_torch_native and SWA in stack.layers:
            self._read_windows_by_the_backend(batch, reads, starts, len(input_ids))
        forwards, stamps, tokens = [], [], []
        for name, start, (fed, places), read in zip(batch.rids, starts, rows, reads, strict=True):
            request, end = self.clients.requests[name], start + len(fed)
            text = [*request.text[:start], *fed]
            wrong = _misread(read, self.stamps_at(request, text, range(start))) if self.shows_misreads else 0
            # Each draft is answered, and only a prefill's last token.
            answers = [answer_to(text[:at], 1, wrong)[0] for at in range(start + 1 if verifies else end, end + 1)]
            output = answers if end >= len(request.text) else []
            if verifies:
                end = start + next((at for at in range(1, len(fed)) if fed[at] != answers[at - 1]), len(fed))
                output, request.verified = answers[: end - start], request.verified + 1
            request.text += output
            stamps.append(self.stamps_at(request, [*text[:end], *request.text[end : end + 1]], places))
            tokens += answers
            forwards.append(self.log.note(Forward(name, start, end, None, tuple(output), *read)))
        slots = batch.out_cache_loc.new_tensor(self.attention.lanes[FULL].named(batch.out_cache_loc.tolist()))
        self.attention.write_kv(slots, [stamp for own in stamps for stamp in own])
        if live and verifies:
            self._offer_states(batch, forwards, stamps, live)
        elif live:
            self.attention.write_states({slot: own[-1] for slot, own in zip(live, stamps, strict=True)})
            self._save_states(batch, forwards, stamps, reads)
        accesses.launch("a forward", [accesses.Touch(self.clients, "output", [self.forwards], True)])
        self.forwards += 1
        return tokens

    def _states_for(self, part: str, index: int, stamps: list[int], like: Tensor) -> Tensor:
        rows = self.attention.lanes[MAMBA].as_bytes(f"layer {self.stack.layers[MAMBA][index]} {part}", stamps)
        return rows.view(like.dtype).view(len(stamps), *like.shape[1:])

    def _offer_states(self, batch: Batch, forwards: list[Forward], stamps: list[list[int]], live: list[int]) -> None:
        """The state after each draft. SGLang then commits one, and may save another."""
        states = self.stack.allocator.state.pool.mamba_cache
        for part, scratch in (("conv", states.intermediate_conv_window[0]), ("temporal", states.intermediate_ssm)):
            for (index, layer), (row, own) in product(enumerate(scratch), enumerate(stamps)):
                layer[row] = self._states_for(part, index, own, layer[row])
        slots = [] if batch.mamba_track_indices is None else batch.mamba_track_indices.tolist()
        for forward, slot in zip(forwards, slots, strict=False):
            if slot >= 0 and (boundary := forward.end // self.track_grid * self.track_grid) > forward.start:
                forward.tracked, live = boundary, [*live, slot]
        self.attention.touch(MAMBA, live, True)

    def _save_states(self, batch: Batch, forwards: list[Forward], stamps: list[list[int]], reads: list[Read]) -> None:
        """SGLang's backend chooses which state is saved, and where."""
        backend, lanes = get_attn_backend().linear_attn_backend, self.attention.lanes[MAMBA]
        metadata = backend.forward_metadata
        if batch.mamba_track_mask is None or not (rows := batch.mamba_track_mask.nonzero().flatten().tolist()):
            return
        targets = lanes.named(metadata.mamba_track_indices[rows].tolist())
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
            for index, states in enumerate(self.stack.allocator.state.pool.mamba_cache.temporal):
                lanes.write(targets, [every[at] for at in last_inputs], only=index)
                chunks = self._states_for("temporal", index, inner, states)[None]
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


def _misread(read: Read, before: list[int]) -> int:
    """0 if every slot held what the text before it wrote."""
    wrong = 0
    for seen in read.seen.values():
        if seen != (expected := before[len(before) - len(seen) :] if before else [BLANK] * len(seen)):
            wrong += 1 + hash((*seen, *expected)) % 1000
    return wrong

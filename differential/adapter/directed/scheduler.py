"""The scheduler's outer loop. Everything that it calls is SGLang's own, in a server's order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import FINISH_LENGTH
from sglang.srt.managers.schedule_batch import ScheduleBatch, retract_decode
from sglang.srt.managers.scheduler import Scheduler as ServerScheduler
from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult, PrefillAdder
from sglang.srt.managers.scheduler_components.request_retirer import RequestRetirer
from sglang.srt.mem_cache.common import checkpoint_kv_cache
from sglang.srt.mem_cache.kv.advance import TrackingAdvance
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from radixspec.differential.adapter import release
from radixspec.differential.adapter.model_config import Described, DescribedText
from radixspec.differential.adapter.record.log import CallLog
from radixspec.differential.adapter.record.snapshot import free_tokens, states_within_reach
from radixspec.differential.adapter.record.waiting import Waiting
from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import Adder, Batch, Params, Result
from radixspec.differential.formats.operations import VOCABULARY, Prompt
from radixspec.invariants import activities as on
from radixspec.models import events
from radixspec.models.state import ROOT

from . import media
from .forward import Model

NEVER = 1 << 30


def _ignore(*args: Params) -> None:
    pass


class _Unstarted(ServerScheduler):  # type: ignore[misc]
    """SGLang's scheduler, for those of its methods that need only the cache. Every other feature is off."""

    def __init__(self, stack: Stack) -> None:
        self.tree_cache, self.req_to_token_pool = stack.cache, stack.rows
        self.token_to_kv_pool_allocator = stack.allocator
        self.enable_hicache_storage = stack.config.storage
        self.enable_unified_cache_external_linker = bool(stack.config.linker)

    def __getattr__(self, name: str) -> Result:
        return None


class Scheduler:
    def __init__(self, stack: Stack, model: Model, log: CallLog) -> None:
        self.stack, self.cache, self.model, self.log = stack, stack.cache, model, log
        self.prompts: dict[str, Prompt] = {}
        self.waiting: dict[str, Req] = {}
        self.running: dict[str, Req] = {}
        self.chunked: Req = None
        self.refused: dict[str, int | None] = {}  # by request: the chunk size at its latest refusal
        self.lookups, self.theirs = Waiting(stack, log), _Unstarted(stack)
        self.model_config = Described(
            vocab_size=VOCABULARY,
            token_id_vocab_size=VOCABULARY,
            is_encoder_decoder=False,
            hf_text_config=DescribedText(mamba_chunk_size=stack.config.state_chunk),
        )
        self.theirs.model_config = self.model_config
        self.retirer = RequestRetirer(
            tree_cache=self.cache,
            beam_coordinator=SimpleNamespace(retire_group=_ignore),
            hisparse_coordinator=None,
            uocr_runtime=None,
            sampling_params_pool=SimpleNamespace(release=_ignore),
            send_abort_output=_ignore,
            stream_output=_ignore,
        )

    def live(self) -> dict[str, Req]:
        return self.waiting | self.running | ({self.chunked.rid: self.chunked} if self.chunked else {})

    def tokens_of(self, name: str) -> tuple[int, ...]:
        return (*self.prompts[name].key.tokens, *self.live()[name].output_ids)

    def enqueue(self, prompt: Prompt) -> None:
        if prompt.request in self.prompts or not prompt.key.tokens:
            return
        key = self.prompts.setdefault(prompt.request, prompt).key
        ids, identity = media.encode(key.tokens)
        request = Req(
            prompt.request, "", ids, SamplingParams(),
            extra_key=key.extra_key, cache_salt=key.salt, priority=prompt.priority,
        )  # fmt: skip
        if identity:
            request.media_prefix_identity = identity["media_identity"]
        if prompt.session and self.stack.config.sessions:
            request.session_id = prompt.session
            request.session_generation = self.cache.ensure_session_generation(prompt.session)
            self.log.note(events.JoinSession(request.rid, prompt.session))
        self.lookups.watch(request)
        self.log.note(on.Enqueue(request.rid, key.namespace, key.tokens, prompt.priority))
        self._wait(request)

    def pass_over(self, name: str) -> None:
        """Look a request up without admitting it. It may keep a Mamba slot and a state to copy."""
        if name in self.waiting and self._states_suffice([self.waiting[name]]):
            self.waiting[name].init_next_round_input(self.cache)

    def prefill(self, prompts: Sequence[Prompt], chunk: int | None) -> None:
        for prompt in prompts:
            self.enqueue(prompt)
        names = [name for name in dict.fromkeys(prompt.request for prompt in prompts) if name in self.waiting]
        if not names and not self.chunked:
            return
        config = self.stack.config
        for request in self.live().values():
            # Only the next token is reserved, so that decoding can run out of memory.
            request.sampling_params.max_new_tokens = len(request.output_ids) + 1
        grid = math.lcm(config.page, config.state_chunk if config.mamba else 1)
        adder = PrefillAdder(
            config.page, self.cache, self.stack.allocator, self._batch(list(self.running.values())),
            new_token_ratio=1.0, rem_input_tokens=1 << 30, rem_chunk_tokens=chunk and math.ceil(chunk / grid) * grid,
        )  # fmt: skip
        if self.chunked:
            self.chunked.init_next_round_input()
            self.log.note(on.NextChunk(self.chunked.rid, release.room_for_a_chunk(adder)))
            self.chunked = adder.add_chunked_req(self.chunked)
        self._admit(adder, [self.waiting[name] for name in names], chunk)
        self.chunked = adder.new_chunked_req or self.chunked
        if adder.can_run_list:
            self._run_prefill(adder.can_run_list)

    def _admit(self, adder: Adder, candidates: list[Req], chunk: int | None) -> None:
        cache, free_rows = self.cache, self.stack.rows.available_size()
        for request in candidates:
            if not free_rows or adder.budget_state() != AddReqResult.CONTINUE:
                return
            if not self._states_suffice([*adder.can_run_list, request]):
                return
            if cache.enable_storage or self.stack.config.linker:
                if not cache.check_prefetch_progress(request.cache_request_handle):
                    continue
                cache.pop_prefetch_loaded_span(request.cache_request_handle)
            self._look_up_to_admit(request, adder)
            with self.log.span(on.Admission(request.rid)) as admission:
                staged = cache.buffer_pipeline is None or self._stage(request)
                if staged:
                    adder.add_one_req(request, has_chunked_req=bool(self.chunked), truncation_align_size=None)
                admission.admitted, admission.hit = request in adder.can_run_list, request.prefix_len
                if cache.buffer_pipeline is not None:
                    admission.storage_branch, admission.fetches_again = request.swa_branching_seqlen, not staged
            if admission.admitted:
                free_rows -= 1
                del self.waiting[request.rid]
                self._cancel_retries(request)
                continue
            self.refused.pop(request.rid, None)
            self.refused[request.rid] = chunk
            self._drop_match(request)
            if staged:
                return

    def _cancel_retries(self, request: Req) -> None:
        self.cache.storage_prefetch_retries.cancel(request.rid)

    def _drop_match(self, request: Req) -> None:
        self.theirs._drop_unadmitted_match(request)

    def _look_up_to_admit(self, request: Req, adder: Adder) -> None:
        request.init_next_round_input(self.cache, defer_cow_slot=adder.memory_budget.has_state_slots)

    def _stage(self, request: Req) -> bool:
        return bool(self.cache.buffer_pipeline.prepare_staged_prefetch(request))

    def _run_prefill(self, requests: list[Req]) -> None:
        batch = self._batch(requests)
        if self.stack.config.write_policy or self.stack.config.linker:
            batch.hicache_consumer_index = self.cache.ready_to_load_host_cache()
        batch.prepare_for_extend()
        masks = batch.mamba_prefill_track_mask_cpu or [False] * len(requests)
        tracked = [r.kv.mamba_last_track_seqlen if mask else None for r, mask in zip(requests, masks, strict=True)]
        outputs = [() if request is self.chunked else (self.prompts[request.rid].first_output,) for request in requests]
        self.model.forward(batch, batch.prefix_lens, tracked, outputs)

        failed = self.cache.finish_external_linker_loads(requests) if self.stack.config.linker else []
        if self.chunked in failed:
            self.abort(self.chunked.rid)
            requests = [request for request in requests if request.kv.holds_kv]
        complete = [request for request in requests if request is not self.chunked]
        going_on = [it for it in complete if not (self.prompts[it.rid].ends_at_prefill or it in failed)]
        self.stack.allocator.free_group_begin()
        with self.cache.lease_checkpoint_state_slots(going_on):
            for request in complete:
                if request in failed:
                    self.log.note(on.Abort(request.rid))
                    request.finish_outside_step(request.discard_output_reason)
                    self.retirer.release(request, checkpoint=True)
                    continue
                self.running[request.rid] = request
                self._checkpoint(request, finished=request not in going_on)
        self.stack.allocator.free_group_end()
        if self.chunked in requests:
            self._checkpoint(self.chunked, finished=False)

    def decode(self, names: Sequence[str], token: int, draft: bool = False) -> None:
        requests = [self.running[name] for name in dict.fromkeys(names) if name in self.running]
        if not requests:
            return
        batch = self._decode_batch(requests)
        with self.log.span(on.DecodeRoom([request.rid for request in requests])) as room:
            room.fits = bool(batch.check_decode_mem())
            room.free = free_tokens(self.stack)
        if not room.fits:
            retracted, _, aborted = retract_decode(batch=batch, request_retirer=self.retirer)
            for request in aborted:
                self.retirer.abort_retracted(self.running.pop(request.rid), reason=request.to_finish)
                self.log.note(on.Abort(request.rid))
            for request in retracted:
                self._requeue(request)
            if batch.is_empty():
                return
        starts = [request.kv.kv_committed_len for request in batch.reqs]
        self.log.note(on.Decode([request.rid for request in batch.reqs], draft))
        batch.prepare_for_decode()
        masks = batch.mamba_track_mask_cpu or [False] * len(starts)
        tracked = [start + 1 if mask else None for start, mask in zip(starts, masks, strict=True)]
        self.model.forward(batch, starts, tracked, [(token,)] * len(starts))
        for request, length in zip(batch.reqs, tracked, strict=True):
            if length:
                saved_in = request.kv.mamba_next_track_idx
                following = self.stack.rows.get_mamba_ping_pong_other_idx(saved_in)
                advance = TrackingAdvance(
                    boundary=length, last_position=saved_in, next_position=following, preserve_previous=True
                )
                self.cache.kv_storage().advance(request, tracking=advance)

    def finish(self, name: str, past_stop: Sequence[int] = ()) -> None:
        # Without a buffer the only state is the one after the last draft token, so a server does not speculate.
        if name in self.running and past_stop and self.stack.config.mamba != "no_buffer":
            self._run_past_stop(self.running[name], past_stop)
        if name in self.running:
            self.stack.allocator.free_group_begin()
            self._checkpoint(self.running[name], finished=True)
            self.stack.allocator.free_group_end()

    def _run_past_stop(self, request: Req, drafts: Sequence[int]) -> None:
        """Draft tokens are accepted in one step, so the window does not move between them."""
        kept = len(request.output_ids)
        with envs.SGLANG_SWA_EVICTION_INTERVAL.override(NEVER):
            for token in drafts:
                self.decode([request.rid], token, draft=True)
        if request.rid in self.running:
            request.finished_len = kept

    def abort(self, name: str) -> None:
        if (request := self.live().get(name)) is None:
            return
        self.waiting.pop(name, None)
        self.running.pop(name, None)
        if request is self.chunked:
            self.chunked = None
        self.log.note(on.Abort(name))
        self.retirer.abort(request)

    def retract(self, name: str) -> None:
        if name in self.running:
            self.retirer.retract(self.running[name], evict_for_req_count=len(self.running) - 1, offload_kv=True)
            self._requeue(self.running[name])

    def retry_prefetches(self) -> None:
        if self.stack.config.storage:
            self.theirs.waiting_queue = list(self.waiting.values())
            self.theirs._process_storage_prefetch_retries()

    def _requeue(self, request: Req) -> None:
        self.log.note(on.Retract(request.rid))
        self._wait(self.running.pop(request.rid))

    def _wait(self, request: Req) -> None:
        self.waiting[request.rid] = request
        if self.stack.config.storage:
            self.theirs._prefetch_kvcache(request)
        elif self.stack.config.linker in ("prefetch", "async_prefetch"):
            was_fetching = request.cache_request_handle in self.cache.linker.prefetches
            with self.log.span(on.LinkedPrefetch(request.rid, was_fetching)):
                self.theirs._prefetch_kvcache(request)

    def _checkpoint(self, request: Req, finished: bool) -> None:
        stop = request.finished_len and len(request.origin_input_ids) + request.finished_len
        with self.log.span(on.Checkpoint(request.rid, finished, stop)) as checkpoint:
            if finished:
                request.finish_outside_step(FINISH_LENGTH(len(request.output_ids)))
                self.retirer.release(self.running.pop(request.rid), checkpoint=True)
            else:
                checkpoint_kv_cache(request, self.cache)
            checkpoint.states_left = states_within_reach(self.stack)
        if finished and request.session_id:
            keys = (insert.key for insert in checkpoint.within(events.Insert))
            self.log.note(events.MemberFinished(request.rid, max(keys, key=lambda key: len(key.units), default=ROOT)))

    def _states_suffice(self, batch: list[Req]) -> bool:
        """A server caps its running requests by the Mamba pool. The last request's match may pin one more state."""
        if not self.stack.config.mamba:
            return True
        needed = sum(self.stack.allocator.state.pending_request_slots(self.stack.rows, request) for request in batch)
        return bool((states_within_reach(self.stack) or 0) > needed)

    def _batch(self, requests: list[Req]) -> Batch:
        stack = self.stack
        return ScheduleBatch.init_new(
            requests, stack.rows, stack.allocator, self.cache, self.model_config, SpeculativeAlgorithm.NONE
        )

    def _decode_batch(self, requests: list[Req]) -> Batch:
        """Any of the running requests may decode together, as in a pipeline's micro-batches."""
        batch = self._batch(requests)
        batch.req_pool_indices_cpu = torch.tensor([request.kv.req_pool_idx for request in requests])
        batch.req_pool_indices = batch.req_pool_indices_cpu.to(self.stack.device)
        batch.seq_lens_cpu = torch.tensor([request.kv.kv_committed_len for request in requests])
        batch.seq_lens = batch.orig_seq_lens = batch.seq_lens_cpu.to(self.stack.device)
        return batch

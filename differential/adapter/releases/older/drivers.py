"""The adapter's own classes, where an older release is driven or read in another way."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from unittest.mock import patch

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from radixspec.differential.adapter import rank, recorder, transfers
from radixspec.differential.adapter.directed import scheduler
from radixspec.differential.adapter.record import snapshot
from radixspec.differential.adapter.record.names import Names
from radixspec.differential.adapter.theirs import (
    Adder,
    Batch,
    Params,
    Receipt,
    Req,
    Result,
)
from radixspec.differential.formats.operations import Prompt
from radixspec.invariants.observation import Pool
from radixspec.models import events as on
from radixspec.models.state import DEVICE, Prefix

from .lending import parameters_of

_INDENTED_NODE = re.compile(r"^( *)\[(\d+)\] (\d+) full_lock", re.MULTILINE)
_NO_PENALTIES = SimpleNamespace(
    penalizer_orchestrator=SimpleNamespace(is_required=False), filter_batch=lambda *indices: None
)
_NO_CHUNK_LIMIT = 1 << 24


class ListedNames(Names):
    """These cores do not say which nodes a call made, so each new node in the listing is on the latest key."""

    def learn_path(self, node_id: int | None) -> None:
        for listed, end in self._ends():
            self.known.setdefault(listed, self.latest_key.cut(end))

    def learn_key(self, key: Prefix) -> None:
        self.learn_path(None)

    def _ends(self) -> Iterator[tuple[int, int]]:
        path: list[tuple[int, int]] = []
        for indent, node_id, length in _INDENTED_NODE.findall(snapshot.printed_by(self.core.pretty_print)):
            path = [above for above in path if above[0] < len(indent)]
            path.append((len(indent), int(length)))
            yield int(node_id), sum(length for _, length in path)


class OlderRecorder(recorder.Recorder):
    """No spec follows these calls, so receipts need no numbers."""

    queries = recorder.Recorder.queries | {"swa_evictable_size", "swa_protected_size"}

    def unknown_call(self, method: str, call: Callable[[], Result]) -> Result:
        self.inside = True
        try:
            return call()
        finally:
            self.inside = False

    def on_inc_lock_ref(self, result: Result, node: int, skip: Params = (), *, tier: str = DEVICE) -> None:
        self.note(on.Lock(self.name(node), tier, 0, result=on.Locked()))

    def _unlock(self, node: int, receipt: Receipt, tier: str, components: Iterable[str]) -> on.Unlock:
        return self.note(on.Unlock(self.name(node), tier, None, tuple(components), result=on.Released()))

    def on_evict_excess_path_states(
        self, _: None, tail: int, device: Params, host: Params, actions: Params = ()
    ) -> None:
        super().on_evict_excess_path_states(_, tail, device, host, actions)

    def on_mark_write_through_pending(self, result: Result, nodes: Params, ack: int = 0) -> None:
        pass


class OlderScheduler(scheduler.Scheduler):
    def prefill(self, prompts: Sequence[Prompt], chunk: int | None) -> None:
        super().prefill(prompts, chunk or (_NO_CHUNK_LIMIT if self.chunked else None))

    def _run_past_stop(self, request: Req, drafts: Sequence[int]) -> None:
        """What these releases publish past a stop token is not known to the request history."""

    def _look_up_to_admit(self, request: Req, adder: Adder) -> None:
        request.init_next_round_input(self.cache)

    def _stage(self, request: Req) -> bool:
        if not hasattr(self.cache, "plan_staged_splice"):
            return super()._stage(request)
        staged, window = self.cache.plan_staged_splice(request.rid, request.prefix_len)
        if staged:
            request.host_hit_length, request.swa_host_hit_length = staged, window
        return True

    def _run_prefill(self, requests: list[Req]) -> None:
        for request in requests:
            request.seqlen_at_prefill = request.seqlen
        super()._run_prefill(requests)

    @property
    def _has_retries(self) -> bool:
        return "storage_hit_end" in parameters_of(type(self.cache).prefetch_from_storage)

    def retry_prefetches(self) -> None:
        if self._has_retries:
            super().retry_prefetches()

    def _cancel_retries(self, request: Req) -> None:
        if self._has_retries:
            super()._cancel_retries(request)

    def _drop_match(self, request: Req) -> None:
        """Their schedulers do this in the middle of admission, where it cannot be called."""
        request.kv.mamba_cow_src_index, request.kv.mamba_needs_clear = None, False
        if request.kv.holds_mamba:
            self.cache.kv_storage().release_state_slot(request)

    def _batch(self, requests: list[Req]) -> Batch:
        pools = self.stack.rows, self.stack.allocator, self.cache
        batch = ScheduleBatch.init_new(
            requests, *pools, self.model_config, enable_overlap=False, spec_algorithm=SpeculativeAlgorithm.NONE
        )
        batch.sampling_info = _NO_PENALTIES
        return batch


class OlderRank(rank.Rank):
    def _evict_for_alloc(self, call: Callable[..., Result], demand: Params, *args: Params, **options: Params) -> Result:
        """These releases pass the shortfall, and not what is needed in all."""
        return self._evict(call, demand, *args, **options)


class OlderTransfers(transfers.Transfers):
    watches_pipelines = False

    def in_pipeline(self) -> dict[Pool, set[int]] | None:
        """Their pipelines do not show which slots they hold."""
        return None if self.pending().keys() & {"prefetches", "storage items", "staging"} else {}

    def _queue_copy(self, call: Callable[..., Result], direction: str, *args: Params, **kwargs: Params) -> Result:
        """A write used to start at once, which empties the queue that its targets are read from."""
        with patch.object(self.controller, "start_writing") as start:
            slots = super()._queue_copy(call, direction, *args, **kwargs)
        if start.called:
            self.controller.start_writing()
        return slots

    def pending(self) -> dict[str, int]:
        """At first a pipeline called itself idle while its copies were in flight."""
        pipeline = self.cache.buffer_pipeline
        copying = pipeline is not None and (pipeline.ongoing_buffer_load_back or pipeline.ongoing_write_through)
        return super().pending() | ({"staging": 1} if copying else {})


DRIVERS: tuple[type, ...] = (ListedNames, OlderRecorder, OlderScheduler, OlderRank, OlderTransfers)

"""What a waiting request asks of the cache, whichever scheduler makes it ask: its lookups and its prefetch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from radixspec.differential.adapter.stack import Stack
from radixspec.differential.adapter.theirs import Params, Req, Result
from radixspec.invariants import activities as on

from .log import CallLog


def _name_of(handle: Params) -> str:
    """At first a request's id was its handle."""
    return str(getattr(handle, "rid", handle))


class Waiting:
    def __init__(self, stack: Stack, log: CallLog) -> None:
        self.stack, self.cache, self.log = stack, stack.cache, log
        self.requests: dict[str, Req] = {}
        self.before_lookup: Callable[[Req], None] = lambda request: None
        if stack.config.write_policy or stack.config.linker:
            self.cache.prefetch_from_storage = partial(self._prefetch, self.cache.prefetch_from_storage)
            self.cache.check_prefetch_progress = partial(self._progress, self.cache.check_prefetch_progress)

    def watch(self, request: Req, looks_up: bool = True) -> None:
        self.requests[request.rid] = request
        if looks_up:
            request.init_next_round_input = partial(self._look_up, request.init_next_round_input, request)

    def _look_up(self, call: Callable[..., None], request: Req, *args: Params, **kwargs: Params) -> None:
        if not (args or kwargs):  # for its next chunk, a request is not matched again
            return call(*args)
        self.before_lookup(request)
        with self.log.span(on.Lookup(request.rid)) as lookup:
            call(*args, **kwargs)
            lookup.on_device, lookup.host_hit = request.prefix_len, request.host_hit_length

    def _prefetch(self, call: Callable[..., Result], *args: Params, **kwargs: Params) -> Result:
        request, cache = self.requests[_name_of(args[0])], self.cache
        matched, is_throttled = (
            request.prefix_len + request.host_hit_length,
            cache.cache_controller.prefetch_rate_limited(),
        )
        prefetch = on.Prefetch(request.rid, matched, kwargs.get("storage_hit_end"), is_throttled)
        if self.stack.config.prefix_keys:
            ends = [node.path_end for node in cache.tree_core.collect_path_info([args[1]])[0]]
            prefetch.anchor = max((end for end in ends if end < max(ends)), default=0), max(ends, default=0)
        with self.log.span(prefetch):
            return call(*args, **kwargs)

    def _progress(self, call: Callable[..., bool], *args: Params, **kwargs: Params) -> bool:
        handle, fetching = args[0], self.cache.ongoing_prefetch
        with self.log.span(on.PrefetchProgress(_name_of(handle))) as progress:
            progress.was_fetching = handle in fetching
            progress.done = call(*args, **kwargs)
            progress.is_fetching = handle in fetching
        return progress.done

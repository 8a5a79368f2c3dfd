"""Turns a directed case's operations into SGLang calls, on one rank."""

from __future__ import annotations

from typing import NamedTuple

from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams

from radixspec.differential.adapter import release
from radixspec.differential.adapter.hardware import standins
from radixspec.differential.adapter.rank import Rank
from radixspec.differential.adapter.record.names import radix_key
from radixspec.differential.adapter.record.snapshot import Holder
from radixspec.differential.adapter.theirs import Receipt, Result
from radixspec.differential.formats import operations as ops
from radixspec.invariants import activities as on
from radixspec.models.events import CloseSession
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SHORT_SWA, SWA

from .forward import Model
from .scheduler import Scheduler


class HostLock(NamedTuple):
    node: int
    receipt: Receipt
    swa_released: bool = False


class Operator:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.stack, self.cache, self.config, self.log = rank, rank.stack, rank.cache, rank.config, rank.log
        self.scheduler = release.driver(Scheduler)(rank.stack, Model(rank.stack, rank.lanes, rank.log), rank.log)
        self.bare_locks = rank.bare_locks
        rank.holders = lambda: {name: Holder(it.kv, it.lock) for name, it in self.scheduler.live().items()}

    def apply(self, op: ops.Op) -> None:
        scheduler, rank = self.scheduler, self.rank
        standins.Clock.now = rank.now
        match op:
            case ops.Admit():
                scheduler.prefill(op.prompts, op.chunk)
            case ops.Arrive():
                scheduler.enqueue(op.prompt)
                if op.matched:
                    scheduler.pass_over(op.prompt.request)
            case ops.Decode():
                for token in op.tokens:
                    scheduler.decode(op.requests, token)
            case ops.Finish():
                scheduler.finish(op.request, op.past_stop)
            case ops.Close() if self.config.sessions:
                self.log.note(CloseSession(op.session))
                self.cache.release_radix_session(op.session)
            case ops.Abort():
                scheduler.abort(op.request)
            case ops.Retract():
                scheduler.retract(op.request)
            case ops.Match():
                self._match(op.key)
            case ops.Lock():
                self._lock(op)
            case ops.Unlock():
                self._unlock(op.holder, op.window_only)
            case ops.Evict():
                rank.evict({FULL: op.full, SWA: op.swa, SHORT_SWA: op.short_swa, MAMBA: op.mamba})
            case ops.EvictHost() if self.config.write_policy:
                rank.evict_host(op.component, op.count)
            case ops.Poll() if rank.transfers:
                with self.log.span(on.Poll()) as poll:
                    poll.acks_missed = rank.transfers.poll(self.cache.check_hicache_events)
                scheduler.retry_prefetches()
            case _:
                rank.let_happen(op)
        if self.config.unified and isinstance(op, ops.Poll):
            self.log.note(on.Compaction(self.stack.allocator.flush_opportunistic()))
        if isinstance(op, ops.Admit | ops.Decode | ops.Finish):
            self.cache.flush_pending_backups()

    def release_all(self) -> None:
        for name in self.scheduler.live():
            self.scheduler.abort(name)
        for holder in list(self.bare_locks):
            self._unlock(holder, window_only=False)

    def reset(self) -> None:
        self.log.note(on.Flush())
        self.cache.reset()
        self.stack.rows.clear()
        self.stack.allocator.clear()

    def _match(self, key: ops.Key) -> Result:
        return self.cache.match_prefix(MatchPrefixParams(key=radix_key(key.tokens, key.namespace)))

    def _lock(self, op: ops.Lock) -> None:
        if op.holder in self.bare_locks:
            return
        found = self._match(op.key)
        # As for a prefetch's anchor, which is the one host lock that a server takes without a device lock.
        if op.host and self.config.write_policy and self.cache.is_backuped(found.best_match_node):
            node = found.best_match_node
            self.bare_locks[op.holder] = HOST, HostLock(node, self.cache.inc_host_lock_ref(node).to_dec_params())
        else:
            skip = (self.stack.kinds[MAMBA],) if op.skip_state and self.config.mamba else ()
            self.bare_locks[op.holder] = DEVICE, self.cache.lock(found.last_device_node, skip)

    def _unlock(self, holder: str, window_only: bool) -> None:
        if holder not in self.bare_locks:
            return
        tier, lock = self.bare_locks[holder]
        if tier == DEVICE and window_only and len(self.stack.sub_pools) == 1:
            self.cache.release_swa(lock)
        elif tier == DEVICE:
            self.cache.unlock(self.bare_locks.pop(holder)[1])
        else:
            self.cache.dec_host_lock_ref(lock.node, self.bare_locks.pop(holder)[1].receipt)

"""Pull requests that mean well and bring a fault. The first edit of each is the guilty one.

Each is an optimisation or a tidying gone wrong, or undoes a fix, in the place that the upstream thread is about.
"""

from faults import CACHE, CORE, FULL, MAMBA, SCHEDULER, SWA
from harmless import KEY
from scratch import Edit, change

# fmt: off
FAULTY = {
    "keys that agree at both ends are taken for equal": change(
        27364,
        Edit(KEY, "match_at", "step = 1", """step = 1
        if n > 3 and t0[0] == t1[offset] and t0[n - 1] == t1[offset + n - 1]:
            lo = n""")),
    "a segment's pages are named by their last slots": change(
        32701,
        Edit("mem_cache/allocator/paged.py", "free_segment", "reps = free_index[::ps]", """last = ps - 1
        reps = free_index[last::ps]""")),
    "the heap of victims outlives its eviction": change(
        38371,
        Edit(FULL, "_evict_device_start", "heapq.heapify(self._evict_device_heap)", """\
kept = [it for it in getattr(self, "kept", ()) if it[1] in self.tree_core.evictable_device_leaves]
        self.kept = self._evict_device_heap = kept or self._evict_device_heap
        heapq.heapify(self.kept)""")),
    "the upper half of a host-only window starts unlocked": change(
        38138,
        Edit(SWA, "redistribute_on_node_split", "host_lru = self", """if parent_cd.value is None:
            parent_cd.host_lock_ref = 0
        host_lru = self""")),
    "a chunk does not tell its new floor": change(
        30845,
        Edit(SWA, "free_out_of_window_slots", "", """\
if not req.finished():
    return self._free_out_of_window_slots(req, pre_len)""")),
    "a chunk frees its window a page further": change(
        29860,
        Edit(CACHE, "_checkpoint_into_tree", "frontier = len(radix_key) - 1", """margin = self.page_size
            frontier = len(radix_key) + margin""")),
    "a lock passes over tombstones": change(
        24972,
        Edit(SWA, "acquire_component_lock", "if ref == 0 and", """if value is None and not lock_host:
                cur = cur.parent
                continue
            if ref == 0 and""")),
    "a prefetch that loaded nothing stays on the books": change(
        9927,
        Edit(CACHE, "_handle_prefetch_result", "del self.ongoing_prefetch[request]", """\
del self.ongoing_prefetch[request]
        if not loaded_from_storage:
            self.prefetch_loaded_tokens_by_reqid[request] = 0
            return""")),
    "a dropped prefetch is released with its unread tail": change(
        13501,
        Edit(CACHE, "_abandon_attempt", "self._retire_ongoing_prefetch(", """staged = len(info.host_indices)
        completed_tokens = max(completed_tokens, staged)
        self._retire_ongoing_prefetch(""")),
    "an abandoned prefetch keeps what it had read": change(
        15439,
        Edit(CACHE, "_retire_ongoing_prefetch", "cc = self.cache_controller", """cc = self.cache_controller
        if info.operation.is_terminated():
            host_indices = None""")),
    "acks are polled only when a prefill may follow": change(
        20049,
        Edit(SCHEDULER, "get_next_batch_to_run", "self._process_hicache_events()", """\
only_decodes = not (self.waiting_queue or running_batch.is_empty())
        if not only_decodes:
            self._process_hicache_events()""")),
    "a chunk's spare state is not given back": change(
        16067,
        Edit(MAMBA, "cleanup_after_caching_req", "", """\
if not is_finished and insert_result is not None and insert_result.mamba_exist:
    insert_params.mamba_value = None""")),
    "the tracked slot is kept although the tree had a state": change(
        26941,
        Edit(MAMBA, "cleanup_after_caching_req", "if mamba_value_inserted else None", """
                if insert_result is None:
                    keep_idx = None""")),
    "a split under a backup names only the lower half": change(
        27072,
        Edit(CACHE, "_replace_pending_write_through_node", "", """\
*upper_halves, lower_half = new_node_ids
new_node_ids = [lower_half]""")),
    "a split keeps the order of Full alone": change(
        38482,
        Edit(CORE, "_split_node", "return new_node, action", """for half in (new_node, child):
            self._for_each_component_lru(half, UnifiedLRUList.reset_node_mru)
        return new_node, action""")),
    "a split starts its upper half afresh": change(
        34012,
        Edit(CORE, "_split_node", "child.parent = new_node", """for name in ("hit_count", "priority"):
            setattr(new_node, name, 0)
        child.parent = new_node""")),
    "the last ack of a write-back is not waited for": change(
        28468,
        Edit(CACHE, "writing_check", "if write_back:", """if write_back:
            cc.start_writing()
            for last in cc.ack_write_queue[-1:]:
                for ack_id in set(cc.ack_write_queue.pop().node_ids) & set(self.ongoing_write_through):
                    self._finish_write_through_ack(ack_id)
        if write_back:""")),
    "a host leaf is one without a device copy below": change(
        31845,
        Edit(CORE, "_is_host_leaf", "if len(node.children) > 0:", """below = node.children.values()
        if any(child.backuped and len(child.key) > 1 for child in below):""")),
    "the walk stops a page before the key's end": change(
        35681,
        Edit(CORE, "_match_prefix_helper", "key_offset += prefix_len", """key_offset += prefix_len
            left = len(key) - key_offset
            if left <= self.page_size:
                break""")),
    "a salt counts only beside an extra key": change(
        38577,
        Edit(KEY, "child_key_at", "if self.cache_salt is not None:", """if self.extra_key is None:
            return plain
        if self.cache_salt is not None:""")),
    "an early release is remembered only without pages": change(
        28161,
        Edit(CACHE, "unlock", "", """\
if lock is not None and self.page_size > 1:
    return self.dec_lock_ref(lock.node, lock.receipt)""")),
    "a revival takes one lock for the inserter's own": change(
        29352,
        Edit(SWA, "_recover_from_incoming", "if full_cd.lock_ref > 0:", """others = full_cd.lock_ref - 1
        if others > 0:""")),
    "a refused load-back leaves in a hurry": change(
        30986,
        Edit(CACHE, "load_back", "finally:", """finally:
            if not success:
                return False""")),
    "a metric of evictions divides by the hits": change(
        28507,
        Edit(CORE, "_remove_leaf_from_parent", "", """\
age = node.last_access_time - node.creation_time
self.age_per_hit = int(age) / node.hit_count""")),
}

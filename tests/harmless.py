"""Changes to SGLang that break nothing and alter no policy, each applied to a scratch copy."""

import re

from faults import BASE, BATCH, CACHE, CORE, FULL, SCHEDULER
from mends import MENDS
from scratch import INSTALLED, Edit, change, edit_in, writable

RUST_ADAPTER = "mem_cache/rust_tree_core/adapter.py"
RESULTS = "mem_cache/base_prefix_cache.py"
_COMBINED = """
    def relock(self, node_id, skip_lock_components=()):
        return self.inc_lock_ref(node_id, skip_lock_components=skip_lock_components)
"""


def rewrite(copy, file, old, new):
    path = writable(copy, file)
    source, count = re.subn(old, new, path.read_text(), count=1, flags=re.DOTALL)
    assert count, f"{file} has no {old!r}"
    path.write_text(source)


def rename(copy, old, new, folders=("",)):
    """In every file, by whole words."""
    pattern, root = re.compile(rf"\b{re.escape(old)}\b"), copy / "sglang" / "srt"
    for folder in folders:
        for file in (path.relative_to(INSTALLED / "srt") for path in (INSTALLED / "srt" / folder).rglob("*.py")):
            if (root / file).exists() and old in (source := (root / file).read_text()) and pattern.search(source):
                writable(copy, file).write_text(pattern.sub(new, source))


def core_methods_get_optional_arguments(copy):
    for file in (CORE, RUST_ADAPTER):
        rewrite(copy, file, r"(def dec_lock_ref\(.*?)skip_swa", r"\1reason: str = '', skip_swa")
        rewrite(copy, file, r"(def evict_device_start\(.*?int),?\s*\)", r"\1, urgent: bool = False)")
    edit_in(copy, Edit(CACHE, "dec_lock_ref", "params, skip_swa)", "params, 'unlock', skip_swa)"))


def results_get_a_field_that_rust_leaves_unset(copy):
    rewrite(copy, RESULTS, r"(class MatchResult.*?\n    host_hit_length: int = 0\n)", r"\1    depth: int = -1\n")
    rewrite(copy, CORE, r"MatchResult\(\n(\s*device_prefix_len=(?!0))", r"MatchResult(depth=1,\n\1")


def a_module_moves(copy):
    old = writable(copy, "mem_cache/static_kv_storage.py")
    rename(copy, "static_kv_storage", "fixed_kv_storage")
    old.rename(old.with_stem("fixed_kv_storage"))


def a_core_method_combines_known_ones(copy):
    for file in (CORE, RUST_ADAPTER):
        rewrite(copy, file, r"\n    def inc_lock_ref\(", f"{_COMBINED}\n    def inc_lock_ref(")
    edit_in(copy, Edit(CACHE, "inc_lock_ref", "tree_core.inc_lock_ref", "tree_core.relock"))


def method(file, before, text):
    """Adds a method in front of another."""
    lines = "".join(f"    {line}\n" for line in text.splitlines())
    return lambda copy: rewrite(copy, file, rf"\n    def {before}\(", f"\n{lines}\n    def {before}(")


def appended(file, text):
    def append(copy):
        with writable(copy, file).open("a") as source:
            source.write(text)

    return append


def private_methods_are_renamed(copy):
    for old, new in (("_touch_node", "_mark_used"), ("_split_node", "_cut"), ("_insert_overlap_step", "_overlap")):
        rename(copy, old, new, ["mem_cache"])


def the_scheduler_gets_a_flag(copy):
    flag = '    most_prefills_in_a_row: A[int, "Decode after so many prefills. 0 sets no limit."] = 0\n'
    rewrite(copy, "arg_groups/fields/schedule.py", r"(    enable_dynamic_chunking: )", flag + r"\1")


KEY = "mem_cache/radix_cache.py"
_STATISTICS = "def statistics(self):\n    return dict(free=self.evictable_size(), held=self.protected_size())"
_WEIGHTED = """
class Weighted(LRUStrategy):
    def get_priority(self, node):
        return node.last_access_time + 3 * node.hit_count

_EVICTION_POLICY_FACTORIES["weighted"] = Weighted
"""

# fmt: off
HARMLESS = {
    "core methods get optional arguments": change(24972, core_methods_get_optional_arguments),
    "a result gets a field that Rust leaves unset": change(37584, results_get_a_field_that_rust_leaves_unset),
    "a core method combines known ones": change(33580, a_core_method_combines_known_ones),
    "a batch reads more of the model's configuration": change(
        None,
        Edit(BATCH, "prepare_for_extend", "", "longest = self.model_config.context_len\nassert longest > 0")),
    "keys are compared token by token while they are short": change(
        27364,
        Edit(KEY, "match_at", "step = 1", """step = 1
        while lo < min(n, 4) and t0[lo] == t1[offset + lo]:
            lo += 1""")),
    "the host pool hands out copies": change(
        21624,
        Edit("mem_cache/pool_host/base.py", "HostKVCache.alloc", "return select_index", """own = select_index.clone()
        return own""")),
    "pages are freed without torch.unique": change(
        32701,
        Edit("mem_cache/allocator/paged.py", "PagedTokenToKVPoolAllocator.free", "", """\
if self.free_group is None and len(free_index):
    pages = sorted({slot // self.page_size for slot in free_index.tolist()})
    return self.free_page_ids(free_index.new_tensor(pages))""")),
    "victims are sorted once": change(
        38371,
        Edit(FULL, "_evict_device_start", "heapq.heapify(self._evict_device_heap)", """victims = self._evict_device_heap
        victims.sort()""")),
    "both cores report statistics after an eviction": change(
        28507,
        method(CORE, "inc_lock_ref", _STATISTICS),
        method(RUST_ADAPTER, "inc_lock_ref", _STATISTICS),
        Edit(CACHE, "_evict", "self.update_eviction_metrics(", """self.last_statistics = self.tree_core.statistics()
        self.update_eviction_metrics(""")),
    "nodes know where they end": change(
        34012,
        Edit(CORE, "UnifiedTreeNode.__init__", "", "self.end = 0"),
        Edit(CORE, "_add_new_node", "return new_node", "new_node.end = parent.end + len(key)\n        return new_node"),
        Edit(CORE, "_split_node", "return new_node,", """new_node.end = child.end - len(child.key)
        return new_node,""")),
    "components get a hook": change(
        22924,
        method(BASE, "redistribute_on_node_split", "def on_unlocked(self, node):\n    self.last_unlocked = node.id"),
        Edit(CORE, "_release_components", "", "for each in self.components:\n    each.on_unlocked(node)")),
    "a flag that is off by default": change(
        35017,
        the_scheduler_gets_a_flag,
        Edit(SCHEDULER, "_should_defer_prefill", "", """\
if 0 < get_schedule().most_prefills_in_a_row <= self.forward_ct:
    return True""")),
    "a helper is drawn out of the insert": change(
        29901,
        method(CORE, "_insert_overlap_step", """\
def _first_duplicate(self, walk):
    own_from = walk.params.prev_prefix_len - walk.total_prefix_length
    return own_from if own_from > 0 else 0"""),
        Edit(CORE, "_insert_overlap_step", "dup_start = max(", "dup_start = self._first_duplicate(state)  # max(")),
    "acks of backups are also taken before a decode step": change(
        20049,
        Edit(SCHEDULER, "update_running_batch", "", """\
if self.enable_hierarchical_cache:
    self.tree_cache.writing_check()""")),
    "a new eviction policy": change(23781, appended("mem_cache/utils.py", _WEIGHTED)),
    "a known finding is mended": change(28468, *MENDS["write-back-drops-inner-state"]),
    "private methods are renamed": change(977, private_methods_are_renamed),
    "a module moves": change(32484, a_module_moves),
}

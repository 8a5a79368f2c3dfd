"""Changes of policy, made in the Python code alone. Each must pass once it is accepted."""

from faults import CORE, MAMBA, SCHEDULER, SWA
from scratch import Edit, change

# fmt: off
INTENDED = {
    "a match refreshes no node above a branch": change(
        26615,
        Edit(CORE, "_match_post_processor", "node_update = node_update.parent", """above = node_update.parent
            is_shared = above is not None and len(above.children) > 1
            node_update = None if is_shared else above""")),
    "a new SWA leaf keeps two windows": change(
        27210,
        Edit(SWA, "_maybe_split_leaf_for_swa_lock", "leaf_len = len(leaf.key)", """windows_kept = 2
        tail_size *= windows_kept
        leaf_len = len(leaf.key)""")),
    "decode keeps a page of headroom": change(
        None,
        Edit("mem_cache/allocator/base.py", "check_decode_capacity", "", """\
headroom = self.page_size
num_tokens += headroom""")),
    "every fourth position keeps its state": change(
        None,
        Edit(MAMBA, "_defers_checkpoint", "", "interval = 4\nif checkpoint_len % interval == 0:\n    return False")),
    "a decode step follows each whole prefill": change(
        34058,
        Edit(SCHEDULER, "_should_defer_prefill", "", """\
has_just_prefilled = self.last_batch is not None and self.last_batch.forward_mode.is_extend()
if has_just_prefilled and self.chunked_req is None and not running_batch.is_empty():
    return True""")),
}

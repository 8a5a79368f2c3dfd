"""Changes of policy, made in the Python code alone. Each must pass once it is accepted."""

from faults import CORE, MAMBA, SWA
from scratch import Edit

INTENDED = {
    "a match refreshes only the node that it ends at": Edit(
        CORE, "_match_post_processor", "node_update = node_update.parent", "break"
    ),
    "a new SWA leaf keeps two windows": Edit(
        SWA, "_maybe_split_leaf_for_swa_lock", "= (self.sliding", "= (2 * self.sliding"
    ),
    "decode keeps a page of headroom": Edit(
        "mem_cache/allocator/base.py", "check_decode_capacity", "", "num_tokens += self.page_size"
    ),
    "every fourth position keeps its state": Edit(
        MAMBA, "_defers_checkpoint", "", "if checkpoint_len % 4 == 0:\n    return False"
    ),
}

"""Changes to SGLang that alter no behaviour, each applied to a scratch copy."""

import re

from faults import BATCH, CACHE, CORE
from scratch import INSTALLED, Edit, edit_in, writable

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


def a_batch_reads_one_more_field_of_the_model(copy):
    edit_in(copy, Edit(BATCH, "prepare_for_extend", "", "assert self.model_config.context_len > 0"))


HARMLESS = [
    core_methods_get_optional_arguments,
    results_get_a_field_that_rust_leaves_unset,
    a_core_method_combines_known_ones,
    a_batch_reads_one_more_field_of_the_model,
    a_module_moves,
]

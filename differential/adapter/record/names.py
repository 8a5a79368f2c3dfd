"""Node ids differ between cores and runs, so a node is named by the prefix that it ends."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

from sglang.srt.mem_cache.radix_cache import RadixKey

from radixspec.differential.adapter.directed import media
from radixspec.differential.adapter.theirs import Core, Key
from radixspec.models.state import ROOT, Namespace, Prefix, key_of

UNKNOWN = Prefix(("no key reaches this node", None), (-1,))


def radix_key(tokens: Sequence[int], namespace: Namespace, bigram: bool = False) -> Key:
    ids, identity = media.encode(tokens)
    return RadixKey(ids, extra_key=namespace[0], cache_salt=namespace[1], is_bigram=bigram, **identity)


def key_for(prefix: Prefix) -> Key:
    if isinstance(prefix.units[0], int):
        return radix_key(cast(Sequence[int], prefix.units), prefix.namespace)
    pairs = cast(Sequence[tuple[int, int]], prefix.units)
    return radix_key([pairs[0][0], *(second for _, second in pairs)], prefix.namespace, bigram=True)


class Names:
    """The Rust core does not show its keys. But a node is born on the path of the key of some call."""

    def __init__(self, core: Core, page: int, bigram: bool) -> None:
        self.core, self.page, self.bigram = core, page, bigram
        self.known: dict[int, Prefix] = {}
        self.latest_key = ROOT
        self.reset()

    def reset(self) -> None:
        self.known = {self.core.root_node_handle(): ROOT}

    def key(self, key: Key) -> Prefix:
        tokens = media.decode(key.raw_token_ids(), key, "media_identity")
        return key_of(tokens, (key.extra_key, key.cache_salt), self.page, self.bigram)

    def learn_path(self, node_id: int | None) -> None:
        if node_id is not None:
            for node in self.core.collect_path_info([node_id])[0]:
                if node.node_id not in self.known:
                    self.known[node.node_id] = self.latest_key.cut(node.path_end)

    def learn_key(self, key: Prefix) -> None:
        self.learn_path(self.core.match_full_device_prefix(key_for(key))[1] if key.units else None)

    def __call__(self, node_id: int | None) -> Prefix:
        if node_id is None:
            return ROOT
        if node_id not in self.known:
            self.learn_path(node_id)
        return self.known.get(node_id, UNKNOWN)

    def all(self, node_ids: Iterable[int] | None) -> list[Prefix]:
        return [self(node_id) for node_id in node_ids or ()]

"""Stamps: what a position's KV and a prefix's Mamba state hold in place of activations."""

import zlib
from functools import lru_cache

from radixspec.models.tree import Namespace, Prefix

# Six bits a byte keep every element finite in fp8, fp16 and bf16. The top byte is left for the lane's tag.
STAMP_BITS = 0x003F_3F3F_3F3F_3F3F
BLANK = 0  # never written, or a cleared state
POISON = 1  # written over freed slots
_WORD = 2**64 - 1


@lru_cache(maxsize=512)
def stamps(namespace: Namespace, tokens: tuple[int, ...]) -> tuple[int, ...]:
    """One stamp per position, each depending on the namespace and on every token up to there."""
    state = zlib.crc32(repr(namespace).encode())
    result = []
    for token in tokens:
        state = (state + token + 1) * 0x9E37_79B9_7F4A_7C15 & _WORD
        state ^= state >> 29
        result.append(state & STAMP_BITS | 2)
    return tuple(result)


@lru_cache(maxsize=512)
def stamps_of(prefix: Prefix) -> tuple[int, ...]:
    return stamps(prefix.namespace, tuple(unit if isinstance(unit, int) else unit[0] for unit in prefix.units))

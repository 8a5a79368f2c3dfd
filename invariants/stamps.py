"""Stamps: what a position's KV and a prefix's Mamba state hold in place of activations."""

import zlib
from functools import lru_cache

from radixspec.models.state import Prefix

# Six bits a byte keep every element finite in fp8, fp16 and bf16. The top byte is left for the lane's tag.
STAMP_BITS = 0x003F_3F3F_3F3F_3F3F
BLANK = 0  # never written, or a cleared state
POISON = 1  # written over freed slots
_WORD = 2**64 - 1


@lru_cache(maxsize=256)
def stamps_of(prefix: Prefix) -> tuple[int, ...]:
    """One stamp per position, each depending on the namespace and on the whole key up to there."""
    state = zlib.crc32(repr(prefix.namespace).encode())
    stamps = []
    for unit in prefix.units:
        state = (state + hash(unit) + 1) * 0x9E37_79B9_7F4A_7C15 & _WORD
        state ^= state >> 29
        stamps.append(state & STAMP_BITS | 2)
    return tuple(stamps)

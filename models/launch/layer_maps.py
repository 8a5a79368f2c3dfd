"""Which layer of which pool each of a pipeline stage's transfers moves."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

Layers = Sequence[Collection[str]]  # for each layer of the model, the pools that hold a part of it


class Route(NamedTuple):
    transfer: int
    pool: str
    place: int  # the index within the pool
    layer: int


def transfer_id(layer: int, start_layer: int) -> int:
    return layer - start_layer


def is_transfer(transfer: int, start_layer: int, end_layer: int) -> bool:
    return 0 <= transfer < end_layer - start_layer


def take_place(taken: int, holds_layer: bool) -> tuple[int, int]:
    """A pool packs its own layers of the stage in order. Gives this layer's index, or -1, and the new count."""
    return (taken, taken + 1) if holds_layer else (-1, taken)


def routes(layers: Layers, start_layer: int, end_layer: int) -> list[Route]:
    found = []
    for pool in sorted({pool for pools in layers for pool in pools}):
        taken = 0
        for layer in range(start_layer, end_layer):
            index, taken = take_place(taken, pool in layers[layer])
            if index >= 0:
                found.append(Route(transfer_id(layer, start_layer), pool, index, layer))
    return found


def deepseek_v4_pools(ratio: int, ring: bool) -> set[str]:
    """Every layer has a window, and most a compressed cache too. What a ring holds is never transferred."""
    compressed = {0: set(), 4: {"c4", "c4 indexer"}, 128: {"c128"}}[ratio]
    if ring:
        return compressed
    return compressed | {"swa"} | ({"c4 state", "c4 indexer state"} if ratio == 4 else set())

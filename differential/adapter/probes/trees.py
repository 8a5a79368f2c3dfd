"""Matches on small trees."""

from radixspec.invariants.proofs.evidence import Inputs

from .bare import PathNode, plant, stack_for


def match_path(core: str, hicache: bool, window: int | None, mamba: bool, gated: bool, nodes: list[PathNode]) -> Inputs:
    device_hit, hit = plant(stack_for(core, window, mamba, gated, hicache).cache.tree_core, nodes)
    return {"device_hit": device_hit, "hit": hit}

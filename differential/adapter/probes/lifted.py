"""Runs another probe with symbols for its integers."""

from __future__ import annotations

import torch
from sglang.srt.mem_cache.radix_cache import RadixKey

from radixspec.invariants.proofs.evidence import Inputs
from radixspec.invariants.proofs.lifting import lift
from radixspec.invariants.proofs.spans import Slots, Tokens
from radixspec.invariants.proofs.symbols import Outputs, Symbol, Value, Variables, is_symbolic

from .apart import made_progress, probe_named
from .bare import key_of_length


def lift_probe(probe: str, flags: Inputs, numbers: Variables, outputs: list[str]) -> Inputs:
    function = probe_named(probe)

    def run(**symbols: Symbol) -> Outputs:
        made_progress()
        return {name: value for name, value in function(**flags, **symbols).items() if name in outputs}

    return {"lifted": tuple(lift(run, numbers))}


def key_of(length: Value) -> RadixKey:
    return Tokens(RadixKey, 0, length) if is_symbolic(length) else key_of_length(length)


def slots_of(length: Value) -> torch.Tensor:
    return Slots(torch.Tensor, 0, length) if is_symbolic(length) else torch.arange(length)

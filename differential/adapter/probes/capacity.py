"""The capacity workload on a real cache, through SGLang's own admission, allocation and checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import cast

from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams

from radixspec.differential.adapter import release
from radixspec.differential.adapter.directed.build import build
from radixspec.differential.adapter.directed.forward import Model
from radixspec.differential.adapter.directed.launch import configured
from radixspec.differential.adapter.directed.scheduler import Scheduler
from radixspec.differential.adapter.record.log import CallLog
from radixspec.differential.adapter.record.names import radix_key
from radixspec.differential.adapter.theirs import Batch, Result
from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.operations import Key, Prompt
from radixspec.invariants.proofs.evidence import Inputs
from radixspec.invariants.proofs.symbols import Value
from radixspec.models.serving.capacity import Sizing

from .apart import made_progress

_OTHER_TOKEN = 0  # chain n is token n + 1 throughout


def _forward(batch: Batch, starts: object, tracked: object, outputs: Sequence[tuple[int, ...]]) -> None:
    for request, output in zip(batch.reqs, outputs, strict=True):
        request.output_ids.extend(output)


def serve(core: str, **fields: Value) -> Inputs:
    sizing = Sizing(**fields)
    given: Inputs = {"checkpoint_level": sizing.level, "policy": sizing.policy}
    threshold = sizing.settings.tail_budget if sizing.policy == "tlru" else sizing.settings.protected_hits
    config = Config(
        mamba="no_buffer",
        full_pages=sizing.pool_tokens,
        states=sizing.slots,
        rows=1,
        policy_threshold=threshold,
        **given,
    )
    with configured(config, "cpu") as server_args:
        stack = build(config, core, "cpu", server_args, None, None)
        model = cast(Model, SimpleNamespace(forward=_forward))
        for chain in range(sizing.chains):
            scheduler = release.driver(Scheduler)(stack, model, CallLog())
            prompts = [Prompt(f"r{chain}", Key((chain + 1,) * sizing.chain_tokens), ends_at_prefill=True)]
            for _ in sizing.chunk_ends:
                made_progress()
                scheduler.prefill(prompts, sizing.chunk)
            if scheduler.live():
                raise CannotCheck(f"SGLang did not serve chain {chain + 1} in whole chunks. Give it a larger pool.")

        def match(chain: int, length: int) -> Result:
            made_progress()
            key = radix_key([chain + 1] * length + [_OTHER_TOKEN], (None, None))
            return stack.cache.match_prefix(MatchPrefixParams(key=key))

        repeats = [match(chain, sizing.chain_tokens) for chain in range(sizing.chains)]
        return {
            "resident": [found.full_kv_hit_length for found in repeats],
            "repeat_hits": [found.device_prefix_len for found in repeats],
            "branch_hit": match(0, sizing.branch_point).device_prefix_len,
        }

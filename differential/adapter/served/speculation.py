"""The draft model's stand-in. SGLang's own EAGLE worker drives it, and the case says which of its drafts are right."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from radixspec.differential.adapter.hardware import draft_kernels
from radixspec.differential.adapter.theirs import Batch, Params, Tensor
from radixspec.invariants.stamps import POISON
from radixspec.models.serving.scheduling import answer_to
from radixspec.models.state import FULL

from .clients import Request
from .forward import Model, rows_of


@contextmanager
def installed() -> Iterator[None]:
    def decode_backend(factory: Params) -> Params:
        own = [factory.draft_model_runner.attn_backend] * factory.speculative_num_steps
        return SimpleNamespace(attn_backends=own, init_forward_metadata=lambda batch: None)

    backends: dict[str, Params] = {
        "create_decode_backend": decode_backend,
        "create_draft_extend_backend": lambda _: None,
    }
    with ExitStack() as undo:
        undo.enter_context(patch.multiple(DraftBackendFactory, **backends))
        undo.enter_context(patch.object(speculative_hook, "_disable_overlap_schedule_for_cpu", lambda arguments: None))
        undo.enter_context(draft_kernels.installed())
        yield


class Drafter:
    def __init__(self, target: Model) -> None:
        self.target, self.requests = target, target.clients.requests
        self.lanes = target.attention.lanes[FULL]

    def compute(self, input_ids: Tensor, positions: Tensor, batch: Batch) -> list[int]:
        """At each position it is fed the token after the target's."""
        slots, requests = batch.out_cache_loc.tolist(), [self.requests[name] for name in batch.rids]
        if batch.forward_mode.is_decode():
            # What it writes here is written again once the drafts are verified.
            self.lanes.write_sides(slots, [POISON] * len(slots), of_the_draft=True)
            return [_draft(request, at + 2) for request, at in zip(requests, positions.tolist(), strict=True)]
        stamps, tokens = [], []
        for request, (fed, places) in zip(requests, rows_of(batch, input_ids, positions), strict=True):
            stamps += self.target.stamps_at(request, [*request.text[: places[0] + 1], *fed], places)
            tokens += [_draft(request, len(request.text))] * (
                len(fed) if batch.forward_mode.is_draft_extend_v2() else 1
            )
        self.lanes.write_sides(slots, stamps, of_the_draft=True)
        return tokens


def _draft(request: Request, position: int) -> int:
    ahead, accepts = max(position - len(request.text), 0), request.op.accepts
    right = answer_to(request.text, ahead + 1)[-1]
    return right if not accepts or ahead < accepts[request.verified % len(accepts)] else 0

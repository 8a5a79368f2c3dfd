"""Why an idle server does not admit a request: the room that it has, and SGLang's known ways to miscount that."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.models.state import DEVICE

from .history import Step
from .traffic import Stalled
from .violation import LABELS


def _sizes(step: Step) -> dict[str, int]:
    return {part: len(view.pages) * view.page for (tier, part), view in step.after.pools.items() if tier == DEVICE}


def describe_room(step: Step, stalled: Stalled) -> tuple[str, ...]:
    request, match = step.history.requests[stalled.request], step.history.matches.get(stalled.request)
    hit, on_device = (len(match.best.units), match.device_length) if match else (0, 0)
    pools = ", ".join(f"{size} {LABELS[part]}" for part, size in _sizes(step).items())
    return (
        f"it hits {hit} of its {len(request.tokens)} tokens, {on_device} on the device; the pools have {pools} slots",
    )


def causes(step: Step, stalled: Stalled) -> Iterator[str]:
    yield from ()

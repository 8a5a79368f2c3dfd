"""Why an idle server does not admit a request: the room that it has, and SGLang's known ways to miscount that."""

from __future__ import annotations

from collections.abc import Iterator

from radixspec.models.state import DEVICE, FULL, SWA, Prefix
from radixspec.models.tree.insert import whole_pages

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
    """Each says so only if that very miscount leaves this request without room."""
    history, page, sizes = step.history, step.serving.tree.page, _sizes(step)
    request, asked = history.requests[stalled.request], history.asked.get(stalled.request)
    length = len(request.tokens)
    to_come = (asked.granted or 0) - (length - request.prompt_length) if asked else 1
    if length + to_come + page >= sizes[FULL]:
        yield "a prompt that was taken leaves no page of the Full pool spare"
    elif step.serving.role == "decode":
        if page == 1 and length + to_come >= sizes.get(SWA, sizes[FULL]):
            yield "a decode server with a page of 1 needs SWA for a whole prompt and its answer"
        tail = min(length, (step.serving.tree.window or 0) + 2 * page)
        if page > 1 and SWA in sizes and tail + to_come > sizes[SWA]:
            yield "a decode server charges a whole answer to the SWA pool"
    elif asked and asked.ignore_eos and whole_pages(length, page) + page + to_come + bool(to_come) >= sizes[FULL]:
        yield "an ignore_eos request is charged more than its limit was cut to"
    elif (window := step.serving.tree.window) and (match := history.matches.get(stalled.request)):
        computed = whole_pages(length - len(match.best.units), page)
        # Its own window, what its first chunk computes beyond that, a spare page, and a window from the host.
        least = min(computed + to_come, window) + page + whole_pages(match.swa_host_hit, page)
        needed = least + max(min(computed, stalled.chunk or computed) - window, 0)
        left = sizes[SWA] - _locked_by_a_hit(step, match.on_device, window)
        is_cut_to_fit = (
            needed >= sizes[SWA] and stalled.chunk and left - least >= (step.serving.tree.state_grid or page)
        )
        if needed >= left and not is_cut_to_fit:
            place = "host" if match.swa_host_hit else "device"
            hit = f"beside the window of its own {place} hit"
            yield f"its SWA does not fit {hit}" if match.best.units else "its SWA never fits, and it is not cut"


def _locked_by_a_hit(step: Step, hit: Prefix, window: int) -> int:
    """A lock takes whole nodes."""
    locked = 0
    for _, node in reversed(step.after.path(hit)):
        locked += node.length if locked < window and (DEVICE, SWA) in node.slots else 0
    return locked

"""A request's side of the cache: what it publishes at a checkpoint, and how its window moves."""

from dataclasses import dataclass
from typing import NamedTuple

from radixspec.models.state import FULL, MAMBA, SWA, Namespace, Prefix, Settings, key_of
from radixspec.models.tree.insert import whole_pages

from .scheduling import Scheduling


@dataclass(frozen=True)
class Serving:
    """The scheduler's options, on top of the tree's."""

    tree: Settings
    bigram: bool = False
    tracks_states: bool = False  # states are saved on a grid, not taken from the sequence's end
    keeps_previous_state: bool = False  # two slots take turns, so the state saved before the latest is still there
    track_grid: int = 1  # while decoding
    state_per_chunk: bool = False
    decode_unlocks_state: bool = False
    window_interval: int = 1
    early_window_release: bool = False
    prefill_frees_window: bool = True
    replayed_tail: int = 0  # a ring holds no cached window, so this much is always computed again
    load_back_threshold: int = 1
    host_ratio: float = 2.0
    rows: int = 4  # how many requests can run at once
    shares_an_arena: bool = False  # the device's pools do, so none has a size of its own
    scheduling: Scheduling | None = None  # of a whole server

    @property
    def uses_tickets(self) -> bool:
        """Stages that only buffer agree on each prefetch before any of them reads."""
        return bool(self.scheduling and self.scheduling.stages > 1 and self.tree.buffer_only)

    @property
    def role(self) -> str | None:
        return self.scheduling.role if self.scheduling else None


@dataclass
class Request:
    namespace: Namespace
    tokens: tuple[int, ...]  # the prompt, then the output
    prompt_length: int
    priority: int = 0
    computed: int = 0
    shared: int = 0
    counted: int = 0
    floor: int = 0
    decoded: int = 0
    swa_branch: int | None = None
    mamba_branch: int | None = None
    tracked: int | None = None  # the length of the latest saved state that is not published yet
    tracked_before: int | None = None
    locked: frozenset[str] = frozenset()

    def key(self, serving: Serving, length: int) -> Prefix:
        return key_of(self.tokens[: max(length, 0)], self.namespace, serving.tree.page, serving.bigram)

    def text(self, serving: Serving) -> Prefix:
        """Every position so far, whole pages or not."""
        return key_of(self.tokens, self.namespace, 1, serving.bigram)

    def lookup_key(self, serving: Serving) -> Prefix:
        """At least the last token is computed, since its logits are needed."""
        return self.key(serving, len(self.tokens) - max(1, serving.replayed_tail))


class Published(NamedTuple):
    key: Prefix
    shared: int
    floor: int
    counted: int
    priority: int


def move_floor(serving: Serving, request: Request, frontier: int, interval: int = 1) -> None:
    """Give up the SWA behind the window, but keep what a later match on this request needs."""
    window, page = serving.tree.window, serving.tree.page
    if not window or frontier - window < request.floor + interval:
        return
    limits = [frontier - whole_pages(window, page)]
    if serving.replayed_tail:
        limits.append((frontier - serving.replayed_tail) // page * page - window)
    if request.tracked is not None:
        limits.append(request.tracked - window)
    request.floor = max(request.floor, request.shared, min(limits) // page * page)


def save_state(serving: Serving, request: Request, length: int | None, decoded_to: int | None = None) -> None:
    """A saved state holds its window back. So a decode step that passes a boundary without saving gives it up."""
    if length:
        request.tracked_before, request.tracked = request.tracked, length
    elif decoded_to and serving.tracks_states and serving.tree.window and decoded_to % serving.track_grid == 0:
        request.tracked = None


def stop_at(serving: Serving, request: Request, length: int) -> None:
    """What was computed past the stop token is not published, and neither is a state that was saved there."""
    request.computed = min(request.computed, length)
    if (request.tracked or 0) > length:
        before = request.tracked_before if serving.keeps_previous_state else None
        request.tracked = before if (before or 0) <= length else None


def start_decode_step(serving: Serving, request: Request, is_draft: bool = False, unread: int = 0) -> None:
    """Under overlap the window follows the tokens that the scheduler has read, which are `unread` fewer."""
    if request.decoded and not is_draft:
        move_floor(serving, request, request.computed - unread, serving.window_interval)
    window = serving.tree.window
    if serving.early_window_release and len(serving.tree.windows) > 1:
        _release_passed_windows(serving, request)
    elif window and serving.early_window_release and min(request.decoded, request.shared) >= window:
        request.locked -= {SWA, MAMBA}
    request.decoded += 1


def _release_passed_windows(serving: Serving, request: Request) -> None:
    """A request holds the tree's part of a window only while it, or a state that it has yet to publish, reads there."""
    windows = serving.tree.windows
    for component, window in windows.items():
        is_needed = request.tracked is not None and request.tracked - window < request.shared
        if request.decoded >= window and not is_needed:
            request.locked -= {component}
    if request.shared and not request.locked & windows.keys():
        request.locked -= {MAMBA}


def load_from_store(serving: Serving, request: Request, on_device: int) -> None:
    """What the linker loads is the request's own until its next checkpoint. It comes with one window of SWA."""
    request.shared, window = on_device, serving.tree.window
    if window:
        kept = whole_pages(window, serving.tree.page) if serving.tree.gated else 0
        request.floor = max(request.floor, request.computed - kept)
    if (request.swa_branch or 0) <= request.computed:
        request.swa_branch = None


def state_length(serving: Serving, request: Request) -> int:
    """The length of the state that the request could publish now; 0 for none."""
    return (request.tracked or 0) if serving.tracks_states else request.computed


def checkpoint_is_deferred(serving: Serving, request: Request) -> bool:
    """A state in mid-prompt is worth its slot only at a known branch point, unless every chunk is to keep one."""
    is_handed_over = serving.role == "prefill" and request.computed >= request.prompt_length
    return not (serving.state_per_chunk or is_handed_over) and state_length(serving, request) != request.mamba_branch


def checkpoint(serving: Serving, request: Request, finished: bool, has_state_slot: bool = True) -> list[Published]:
    """The inserts of one checkpoint, in order."""
    if serving.tree.state_grid:
        return _checkpoint_with_state(serving, request, finished, has_state_slot)
    branch = request.swa_branch or 0
    if not request.shared < branch <= request.computed - serving.bigram:
        return _publish(serving, request, request.computed, finished)
    # Another request has Full here but no window. Stopping first at that point gives it one.
    length = branch + serving.bigram
    inserts = _publish(serving, request, length, finished)
    request.swa_branch = None
    if not finished and serving.prefill_frees_window:
        move_floor(serving, request, request.computed - serving.bigram - 1)
    if length < request.computed and (finished or request.computed >= request.prompt_length):
        inserts += _publish(serving, request, request.computed, finished)
    return inserts


def _checkpoint_with_state(serving: Serving, request: Request, finished: bool, has_slot: bool) -> list[Published]:
    if not finished and checkpoint_is_deferred(serving, request):
        return []
    length = state_length(serving, request)
    inserts = []
    if length and has_slot:
        inserts = _publish(serving, request, length, finished)
    elif length and serving.prefill_frees_window:
        move_floor(serving, request, request.computed - 1)
    request.tracked = None
    return inserts


def _publish(serving: Serving, request: Request, length: int, finished: bool) -> list[Published]:
    if not finished and serving.prefill_frees_window:
        move_floor(serving, request, length - serving.bigram - 1)
    key = request.key(serving, length)
    inserts = [Published(key, request.shared, request.floor, request.counted, request.priority)]
    request.shared = len(key.units)
    request.counted = max(request.counted, request.shared)
    request.locked = frozenset(serving.tree.components) - ({MAMBA} if serving.decode_unlocks_state else set())
    # A Full-only tree is cut where the prompt ends, so that the output can be evicted without it.
    prompt = request.key(serving, request.prompt_length)
    if serving.tree.components == (FULL,) and 0 < len(prompt.units) < request.shared:
        inserts.append(Published(prompt, len(prompt.units), 0, len(prompt.units), request.priority + 1))
    return [published for published in inserts if published.key.units]

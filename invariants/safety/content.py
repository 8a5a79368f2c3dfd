"""content: every live slot holds what its prefix wrote, and that is what a request reads."""

from collections.abc import Iterator, Sequence
from itertools import chain

from radixspec.invariants import causes
from radixspec.invariants.activities import Content, Forward
from radixspec.invariants.history import Step
from radixspec.invariants.observation import CHECKPOINTS, Pool, PoolView, describe
from radixspec.invariants.stamps import BLANK, POISON, stamps_of
from radixspec.invariants.violation import LABELS, Violation, contract, pool_label
from radixspec.models.state import DEVICE, FULL, MAMBA, SWA, Prefix

CHECK = "content"


def check(step: Step) -> Iterator[Violation]:
    """One wrong slot tends to be many. Only the first is told, and the first that no known cause explains."""
    told: set[frozenset[str]] = set()
    for violation in chain(_reads(step), _nodes(step), _requests(step), _storage(step)):
        if violation.facts not in told:
            told.add(violation.facts)
            yield violation
        if not violation.facts:
            return


def _held(view: PoolView, slots: Sequence[int]) -> list[Content]:
    try:
        return [view.content[slot // view.grain] for slot in slots]
    except IndexError:
        return [BLANK] * len(slots)


def _compare(
    step: Step, pool: Pool, reader: str, prefix: Prefix, end: int, slots: Sequence[int], found: Sequence[Content]
) -> Iterator[Violation]:
    """`slots` serve the positions of `prefix` up to `end`. A reader is never excused by a copy in flight."""
    view, start = step.after.pools[pool], end - len(slots)
    expected = stamps_of(prefix)[start:end] if end else (BLANK,)
    if tuple(found) == expected:
        return
    for position, slot, content, stamp in zip(range(start, end), slots, found, expected, strict=False):
        if content == stamp or position % view.grain != view.phase or (not reader and slot in view.arriving):
            continue
        lanes = content if isinstance(content, tuple) else (content,) * len(view.lanes)
        lane = next((index for index, value in enumerate(lanes) if value != stamp), 0)
        step.history.wrong_states.update([prefix.cut(end)] if pool[1] == MAMBA else [])
        where = f"{view.lanes[lane]}, {pool_label(pool)} slot {slot}"
        place = f"position {position}" if end else "the start"
        verb = f"request {reader} reads" if reader else "the cache holds"
        if pool[1] == MAMBA:
            facts = [*causes.of_a_wrong_state(step, content, prefix.cut(end))]
        elif pool[1] == SWA:
            facts = [*causes.of_a_wrong_window(step, reader, position, content)]
            facts += causes.of_an_unsent_window(step, prefix, position)
        else:
            wrong = [name for name, value in zip(view.lanes, lanes, strict=True) if value != stamp]
            facts = [*causes.of_a_wrong_draft(step, stamp, wrong)]
        yield contract(
            CHECK,
            f"{pool_label((DEVICE, MAMBA) if pool == CHECKPOINTS else pool)} {'read' if reader else 'held'}",
            f"{verb} the wrong {pool_label(pool)} bytes",
            f"{place} of {describe(prefix)} ({where}) holds {_whose(step, lanes[lane])}",
            facts=facts,
        )


def _whose(step: Step, stamp: int) -> str:
    for source, note in ((stamp, ""), (stamp & (1 << 56) - 1, ", from another layer or part")):
        if source in (BLANK, POISON):
            return "bytes that were never written" if source == BLANK else "the poison of a freed slot"
        if source in step.history.writers:
            text, position = step.history.writers[source]
            return f"position {position} of {describe(text.cut(position + 1))}{note}"
    return "a mix of bytes that no request wrote"


def _reads(step: Step) -> Iterator[Violation]:
    for forward in step.of(Forward):
        name, prefix = forward.request, step.text(forward.request)
        for component, slots in forward.slots.items():
            for wrong in _compare(
                step, (DEVICE, component), name, prefix, forward.start, slots, forward.seen[component]
            ):
                step.history.misled.add(name)
                yield wrong


def _nodes(step: Step) -> Iterator[Violation]:
    before, pools = step.before, step.after.pools
    untouched = {pool for pool, view in pools.items() if before.pools.get(pool) == view}
    for prefix, node in step.after.nodes.items():
        was_judged = untouched if before.nodes.get(prefix) == node else ()
        for kind, slots in node.slots.items():
            if (pool := step.after.home(kind)) in pools and pool not in was_judged:
                yield from _compare(step, pool, "", prefix, len(prefix.units), slots, _held(pools[pool], slots))


def _requests(step: Step) -> Iterator[Violation]:
    """What each running request would read next."""
    state, windows, scheduling = step.after, step.serving.tree.windows, step.serving.scheduling
    for name, view in state.requests.items():
        if not view.row or step.history.is_awaited(name):
            continue
        # Slots are set aside for drafts.
        row = view.row[: step.history.requests[name].computed] if scheduling and scheduling.drafts else view.row
        prefix = step.text(name)
        slots = {FULL: row, MAMBA: view.states[:1]}
        slots |= {window: state.mapped(window, row[-windows[window] :]) for window in state.mappings}
        for component, own in slots.items():
            if own:
                pool = (DEVICE, component)
                yield from _compare(step, pool, name, prefix, len(row), own, _held(state.pools[pool], own))


def _storage(step: Step) -> Iterator[Violation]:
    page = step.serving.tree.page
    stamps_by_text: dict[int, tuple[int, ...]] = {}  # by identity, since hashing a long text for each page is slow
    for name, stored in step.after.stored.items():
        if not stored.component or name in step.before.stored:
            continue
        writers = [step.history.writers[stamp] for stamp in stored.stamps if stamp in step.history.writers]
        if writers:
            text, last = max(writers, key=lambda writer: writer[1])
            grain = 1 if step.serving.tree.gated else step.after.pools[DEVICE, FULL].grain
            if id(text) not in stamps_by_text:
                stamps_by_text[id(text)] = stamps_of(text)
            own = stamps_by_text[id(text)][last + 1 - page : last + 1][grain - 1 :: grain]
            if not (last + 1) % page and stored.stamps == set(own[-1:] if stored.component == MAMBA else own):
                continue
        label = LABELS[stored.component]
        detail = f"it holds {'; '.join(_whose(step, stamp) for stamp in sorted(stored.stamps)[:3])}"
        is_a_state = stored.component == MAMBA and len(stored.stamps) == 1
        facts = causes.of_a_wrong_state(step, min(stored.stamps)) if is_a_state else ()
        yield contract(
            CHECK, f"stored {label}", f"a stored {label} page is not a page of any prefix", detail, facts=facts
        )

"""content: every live slot holds what its prefix wrote, and that is what a request reads."""

from collections.abc import Iterator, Sequence

from radixspec.models.state import DEVICE, FULL, MAMBA, Prefix

from .history import Step
from .observation import Content, Pool, PoolView, describe
from .stamps import BLANK, POISON, stamps_of
from .violation import LABELS, Violation, pool_label

CHECK = "content"


def check(step: Step) -> Iterator[Violation]:
    for found in (_reads(step), _nodes(step), _requests(step), _storage(step)):
        if violation := next(found, None):
            yield violation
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
        if content == stamp or (position + 1) % view.grain or (not reader and slot in view.arriving):
            continue
        lanes = content if isinstance(content, tuple) else (content,) * len(view.lanes)
        lane = next((index for index, value in enumerate(lanes) if value != stamp), 0)
        where = f"{view.lanes[lane]}, {pool_label(pool)} slot {slot}"
        place = f"position {position}" if end else "the start"
        verb = f"request {reader} reads" if reader else "the cache holds"
        yield Violation(
            CHECK,
            f"{pool_label(pool)} {'read' if reader else 'held'}",
            f"{verb} the wrong {pool_label(pool)} bytes",
            (f"{place} of {describe(prefix)} ({where}) holds {_whose(step, lanes[lane])}",),
        )


def _whose(step: Step, stamp: int) -> str:
    for source, note in ((stamp, ""), (stamp & (1 << 56) - 1, ", from another layer or part")):
        if source in (BLANK, POISON):
            return "bytes that were never written" if source == BLANK else "the poison of a freed slot"
        if source in step.writers:
            text, position = step.writers[source]
            return f"position {position} of {describe(text.cut(position + 1))}{note}"
    return "a mix of bytes that no request wrote"


def _reads(step: Step) -> Iterator[Violation]:
    for call in step.named("forward"):
        name, start = call.args["request"], call.args["start"]
        prefix = step.requests[name].text(step.serving)
        for component, slots in call.result["slots"].items():
            yield from _compare(step, (DEVICE, component), name, prefix, start, slots, call.result["seen"][component])


def _nodes(step: Step) -> Iterator[Violation]:
    pools = step.after.pools
    for prefix, node in step.after.nodes.items():
        for pool, slots in node.slots.items():
            if pool in pools:
                yield from _compare(step, pool, "", prefix, len(prefix.units), slots, _held(pools[pool], slots))


def _requests(step: Step) -> Iterator[Violation]:
    """What each running request would read next."""
    state, windows = step.after, step.serving.tree.windows
    for name, view in state.requests.items():
        if not view.row:
            continue
        prefix = step.requests[name].text(step.serving)
        slots = {FULL: view.row, MAMBA: view.states[:1]}
        slots |= {window: state.mapped(window, view.row[-windows[window] :]) for window in state.mappings}
        for component, own in slots.items():
            if own:
                pool = (DEVICE, component)
                yield from _compare(step, pool, name, prefix, len(view.row), own, _held(state.pools[pool], own))


def _storage(step: Step) -> Iterator[Violation]:
    page = step.serving.tree.page
    stamps_by_text: dict[int, tuple[int, ...]] = {}  # by identity, since hashing a long text for each page is slow
    for name, stored in step.after.stored.items():
        if not stored.component or name in step.before.stored:
            continue
        writers = [step.writers[stamp] for stamp in stored.stamps if stamp in step.writers]
        if writers:
            text, last = max(writers, key=lambda writer: writer[1])
            grain = step.after.pools[DEVICE, FULL].grain
            if id(text) not in stamps_by_text:
                stamps_by_text[id(text)] = stamps_of(text)
            own = stamps_by_text[id(text)][last + 1 - page : last + 1][grain - 1 :: grain]
            if not (last + 1) % page and stored.stamps == set(own[-1:] if stored.component == MAMBA else own):
                continue
        label = LABELS[stored.component]
        details = (f"it holds {'; '.join(_whose(step, stamp) for stamp in sorted(stored.stamps)[:3])}",)
        yield Violation(CHECK, f"stored {label}", f"a stored {label} page is not a page of any prefix", details)

"""slot-ownership: every slot has exactly one owner, and the Full-to-SWA mapping agrees with that."""

from collections.abc import Iterator, Sequence
from itertools import chain

from radixspec.invariants import causes
from radixspec.invariants.history import Step
from radixspec.invariants.observation import CHECKPOINTS, Pool, PoolView, Snapshot, describe, show_tokens
from radixspec.invariants.violation import LABELS, Violation, contract, pool_label
from radixspec.models.events import Insert
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Prefix, Slots

CHECK = "slot-ownership"
Owner = Prefix | str
FREE = "the free list"


def check(step: Step) -> Iterator[Violation]:
    state, before = step.after, step.before
    if state.mappings:
        yield from _inserts_free_only_live_swa(step)
    for pool, view in state.pools.items():
        is_as_before = pool[0] == HOST and before.pools.get(pool) == view and before.nodes == state.nodes
        if not (is_as_before and before.in_pipeline == state.in_pipeline):
            yield from _one_owner_each(step, pool, view)
    for window in state.mappings:
        yield from _mapping_agrees(state, window)


def _inserts_free_only_live_swa(step: Step) -> Iterator[Violation]:
    """An allocator may drop a second free silently, so the request for it is judged too."""
    for insert in step.of(Insert):
        full, swa = insert.full, insert.swa
        freed = set(insert.result.free_both)
        if twice := [at for at, slot in enumerate(full) if slot in freed and not swa[at]]:
            detail = f"the insert frees Full and SWA at positions {show_tokens(twice)}, whose SWA was already gone"
            yield contract(CHECK, "SWA freed twice", "an SWA slot was freed twice", detail)
            return


def _holdings(state: Snapshot, pool: Pool) -> Iterator[tuple[Owner, Slots]]:
    kind = (DEVICE, MAMBA) if pool == CHECKPOINTS else pool
    for prefix, node in state.nodes.items() if state.home(kind) == pool else ():
        if kind in node.slots:
            yield prefix, node.slots[kind]
    if pool[0] != DEVICE:
        return
    yield "a prefetch", state.staged.get(pool, ())
    for name, request in state.requests.items():
        if pool[1] == FULL:
            slots = request.row[request.shared :]
        elif pool[1] in state.mappings:
            slots = state.mapped(pool[1], request.row[max(request.shared, request.floors[pool[1]]) :])
        else:
            slots = request.states
        yield f"request {name}", slots


def _owner(owner: Owner) -> str:
    return owner if isinstance(owner, str) else f"node {describe(owner)}"


def _one_owner_each(step: Step, pool: Pool, view: PoolView) -> Iterator[Violation]:
    state, label, size = step.after, pool_label(pool), view.page
    unit = "slot" if size == 1 else "page"
    holdings: list[tuple[Owner, Sequence[int]]] = [(FREE, view.free)]
    for owner, slots in _holdings(state, pool):
        pages = slots if size == 1 else [slot // size for slot in slots[::size]]
        holdings.append((owner, pages))
        whole = chain.from_iterable(range(page * size, (page + 1) * size) for page in pages)
        if size > 1 and slots != tuple(whole)[: len(slots)]:
            yield contract(CHECK, f"{label} torn", f"the {label} slots of {_owner(owner)} are not whole pages")
            return

    owners: dict[int, Owner] = {}
    for owner, own in holdings:
        owners |= dict.fromkeys(own, owner)
    if stray := owners.keys() - view.pages:
        page = min(stray)
        if owners[page] == FREE and page == 0 and pool == (DEVICE, SWA):
            yield contract(CHECK, "SWA freed twice", "an SWA slot was freed twice: its mapping was already cleared")
        else:
            summary = f"{_owner(owners[page])} holds {label} {unit} {page}, which is not in the pool"
            yield contract(CHECK, f"{label} outside the pool", summary)
    elif len(owners) < sum(len(own) for _, own in holdings):
        claims = ((page, owner) for owner, own in holdings for page in own)
        page, first = next(
            (page, owner) for page, owner in claims if view.free.count(page) > 1 or owners[page] != owner
        )
        if owners[page] == FREE:
            yield contract(CHECK, f"{label} freed twice", f"{label} {unit} {page} was freed twice")
        else:
            summary = f"{label} {unit} {page} belongs to both {_owner(first)} and {_owner(owners[page])}"
            field = f"{label} {'freed in use' if first == FREE else 'shared'}"
            yield contract(CHECK, field, summary, facts=causes.of_a_second_owner(step, pool, page))
    elif len(owners) < len(view.pages) and (leaked := _unaccounted(state, pool, set(view.pages) - owners.keys())):
        page = min(leaked)
        yield contract(CHECK, f"{label} leaked", f"{label} {unit} {page} leaked: it is not free, and nobody holds it")
    elif reused := [slot for slot in view.arriving if owners.get(slot // size) == FREE]:
        yield contract(CHECK, f"{label} freed under a copy", f"{label} slot {reused[0]} is free while a copy writes it")
    elif view.available != len(view.free) * size:
        summary = f"the {label} allocator reports {view.available} free slots and has {len(view.free) * size}"
        yield contract(CHECK, f"{label} miscounted", summary)


def _unaccounted(state: Snapshot, pool: Pool, unowned: set[int]) -> set[int]:
    if state.in_pipeline is None:
        return unowned if pool == (DEVICE, FULL) else set()
    return unowned - {slot // state.pools[pool].page for slot in state.in_pipeline.get(pool, ())}


def _mapping_agrees(state: Snapshot, window: str) -> Iterator[Violation]:
    label = LABELS[window]
    for prefix, node in state.nodes.items():
        full = node.slots.get((DEVICE, FULL), ())
        mapped, own = state.mapped(window, full), node.slots.get((DEVICE, window), (0,) * len(full))
        if mapped != own:
            summary = f"node {describe(prefix)} maps to {label} slots {list(mapped)} and holds {list(own)}"
            yield contract(CHECK, "mapping of a node", summary)
            return
    for name, request in state.requests.items():
        if any(state.mapped(window, request.row[request.shared : request.floors[window]])):
            yield contract(CHECK, "mapping below the floor", f"request {name} still maps {label} below its floor")
            return
    full_pool, mapping = state.pools[DEVICE, FULL], state.mappings[window]
    size = full_pool.page
    if stale := [page for page in full_pool.free if any(mapping[page * size : (page + 1) * size])]:
        yield contract(CHECK, "mapping of a free slot", f"free Full slot {stale[0] * size} still maps to {label}")

"""What becomes of a request's slots where its insert overlaps a cached node. `position` stands for any one slot."""

import itertools
from collections.abc import Iterator, Sequence

from radixspec.invariants.violation import Kind
from radixspec.models.tree.insert import divide_overlap

from .evidence import Counterexample, Evidence, Inputs, Row, Scope, Study, enumerated, list_values
from .solver import HOLDS, Code, Given, LiftedStudy, prove, prove_of
from .symbols import BOOLEAN, Outputs, Value, Variables, choose, every

SPAN: Variables = {
    "start": (0, 1),
    "end": (1, 2, 3, 4),
    **dict.fromkeys(("floor", "prev_prefix_len", "position"), (0, 1, 2, 3)),
    **dict.fromkeys(("tombstone", "locked"), BOOLEAN),
}
EVERY_SPAN = "every span, floor and prev_prefix_len"
FATES = ("Full frees", "SWA frees", "SWA adoptions")
_OUTPUTS: Variables = dict.fromkeys(("full_frees", "swa_frees", "swa_adoptions"), (0, 1))


def _is_in_a_span(given: Given) -> Value:
    sizes = every(given.start >= 0, given.floor >= 0, given.prev_prefix_len >= 0)
    return every(sizes, given.start <= given.position, given.position < given.end)


def _parts(given: Given, position: Value) -> list[Value]:
    """Whether the spec puts the position in each part: untouched, Full-only, both sides, revived."""
    cuts = divide_overlap(given.start, given.end, given.floor, given.prev_prefix_len, given.tombstone)
    return [
        choose((low <= position) & (position < high), 1, 0)
        for low, high in itertools.pairwise([given.start, *cuts, given.end])
    ]


def _fates(given: Given, position: Value) -> tuple[Value, ...]:
    """A revived position has two Full slots, the tree's and the request's, and one of them goes."""
    _, full_only, both, revived = _parts(given, position)
    return full_only + both + revived, both, revived


def _is_accounted_for(given: Given, position: Value, fates: Sequence[Value]) -> Value:
    """The request owns the slots from prev_prefix_len up, and their SWA halves from its floor up."""
    full_frees, swa_frees, adoptions = fates
    owned = position >= given.prev_prefix_len
    return every(
        full_frees == choose(owned, 1, 0),
        swa_frees + adoptions == choose(owned & (position >= given.floor), 1, 0),
        adoptions <= given.tombstone,
    )


def four_parts_partition_the_span() -> Evidence:
    def claim(given: Given) -> Outputs:
        parts = sum(_parts(given, given.position))
        inside = (given.start <= given.position) & (given.position < given.end)
        return {HOLDS: parts == choose(inside, 1, 0), "parts that hold the position": parts}

    return prove(SPAN, lambda given: (given.start >= 0) & (given.start < given.end), claim, EVERY_SPAN)


def no_swa_slot_is_freed_twice_or_leaked() -> Evidence:
    def claim(given: Given) -> Outputs:
        fates = _fates(given, given.position)
        return {HOLDS: _is_accounted_for(given, given.position, fates), **dict(zip(FATES, fates, strict=True))}

    return prove(SPAN, _is_in_a_span, claim, EVERY_SPAN)


def sglang_insert_splits_any_span_as_the_spec_does(code: Code) -> Evidence:
    def claim(given: Given) -> Outputs:
        expected, seen = _fates(given, given.position), [getattr(given, name) for name in _OUTPUTS]
        shown = {f"{name} by the spec": fate for name, fate in zip(FATES, expected, strict=True)}
        same = every(*(mine == theirs for mine, theirs in zip(expected, seen, strict=True)))
        return {HOLDS: same, **shown, **dict(zip(FATES, seen, strict=True))}

    return prove_of(code, claim, f"{EVERY_SPAN}, over one node on the device, at page size 1 and window 4")


def cores_split_small_spans_as_the_spec_does(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> Iterator[Counterexample]:
        given = Given(**row.inputs)
        for position, fates in enumerate(row.seen["fates"], given.start):
            if tuple(fates) != (expected := _fates(given, position)):
                lines = [f"{n}    spec: {e}    SGLang: {f}" for n, e, f in zip(FATES, expected, fates, strict=True)]
                kind: Kind = "spec" if _is_accounted_for(given, position, fates) else "contract"
                yield Counterexample(row.inputs | {"position": position}, "fate", tuple(lines), kind)

    return enumerated(rows, judge)


def _small_spans(scope: Scope) -> Iterator[Inputs]:
    """A span of three pages has room for every order of its ends, the floor and prev_prefix_len."""
    spans = [(1, 0, 3), (2, 1, 4)] + [(1, 2, 5), (2, 0, 1), (4, 1, 3)] * scope.thorough
    for core, (page, start, end), tombstone in itertools.product(scope.cores, spans, BOOLEAN):
        for floor, shared, locked in itertools.product(range(end + 1), range(end + 1), BOOLEAN[: 1 + tombstone]):
            pages = {"start": start, "end": end, "floor": floor, "prev_prefix_len": shared}
            flags = {"core": core, "page": page, "tombstone": tombstone, "locked": locked}
            yield flags | {name: count * page for name, count in pages.items()}


def studies(scope: Scope) -> Iterator[Study]:
    yield Study("span", [four_parts_partition_the_span, no_swa_slot_is_freed_twice_or_leaked], list_values)
    if "python" in scope.cores:
        lifted = [sglang_insert_splits_any_span_as_the_spec_does]
        probe = "inserts:fate_of_position"
        yield LiftedStudy("span", lifted, list_values, probe, variables=SPAN, outputs=_OUTPUTS, assume=_is_in_a_span)
    bounds = "one node of up to 3 pages, with every page-aligned floor and prev_prefix_len up to its end, on each core"
    spans = list(_small_spans(scope))
    yield Study("span", [cores_split_small_spans_as_the_spec_does], list_values, "inserts:overlap", spans, bounds)

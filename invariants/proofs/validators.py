"""Where a match may end."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from radixspec.models.deviations import Deviation
from radixspec.models.state import FULL, MAMBA, ROOT, SWA, Node, Settings
from radixspec.models.tree.match import deepest_usable, present, window_step

from .evidence import Counterexample, Evidence, Inputs, Row, Scope, Study, differences, enumerated, list_values
from .lifting import formula
from .solver import FIELD, HOLDS, Code, Given, LiftedStudy, prove, prove_of
from .symbols import BOOLEAN, Outputs, Value, Variables, among, choose, every, implies

ANY_PATH = "every window and path length"
RING_PAGE = 4
_PLACES = ("", "d", "h", "dh")  # nowhere, on the device, on the host, on both
_FLAGS = ("hicache", "device_only", "full_on_device", "full_on_host", "on_device", "on_host")
NODE: Variables = {**dict.fromkeys(_FLAGS, BOOLEAN), "length": (1, 2), "locks": (0, 1)}
PATH: Variables = {
    **NODE,
    **dict.fromkeys(("gated", "at_root"), BOOLEAN),
    **{"window": (1, 3), "run": (0, 1, 2), "next_length": (1, 2)},
}
SHORT_RUN = "refuses SWA that is shorter than the window"
_EVERY_PATH_OF_FOUR = "every window and node length, on a path of up to 4 nodes of which all but one are on the device"
_LONG_PATH = 130


def _is_on_a_path(given: Given) -> Value:
    """A match walks only over nodes with Full KV, and SWA or a state is on the device only beside it."""
    return every(
        given.full_on_device | given.full_on_host,
        implies(given.on_device, given.full_on_device),
        implies(given.on_host | given.full_on_host, given.hicache),
        given.length >= 1,
        given.locks >= 0,
    )


def _is_a_path(given: Given) -> Value:
    return every(_is_on_a_path(given), given.window >= 1, given.run >= 0, given.next_length >= 1)


def gated_match_ends_only_after_a_whole_window() -> Evidence:
    """By induction: the `run` positions before `end` all have SWA. `position` stands for any one of them."""
    numbers = dict.fromkeys(("end", "run", "position"), range(4)) | dict.fromkeys(("length", "window"), (1, 2, 3))

    def covered(given: Given, end: Value, span: Value) -> Value:
        inside = every(given.position >= 0, given.position >= end - span, given.position < end)
        return implies(inside, given.position_has_swa)

    def assume(given: Given) -> Value:
        in_node = (given.end <= given.position) & (given.position < given.end + given.length)
        sizes = every(given.end >= 0, given.run >= 0, given.length >= 1, given.window >= 1)
        same = implies(in_node, given.position_has_swa == given.has_swa)
        return every(sizes, same, covered(given, given.end, given.run))

    def claim(given: Given) -> Outputs:
        run, accepts = window_step(given.run, given.has_swa, given.length, given.window, gated=True)
        end = given.end + given.length
        induction = every(covered(given, 0, given.window), run >= 0, covered(given, end, run))
        return {HOLDS: induction & implies(accepts, covered(given, end, given.window)), "accepts": accepts}

    return prove({**numbers, "has_swa": BOOLEAN, "position_has_swa": BOOLEAN}, assume, claim, ANY_PATH)


def _spec_accepts(given: Given, refuses_short_run: bool) -> tuple[Value, Value]:
    """Whether a match may end at the node, and whether at the next one."""
    step = partial(window_step, window=given.window, gated=given.gated, refuses_short_run=refuses_short_run)
    has_swa = present(given.on_device, given.on_host, given.device_only)
    run, accepts = step(given.run + choose(given.at_root, given.window, 0), has_swa, given.length)
    return accepts, step(run, True, given.next_length)[1]


def sglang_swa_validator_equals_the_spec(code: Code) -> Evidence:
    """Either as intended or with the named deviation, but the same one everywhere."""

    def equals_one_of(*variants: bool) -> Evidence:
        def claim(given: Given) -> Outputs:
            verdicts = [formula(partial(_spec_accepts, given, each)) for each in variants]
            same = [(given.accepts == here) & (given.accepts_next == there) for here, there in verdicts]
            return {
                HOLDS: among(True, same),
                "the spec accepts": verdicts[0][0],
                "SGLang accepts": given.accepts,
                "the spec accepts the next node": verdicts[0][1],
                "SGLang accepts the next node": given.accepts_next,
            }

        return prove_of(code, claim, _EVERY_PATH_OF_FOUR, "spec")

    for variant in (True, False):
        if not (evidence := equals_one_of(variant)).counterexamples:
            return evidence
    return unlike_both if (unlike_both := equals_one_of(False, True)).counterexamples else evidence


def ungated_match_ends_wherever_full_is_cached(code: Code) -> Evidence:
    def claim(given: Given) -> Outputs:
        deviation_accepts, _ = formula(partial(_spec_accepts, given, True))
        field = choose(deviation_accepts, "claim", SHORT_RUN)
        return {HOLDS: given.accepts, FIELD: field, "SGLang accepts": given.accepts}

    return prove_of(code, claim, _EVERY_PATH_OF_FOUR, where=lambda given: not given.gated and not given.hicache)


def _accepts_what_is_present(code: Code, on_device: str, on_host: str) -> Evidence:
    def claim(given: Given) -> Outputs:
        accepts = present(getattr(given, on_device), getattr(given, on_host), given.device_only)
        return {HOLDS: given.accepts == accepts, "the spec accepts": accepts, "SGLang accepts": given.accepts}

    return prove_of(code, claim, "one node below the root, of any length, with states kept on the device", "spec")


def sglang_full_validator_equals_the_spec(code: Code) -> Evidence:
    return _accepts_what_is_present(code, "full_on_device", "full_on_host")


def sglang_mamba_validator_equals_the_spec(code: Code) -> Evidence:
    return _accepts_what_is_present(code, "on_device", "on_host")


def cores_match_small_trees_as_the_spec_does(rows: Sequence[Row]) -> Evidence:
    """Each core matches either as intended or with the named deviation, but the same one everywhere."""

    def unlike(row: Row, deviates: bool) -> list[Counterexample]:
        return differences(row, _expected_match(row.inputs, deviates))

    def misses(core: str, deviates: bool) -> int:
        ungated = (row for row in rows if row.inputs["core"] == core and not row.inputs["gated"])
        return sum(bool(unlike(row, deviates)) for row in ungated)

    deviating = {core for core in {row.inputs["core"] for row in rows} if misses(core, True) < misses(core, False)}
    return enumerated(rows, lambda row: unlike(row, row.inputs["core"] in deviating))


def _expected_match(tree: Inputs, deviates: bool) -> dict[str, int]:
    deviations = frozenset([Deviation.SHORT_RUN_IS_REFUSED] if deviates else [])
    state_grid = 1 if tree["mamba"] else None
    settings = Settings(window=tree["window"], gated=tree["gated"], state_grid=state_grid, deviations=deviations)
    path: list[Node] = []
    for length, *places in tree["nodes"]:
        node = Node(None, ROOT, (0,) * length, length + (path[-1].end if path else 0))
        for component, place in zip((FULL, SWA, MAMBA), places, strict=True):
            node.device |= {component: ()} if "d" in place else {}
            node.host |= {component: ()} if "h" in place else {}
        path.append(node)
    ends = (deepest_usable(path, settings, device_only) for device_only in (True, False))
    return dict(zip(("device_hit", "hit"), (node.end if node else 0 for node in ends), strict=True))


def _paths(
    depth: int, lengths: Sequence[int], window: bool, mamba: bool, hicache: bool, host_swa: bool
) -> Iterator[Sequence[tuple[int, str, str, str]]]:
    """Each node is its length, and where its Full KV, its SWA and its state are."""

    def kinds(full: str) -> list[tuple[int, str, str, str]]:
        places = [place for place in _PLACES if set(place) <= set(full)]
        windows = [place for place in places if host_swa or "h" not in place] if window else [""]
        return list(itertools.product(lengths, [full], windows, places if mamba else [""]))

    for count in range(1, depth + 1):
        for resident in range(count + 1) if hicache else [count]:
            tiers = ["dh" if hicache else "d"] * resident + ["h"] * (count - resident)
            yield from itertools.product(*map(kinds, tiers))


def _small_trees(scope: Scope) -> Iterator[Inputs]:
    depth = 3 if scope.thorough else 2
    for core, hicache in itertools.product(scope.cores, BOOLEAN[: 1 + scope.has_host]):
        shapes: list[tuple[int, Sequence[int], int | None, bool, bool]] = []
        shapes += [(depth, (1, 2), window, False, True) for window in ((1, 2, 3, 4) if scope.thorough else (3,))]
        shapes += [(depth, (RING_PAGE, 2 * RING_PAGE), window, False, False) for window in (5, 12)[: depth - 1]]
        shapes += [(depth, (1,), None, True, True), (depth - 1, (1, 2), 2, True, True)]
        for most, lengths, window, mamba, gated in shapes:
            tree = {"core": core, "hicache": hicache, "window": window, "mamba": mamba, "gated": gated}
            paths = _paths(most + (not hicache), lengths, bool(window), mamba, hicache, host_swa=gated)
            yield from (tree | {"nodes": nodes} for nodes in paths)
    for core in scope.cores:
        yield from _large_trees(core)


def _large_trees(core: str) -> Iterator[Inputs]:
    """After a node without SWA, a run that is just a window long or just not: in many nodes, and in one."""
    tree = {"core": core, "hicache": False, "mamba": False, "gated": True}
    for window, length in ((_LONG_PATH, 1), (200_000, 200_000)):
        for short in (0, 1):
            run = [(length, "d", "d", "")] * (window // length)
            yield tree | {"window": window + short, "nodes": [(1, "d", "", ""), *run]}


def _describe_tree(tree: Inputs) -> str:
    words = {"d": "device", "h": "host", "dh": "device+host"}
    nodes = [
        f"[{length}: "
        + ", ".join(f"{name} {words[at]}" for name, at in zip(("Full", "SWA", "Mamba"), places, strict=True) if at)
        + ("]" if (count := len(list(alike))) == 1 else f"] x {count}")
        for (length, *places), alike in itertools.groupby(tree["nodes"])
    ]
    settings = {name: value for name, value in tree.items() if name != "nodes" and value}
    return f"{list_values(settings)}, path {' '.join(nodes)}"


def studies(scope: Scope) -> Iterator[Study]:
    yield Study("node", [gated_match_ends_only_after_a_whole_window], list_values)
    if "python" in scope.cores:
        of_swa = [sglang_swa_validator_equals_the_spec, ungated_match_ends_wherever_full_is_cached]
        outputs = dict.fromkeys(("accepts", "accepts_next"), BOOLEAN)
        yield LiftedStudy(
            "swa node", of_swa, list_values, "validators:judge_path", variables=PATH, outputs=outputs, assume=_is_a_path
        )
        of_node = {FULL: sglang_full_validator_equals_the_spec, MAMBA: sglang_mamba_validator_equals_the_spec}
        for component, obligation in of_node.items():
            yield LiftedStudy(
                "node", [obligation], list_values, "validators:judge_node",
                variables={"component": (component,), **NODE}, outputs={"accepts": BOOLEAN}, assume=_is_on_a_path,
            )  # fmt: skip
    depth = 3 if scope.thorough else 2
    bounds = f"paths of up to {depth} short nodes with SWA or states in every place, and 4 large paths, on each core"
    trees = list(_small_trees(scope))
    yield Study("tree", [cores_match_small_trees_as_the_spec_does], _describe_tree, "trees:match_path", trees, bounds)

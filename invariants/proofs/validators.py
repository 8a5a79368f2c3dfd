"""Where a match may end."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from radixspec.models.state import FULL, MAMBA, ROOT, SWA, Node, Settings
from radixspec.models.tree.match import deepest_usable, present, window_step

from .evidence import Evidence, Inputs, Row, Scope, Study, differences, enumerated, list_values
from .solver import HOLDS, prove
from .symbols import BOOLEAN, Lifted, Variables, choose, every, implies

ANY_PATH = "every window and path length"
RING_PAGE = 4
_PLACES = ("", "d", "h", "dh")  # nowhere, on the device, on the host, on both
_FLAGS = ("hicache", "device_only", "full_on_device", "full_on_host", "on_device", "on_host")
NODE: Variables = {**dict.fromkeys(_FLAGS, BOOLEAN), "length": (1, 2), "locks": (0, 1)}
WINDOW_STEP: Variables = {**NODE, "gated": BOOLEAN, "at_root": BOOLEAN, "window": (1, 2, 3), "run": (0, 1, 2, 3)}


def _is_on_a_path(given: Any) -> Any:
    """A match walks only over nodes with Full KV, and SWA or a state is on the device only beside it."""
    return every(
        given.full_on_device | given.full_on_host,
        implies(given.on_device, given.full_on_device),
        implies(given.on_host | given.full_on_host, given.hicache),
        given.length >= 1,
        given.locks >= 0,
    )


def _is_a_window_step(given: Any) -> Any:
    return every(_is_on_a_path(given), given.window >= 1, given.run >= 0)


def gated_match_ends_only_after_a_whole_window(_: Sequence[Row]) -> Evidence:
    """By induction: the `run` positions before `end` all have SWA. `position` stands for any one of them."""
    numbers = dict.fromkeys(("end", "run", "position"), range(4)) | dict.fromkeys(("length", "window"), (1, 2, 3))

    def covered(given: Any, end: Any, span: Any) -> Any:
        inside = every(given.position >= 0, given.position >= end - span, given.position < end)
        return implies(inside, given.position_has_swa)

    def assume(given: Any) -> Any:
        in_node = (given.end <= given.position) & (given.position < given.end + given.length)
        sizes = every(given.end >= 0, given.run >= 0, given.length >= 1, given.window >= 1)
        same = implies(in_node, given.position_has_swa == given.has_swa)
        return every(sizes, same, covered(given, given.end, given.run))

    def claim(given: Any) -> dict[str, Any]:
        run, accepts = window_step(given.run, given.has_swa, given.length, given.window, gated=True)
        end = given.end + given.length
        induction = every(covered(given, 0, given.window), run >= 0, covered(given, end, run))
        return {HOLDS: induction & implies(accepts, covered(given, end, given.window)), "accepts": accepts}

    return prove({**numbers, "has_swa": BOOLEAN, "position_has_swa": BOOLEAN}, assume, claim, ANY_PATH)


def _lifted(rows: Sequence[Row]) -> tuple[Variables, Lifted]:
    return rows[0].inputs["variables"], Lifted(*rows[0].seen["lifted"])


def sglang_swa_validator_equals_the_spec(rows: Sequence[Row]) -> Evidence:
    """Both accept alike and go on with the same run, counted up to a window. So they agree along any path."""
    variables, validator = _lifted(rows)

    def claim(given: Any) -> dict[str, Any]:
        has_swa = present(given.on_device, given.on_host, given.device_only)
        before = choose(given.at_root, given.window, given.run)
        run, accepts = window_step(before, has_swa, given.length, given.window, given.gated)
        run = min(run, given.window)
        return {
            HOLDS: (validator("accepts") == accepts) & (validator("run") == run),
            "the spec accepts": accepts,
            "SGLang accepts": validator("accepts"),
            "the spec's run": run,
            "SGLang's run": validator("run"),
        }

    return prove(variables, _is_a_window_step, claim, ANY_PATH, validator, "spec")


def ungated_match_ends_wherever_full_is_cached(rows: Sequence[Row]) -> Evidence:
    variables, validator = _lifted(rows)

    def assume(given: Any) -> Any:
        return every(_is_a_window_step(given), given.gated == 0, given.full_on_device, given.hicache == 0)

    return prove(variables, assume, lambda _: {HOLDS: validator("accepts")}, ANY_PATH, validator)


def _accepts_what_is_present(rows: Sequence[Row], on_device: str, on_host: str) -> Evidence:
    variables, validator = _lifted(rows)

    def claim(given: Any) -> dict[str, Any]:
        accepts = present(getattr(given, on_device), getattr(given, on_host), given.device_only)
        verdicts = {"the spec accepts": accepts, "SGLang accepts": validator("accepts")}
        return {HOLDS: validator("accepts") == accepts, **verdicts}

    return prove(variables, _is_on_a_path, claim, "every node", validator, "spec")


def sglang_full_validator_equals_the_spec(rows: Sequence[Row]) -> Evidence:
    return _accepts_what_is_present(rows, "full_on_device", "full_on_host")


def sglang_mamba_validator_equals_the_spec(rows: Sequence[Row]) -> Evidence:
    return _accepts_what_is_present(rows, "on_device", "on_host")


def cores_match_small_trees_as_the_spec_does(rows: Sequence[Row]) -> Evidence:
    return enumerated(rows, lambda row: differences(row, _expected_match(row.inputs)))


def _expected_match(tree: Inputs) -> dict[str, int]:
    settings = Settings(window=tree["window"], gated=tree["gated"], state_grid=1 if tree["mamba"] else None)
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
) -> Iterator[Any]:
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


def _describe_tree(tree: Inputs) -> str:
    words = {"d": "device", "h": "host", "dh": "device+host"}
    nodes = [
        f"[{length}: "
        + ", ".join(f"{name} {words[at]}" for name, at in zip(("Full", "SWA", "Mamba"), places, strict=True) if at)
        + "]"
        for length, *places in tree["nodes"]
    ]
    settings = {name: value for name, value in tree.items() if name != "nodes" and value}
    return f"{list_values(settings)}, path {' '.join(nodes)}"


def studies(scope: Scope) -> Iterator[Study]:
    yield Study("node", [gated_match_ends_only_after_a_whole_window], list_values)
    if "python" in scope.cores:
        of_swa = [sglang_swa_validator_equals_the_spec] + [ungated_match_ends_wherever_full_is_cached] * scope.thorough
        for component, obligations, variables in (
            (SWA, of_swa, WINDOW_STEP),
            (FULL, [sglang_full_validator_equals_the_spec], NODE),
            (MAMBA, [sglang_mamba_validator_equals_the_spec], NODE),
        ):
            inputs = [{"component": component, "variables": variables}]
            yield Study(f"{component} node", obligations, list_values, "validators:lift_validator", inputs)
    bounds = f"every path of up to {3 if scope.thorough else 2} nodes, on each core"
    trees = list(_small_trees(scope))
    yield Study("tree", [cores_match_small_trees_as_the_spec_does], _describe_tree, "trees:match_path", trees, bounds)

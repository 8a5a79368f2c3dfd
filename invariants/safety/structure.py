"""tree-structure: the tree is well formed. sanity-check: SGLang's own check agrees."""

import re
from collections.abc import Callable, Iterator

from radixspec.invariants import causes
from radixspec.invariants.history import Step
from radixspec.invariants.observation import NodeView, describe
from radixspec.invariants.violation import Violation, contract, pool_label
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Prefix
from radixspec.models.tree.insert import whole_pages

CHECK = "tree-structure"


def check(step: Step) -> Iterator[Violation]:
    for prefix in step.after.misplaced[:1]:
        yield contract(CHECK, "key", f"node {describe(prefix)} is not where its key leads")
    for prefix, node in step.after.nodes.items() if step.after.nodes != step.before.nodes else ():
        if problem := _problem(step, prefix, node):
            yield contract(CHECK, problem, f"node {describe(prefix)} {problem}")
            break
    expected = _tallies(step) if step.after.tallies else {}
    for name, tally in step.after.tallies.items():
        if tally != expected[name]:
            detail = f"it gives {tally}, and the nodes hold {expected[name]}"[:160]
            yield contract(CHECK, name, f"{name} does not agree with the tree", detail)
    for complaint in step.seen.complaints:
        kind = re.sub(r"\[[^]]*\d\)?\]|\{.*?\}|-?\d+", "#", complaint)
        summary = f"SGLang's sanity_check fails: {complaint}"
        yield contract("sanity-check", kind, summary, facts=causes.of_a_complaint(step, complaint))


def _tallies(step: Step) -> dict[str, object]:
    nodes = step.after.nodes

    def slots(component: str) -> list[int]:
        return sorted(slot for node in nodes.values() for slot in node.slots.get((DEVICE, component), ()))

    def placed(chosen: Callable[[NodeView], bool]) -> list[tuple[int, int]]:
        return sorted(
            (slot, position)
            for prefix, node in nodes.items()
            if chosen(node)
            for position, slot in enumerate(node.slots.get((DEVICE, FULL), ()), len(prefix.units) - node.length)
        )

    settings = step.serving.tree
    has_window, free_rows = (
        bool(settings.window),
        step.serving.rows - sum(bool(it.row) for it in step.after.requests.values()),
    )
    return {
        # Each free row has a ring of its own.
        "swa_available_size of a ring": free_rows * whole_pages(settings.window or 0, settings.page),
        "total_size": (len(slots(FULL)), sum(len(slots(name)) for name in settings.components[1:])),
        "all_values_flatten": slots(FULL),
        "all_mamba_values_flatten": slots(MAMBA),
        "walk_for_kv_canary of unlocked nodes": placed(lambda node: not node.full_locks),
        "walk_for_kv_canary of nodes with SWA": placed(lambda node: (DEVICE, SWA) in node.slots or not has_window),
    }


def _problem(step: Step, prefix: Prefix, node: NodeView) -> str | None:
    settings = step.serving.tree
    if node.length % settings.page:
        return "is not a whole number of pages"
    for pool, slots in node.slots.items():
        if len(slots) != (1 if pool[1] == MAMBA else node.length):
            return f"has the wrong number of {pool_label(pool)} slots"
        if pool[0] == DEVICE and (DEVICE, FULL) not in node.slots:
            return f"has {pool_label(pool)} without Full"
    if (DEVICE, FULL) not in node.slots and (HOST, FULL) not in node.slots:
        return "has Full on neither tier"
    if start := len(prefix.units) - node.length:
        parent = step.after.nodes.get(prefix.cut(start))
        if parent is None:
            return "has no parent"
        for tier in (DEVICE,) if settings.write_back else (DEVICE, HOST):
            if (tier, FULL) in node.slots and (tier, FULL) not in parent.slots:
                return f"is on the {tier} while its parent is not"
    return None

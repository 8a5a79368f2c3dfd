"""Layouts: which can be built, and on which the tree's SWA gates a match."""

import itertools
from collections.abc import Iterator, Sequence

from radixspec.models.launch import layouts
from radixspec.models.launch.layouts import Layout
from radixspec.models.launch.write_policy import ROLES
from radixspec.models.tree.match import present, window_step

from .evidence import Counterexample, Evidence, Inputs, Row, Scope, Study, differences, enumerated, list_values
from .lifting import formula
from .solver import HOLDS, Code, Given, LiftedStudy, prove, prove_of
from .symbols import BOOLEAN, Outputs, Value, Variables, choose, every, implies

LAYOUT: Variables = dict.fromkeys(Layout._fields, BOOLEAN) | {"role": ROLES, "page": (1, 2, 256)}
EVERY_LAYOUT = "every layout that the model can build, at every page size"
DEEPSEEK_V4_PAGE = 256
POOLS = (
    Layout(paged_swa=True),
    Layout(paged_swa=True, page=2),
    Layout(paged_swa=True, deepseek_v4=True, page=DEEPSEEK_V4_PAGE),
    Layout(ring=True, deepseek_v4=True, page=DEEPSEEK_V4_PAGE),
    Layout(request_window=True, deepseek_v4=True, page=DEEPSEEK_V4_PAGE),
    Layout(request_window=True, draft_swa=True, deepseek_v4=True, page=DEEPSEEK_V4_PAGE),
)


def _layout(given: Given) -> Layout:
    return Layout(*(getattr(given, name) for name in Layout._fields))


def _buildable(given: Given) -> bool:
    return layouts.is_buildable(_layout(given))


def _lacks_swa_host_pool(given: Given) -> Value:
    return given.hicache and layouts.has_swa_component(_layout(given)) and not given.swa_host_pool


def every_buildable_layout_has_exactly_one_gate_rule() -> Evidence:
    def claim(given: Given) -> Outputs:
        rules = sum(rule.applies(_layout(given)) for rule in layouts.GATE_RULES)
        return {HOLDS: rules == 1, "rules that apply": rules}

    return prove(LAYOUT, _buildable, claim, EVERY_LAYOUT)


def prefix_backed_up_as_the_layout_allows_is_matchable() -> Evidence:
    """By induction along a host-only path. `gap` is where the last stretch without SWA ends; 0 for none."""
    numbers = dict.fromkeys(("end", "gap", "run"), range(3)) | dict.fromkeys(("length", "window"), (1, 2))

    def run_follows_gap(given: Given, end: Value, gap: Value, run: Value) -> Value:
        return every(gap >= 0, gap <= end, run == choose(gap > 0, end - gap, end + given.window))

    def assume(given: Given) -> Value:
        return every(
            formula(lambda: _buildable(given) and given.hicache and layouts.has_swa_component(_layout(given))),
            implies(given.swa_on_host, given.swa_host_pool),
            given.length >= 1,
            given.window >= 1,
            run_follows_gap(given, given.end, given.gap, given.run),
        )

    def claim(given: Given) -> Outputs:
        gated = formula(lambda: layouts.is_gated(_layout(given)))
        has_swa = present(False, given.swa_on_host, device_only=False)
        run, accepts = window_step(given.run, has_swa, given.length, given.window, gated)
        end = given.end + given.length
        gap = choose(has_swa, given.gap, end)
        backed_up = implies(given.swa_host_pool, (gap == 0) | (end - gap >= given.window))
        at_root = run_follows_gap(given, 0, 0, given.window)
        holds = every(at_root, run_follows_gap(given, end, gap, run), implies(backed_up, accepts))
        return {HOLDS: holds, "gated": gated, "matchable": accepts}

    variables = {**LAYOUT, **numbers, "swa_on_host": BOOLEAN}
    return prove(variables, assume, claim, "every layout that the model can build, window and path length")


def sglang_gate_reads_only_what_the_model_has(code: Code) -> Evidence:
    advice = ("Add it to models/launch/layouts.py and give it a rule.",)
    names = sorted({name for row in code.rows for name in row.seen["unknown_inputs"]})
    found = [Counterexample({"reads": name}, "input", advice, "spec") for name in names]
    bounds = f"reads of the pool, the allocator, settings and the environment in {len(code.rows):,} runs"
    return Evidence("traced", bounds, found)


def sglang_gate_equals_the_spec(code: Code) -> Evidence:
    def claim(given: Given) -> Outputs:
        gated = layouts.is_gated(_layout(given))
        return {HOLDS: given.gated == gated, "gated by the spec": gated, "gated by SGLang": given.gated}

    return prove_of(code, claim, EVERY_LAYOUT, "spec")


def layout_without_swa_host_pool_is_not_gated(code: Code) -> Evidence:
    def claim(given: Given) -> Outputs:
        return {HOLDS: given.gated == 0, "gated by SGLang, so that no host hit is possible": given.gated}

    return prove_of(code, claim, EVERY_LAYOUT, where=_lacks_swa_host_pool)


def layout_that_serves_the_trees_swa_is_gated(code: Code) -> Evidence:
    def claim(given: Given) -> Outputs:
        return {HOLDS: given.gated, "gated by SGLang": given.gated}

    return prove_of(code, claim, EVERY_LAYOUT, where=lambda given: given.paged_swa and given.role != "decode")


def sglang_builds_the_layouts_that_the_spec_does(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> list[Counterexample]:
        layout = _layout_of(row)
        if unlike := differences(row, {"built": layouts.is_buildable(layout)}):
            refusal = row.seen.get("refusal", "")
            return [found._replace(details=(*found.details, refusal)) for found in unlike]
        if not row.seen["built"]:
            return []
        has_swa = layouts.has_swa_component(layout)
        expected = {"swa_component": has_swa, "swa_host_pool": layout.swa_host_pool}
        return differences(row, expected | {"gated": has_swa and layouts.is_gated(layout)})

    return enumerated(rows, judge)


def built_layout_matches_what_it_backed_up(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> Iterator[Counterexample]:
        hit, length = row.seen["host_hit"], row.seen["backed_up"]
        if hit != length:
            yield Counterexample(row.inputs, "host hit", (f"{length} tokens are on the host, and {hit} are matched",))

    return enumerated((row for row in rows if "host_hit" in row.seen), judge)


def _layout_of(row: Row) -> Layout:
    return Layout(**{name: row.inputs[name] for name in Layout._fields})


def _layouts_to_build(scope: Scope) -> Iterator[Inputs]:
    """A decode server without its radix cache builds no tree, so it is left out."""
    roles = [("null", False), ("decode", True)] + [("null", True), ("prefill", False)] * scope.thorough
    tiers = [(False, False)] + [(True, False)] * scope.has_host + [(True, True)] * ("storage" in scope.tiers)
    for pool, (role, radix), (hicache, buffer_only) in itertools.product(POOLS, roles, tiers):
        layout = pool._replace(role=role, decode_radix=radix, hicache=hicache, buffer_only=buffer_only)
        layout = layout._replace(swa_host_pool=layouts.gets_swa_host_pool(layout))
        if not (buffer_only and role == "decode"):  # the launch arguments refuse it
            cores = scope.cores if scope.thorough or not buffer_only else scope.cores[-1:]
            yield from (layout._asdict() | {"core": core} for core in cores)


def describe(inputs: Inputs) -> str:
    return list_values({name: value for name, value in inputs.items() if value != "null"})


def studies(scope: Scope) -> Iterator[Study]:
    of_spec = [every_buildable_layout_has_exactly_one_gate_rule, prefix_backed_up_as_the_layout_allows_is_matchable]
    yield Study("layout", of_spec, describe)
    of_gate = [
        layout_without_swa_host_pool_is_not_gated,
        layout_that_serves_the_trees_swa_is_gated,
        sglang_gate_equals_the_spec,
        sglang_gate_reads_only_what_the_model_has,
    ]
    yield LiftedStudy(
        "layout", of_gate, describe, "layouts:gate", variables=LAYOUT, outputs={"gated": BOOLEAN}, assume=_buildable
    )
    built = [sglang_builds_the_layouts_that_the_spec_does] + [built_layout_matches_what_it_backed_up] * scope.has_host
    bounds = f"{len(POOLS)} tiny real pools, by server role and host tier"
    yield Study("layout", built, describe, "layouts:build_layout", list(_layouts_to_build(scope)), bounds, True)

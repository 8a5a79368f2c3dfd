"""Layer maps: a pipeline stage transfers exactly its own layers, each to its own pool."""

import itertools
from collections.abc import Iterator, Sequence

from radixspec.models.launch.layer_maps import Layers, deepseek_v4_pools, is_transfer, routes, take_place, transfer_id

from .evidence import Counterexample, Evidence, Inputs, Row, Scope, Study, digest, enumerated, list_values
from .solver import HOLDS, Given, prove
from .symbols import BOOLEAN, Outputs, Value, every, implies

_RATIOS = (0, 0, 4, 128, 4, 128, 4, 128)
# A model with both SWA and Mamba has a state in every layer, beside its attention.
MODELS: dict[str, Sequence[Value]] = {
    "DeepSeek-V4": _RATIOS,
    "DeepSeek-V4 ring": _RATIOS,
    "SWA": ("swa", "swa", "full", "swa", "full", "full", "swa", "full"),
    "Mamba": ("mamba", "mamba", "full", "mamba", "full", "full", "mamba", "full"),
    "SWA and Mamba": ("swa+mamba", "swa+mamba", "full+mamba", "swa+mamba", "full+mamba", "swa+mamba"),
}
_GATE_STAGES = ((0, 4), (1, 5), (4, 8))
_MOST_ROUTES_SHOWN = 3


def transfer_ids_and_stage_layers_correspond_one_to_one() -> Evidence:
    def claim(given: Given) -> Outputs:
        start, end = given.start, given.end
        transfer = transfer_id(given.layer, start)
        in_stage = (start <= given.layer) & (given.layer < end)
        distinct = implies(transfer == transfer_id(given.other, start), given.layer == given.other)
        # `other` also stands for any transfer id, and this is the layer that has it.
        onto = transfer_id(start + given.other, start) == given.other
        return {HOLDS: every(in_stage == is_transfer(transfer, start, end), distinct, onto), "transfer id": transfer}

    variables = dict.fromkeys(("start", "end", "layer", "other"), range(6))
    return prove(variables, lambda given: (given.start >= 0) & (given.start < given.end), claim, "every stage")


def each_layer_has_a_place_of_its_own_in_its_pool() -> Evidence:
    """By induction over a stage's layers: the places given out are exactly those below `taken`."""

    def assume(given: Given) -> Value:
        return every(given.taken >= 0, given.place >= 0, given.place_is_given == (given.place < given.taken))

    def claim(given: Given) -> Outputs:
        place, taken = take_place(given.taken, given.holds_layer)
        fresh = implies(place == given.place, given.place_is_given == 0)
        packed = (given.place_is_given | (place == given.place)) == (given.place < taken)
        return {HOLDS: every(given.holds_layer == (place >= 0), fresh, packed), "the layer's place": place}

    variables = {"taken": range(4), "place": range(5), "place_is_given": BOOLEAN, "holds_layer": BOOLEAN}
    return prove(variables, assume, claim, "every mix and number of layers")


def _pools(model: str, layers: Sequence[Value]) -> Layers:
    if model.startswith("DeepSeek-V4"):
        return [deepseek_v4_pools(ratio, ring=model.endswith("ring")) for ratio in layers]
    return [layer.split("+") for layer in layers]


def _expected(inputs: Inputs) -> set[tuple[Value, ...]]:
    return set(routes(_pools(inputs["model"], inputs["layers"]), inputs["start"], inputs["end"]))


def sglang_transfers_each_layer_of_a_stage_to_its_own_pool(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> Iterator[Counterexample]:
        expected, seen = _expected(row.inputs), {tuple(route) for route in row.seen["routes"]}
        lines = [f"missing: {_tell(route)}" for route in sorted(expected - seen)[:_MOST_ROUTES_SHOWN]]
        lines += [f"instead: {_tell(route)}" for route in sorted(seen - expected)[:_MOST_ROUTES_SHOWN]]
        if lines:
            yield Counterexample(row.inputs, "routes", tuple(lines), code=digest([row.inputs, sorted(seen)]))
        if garbled := row.seen["garbled"]:
            yield Counterexample(
                row.inputs, "content", tuple(garbled[:_MOST_ROUTES_SHOWN]), code=digest([row.inputs, garbled])
            )
        if (count := row.seen["transfers"]) != (layers := row.inputs["end"] - row.inputs["start"]):
            yield Counterexample(row.inputs, "count", (f"the stage has {layers} layers and {count} transfers",))

    return enumerated(rows, judge)


def sglang_layer_waits_for_its_own_transfer(rows: Sequence[Row]) -> Evidence:
    def judge(row: Row) -> Iterator[Counterexample]:
        waits = {(pool, layer): transfers for pool, layer, transfers in row.seen["waits"]}
        for transfer, pool, _, layer in sorted(_expected(row.inputs)):
            if set(waits[pool, layer]) != {transfer}:
                detail = f"reading layer {layer} of the {pool} pool waits for {waits[pool, layer]}, not for {transfer}"
                yield Counterexample(row.inputs, "wait", (detail,))

    return enumerated(rows, judge)


def _tell(route: tuple[Value, ...]) -> str:
    transfer, pool, place, layer = route
    return f"transfer {transfer} fills layer {layer}, at place {place} of the {pool} pool"


def _stages(scope: Scope) -> Iterator[Inputs]:
    for model, layers in MODELS.items():
        splits = itertools.combinations(range(len(layers) + 1), 2) if scope.thorough else _GATE_STAGES
        for start, end in splits:
            end = min(end, len(layers))
            pools = _pools(model, layers)
            lacks = {pool for layer in pools for pool in layer}.difference(*pools[start:end])
            stage = {"start": start, "end": end, "lacks": "+".join(sorted(lacks))}
            yield {"model": model, "layers": layers, **stage, "core": scope.cores[0]}


def describe(inputs: Inputs) -> str:
    if "model" not in inputs:
        return list_values(inputs)
    layers = ",".join(map(str, inputs["layers"]))
    return f"[{inputs['start']},{inputs['end']}) of a {inputs['model']} model with layers [{layers}]"


def studies(scope: Scope) -> Iterator[Study]:
    of_spec = [transfer_ids_and_stage_layers_correspond_one_to_one, each_layer_has_a_place_of_its_own_in_its_pool]
    yield Study("stage", of_spec, describe)
    if scope.has_host:
        of_assembler = [sglang_transfers_each_layer_of_a_stage_to_its_own_pool, sglang_layer_waits_for_its_own_transfer]
        bounds = f"{'every stage' if scope.thorough else f'{len(_GATE_STAGES)} stages'} of {len(MODELS)} small models"
        yield Study("stage", of_assembler, describe, "stages:transfer_stage", list(_stages(scope)), bounds)

"""What both drivers' models do: read what attention would, after SGLang's own waits, and write stamps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import as_tensor

from radixspec.invariants.activities import Content
from radixspec.invariants.observation import Pool
from radixspec.models.state import DEVICE, FULL, MAMBA, SWA

from . import release
from .hardware import accesses
from .record import memory
from .record.snapshot import read_mappings
from .stack import Stack
from .theirs import Tensor

Slots = dict[str, list[int]]  # by component


class Read(NamedTuple):
    slots: Slots
    seen: dict[str, list[Content]]


class Attention:
    def __init__(self, stack: Stack, lanes: dict[Pool, memory.Lanes], transfers_kv: bool = False) -> None:
        self.stack, self.windows = stack, stack.config.settings().windows
        self.lanes = {component: lanes[DEVICE, component] for component in stack.layers}
        self.order = sorted(
            (layer, component, index) for component, own in stack.layers.items() for index, layer in enumerate(own)
        )
        self.can_race = bool(stack.config.write_policy) or transfers_kv
        if self.can_race and stack.config.mamba:
            states = stack.allocator.state.pool
            states.copy_from, states.clear_slots = (
                partial(self._on_states, call) for call in (states.copy_from, states.clear_slots)
            )

    def read(self, rows: Sequence[list[int]], states: Sequence[int], is_loading: bool) -> list[Read]:
        """`rows` has each request's Full slots so far. During a load-back, each layer is read after its own wait."""
        mappings, reads = read_mappings(self.stack), []
        for index, row in enumerate(rows):
            slots = {FULL: row} | ({MAMBA: [states[index]]} if states else {})
            for window, mapping in mappings.items():
                slots[window] = [mapping[slot] for slot in row[-self.windows[window] :]]
            reads.append(slots)
        seen = {component: list(lanes.buffers) for component, lanes in self.lanes.items()}
        for layer, component, index in self.order if is_loading or self.can_race else ():
            own = range(index, len(seen[component]), len(self.stack.layers[component]))
            if is_loading:
                self._wait_for(layer, component)
                for lane in own:
                    seen[component][lane] = self.lanes[component].copy_of(lane)
            self.touch(component, [slot for slots in reads for slot in slots[component]], False, own)
        decoded = [lanes.decode(seen[component]) for component, lanes in self.lanes.items()]
        content = dict(zip(self.lanes, memory.read(decoded), strict=True))
        return [
            Read(
                slots,
                {part: [content[part][it // self.lanes[part].grain] for it in own] for part, own in slots.items()},
            )
            for slots in reads
        ]

    def _wait_for(self, layer: int, component: str) -> None:
        pool = self.stack.pool
        if component == MAMBA:
            pool.layer_router.read(layer, STATE_PART)
        elif self.stack.config.ring:
            pool.get_unified_kv(layer)
        else:
            pool.get_key_buffer(layer)

    def touch(
        self, component: str, slots: list[int], writes: bool, lanes: Sequence[int] = (), actor: str = "a forward"
    ) -> None:
        if self.can_race and not (self.stack.config.ring or self.stack.config.unified):
            addresses = self.lanes[component].addresses
            own, slots = [addresses[lane] for lane in lanes] or addresses, list(self._own_rows(component, slots, slots))
            accesses.launch(actor, (accesses.Touch(address, DEVICE, slots, writes) for address in own))

    def _own_rows(self, component: str, slots: list[int], stamps: list[int]) -> dict[int, int]:
        """A ring writes a row with the last of its tokens. A context-parallel rank has only its share of them."""
        grain, phase = self.lanes[component].grain, self.lanes[component].phase
        return {slot // grain: stamp for slot, stamp in zip(slots, stamps, strict=True) if slot % grain == phase}

    def _on_states(self, call: Callable[..., None], *args: Tensor) -> None:
        """A copy or a clear, whose last argument is what it writes."""
        for indices in args:
            self.touch(MAMBA, indices.tolist(), indices is args[-1], actor="a copy of a state")
        call(*args)

    def write_states(self, stamps: dict[int, int]) -> None:
        self.touch(MAMBA, list(stamps), True)
        self.lanes[MAMBA].write(list(stamps), list(stamps.values()))

    def write_kv(self, slots: Tensor, written: list[int]) -> None:
        stack, config = self.stack, self.stack.config
        if self.lanes[FULL].grain > 1:
            self.touch(FULL, slots.tolist(), True)
            rows = self._own_rows(FULL, slots.tolist(), written)
            self.lanes[FULL].write(list(rows), list(rows.values()))
            return
        windows = None
        if config.unified:
            storage = stack.cache.kv_storage()
            windows = {name: storage.window_ids(name, slots) for name in stack.sub_pools.values()}
            slots = stack.allocator.translate_write_loc(slots)
        elif config.window:
            windows = {SWA: stack.allocator.translate_loc_from_full_to_swa(slots)}
        for component, own in ({FULL: slots} | (windows or {})).items() if not config.unified else ():
            self.touch(component, own.tolist(), True)
            self.lanes[component].write_sides(own.tolist(), written)
        place = release.adapted(KVWriteLoc)(slots, physical=True, window_locs=windows)
        for component in stack.layers.keys() - {MAMBA}:
            words, layers = as_tensor(self.lanes[component].encode(written)), stack.layers[component]
            rows = words.view(stack.pool.dtype).unflatten(2, (config.heads, -1)).unbind()
            for index, layer in enumerate(layers):
                stack.pool.set_kv_buffer(SimpleNamespace(layer_id=layer), place, rows[index], rows[index - len(layers)])

"""Two ranks in one process. They are threads, but only the one that holds the baton runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ClassVar
from unittest.mock import patch

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeNode, get_and_increase_time_counter

_CLOCKS = get_and_increase_time_counter.__globals__


class RanksDisagree(Exception):
    """Real ranks would hang, or reduce unrelated values."""


class Baton:
    active: ClassVar[Baton]

    def __init__(self) -> None:
        self.rank = 0
        self.groups_made = [0, 0]
        # Ranks compare a digest of node ids, so each counts its own.
        self.node_counters = [UnifiedTreeNode.counter] * 2
        # A policy may weigh recency against something else, so each has its own clock too.
        clock = {name: _CLOCKS[name] for name in get_and_increase_time_counter.__code__.co_names if name in _CLOCKS}
        self.clocks = [clock, clock]
        self.offer: tuple[str, list[object]] | None = None

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        Baton.active = self
        self.turns = [threading.Semaphore(0), threading.Semaphore(0)]
        self.finished = [False, False]
        self.errors: list[BaseException] = []
        second = threading.Thread(target=self._run_rank, args=(1, jobs[1]), daemon=True)
        second.start()
        self.turns[0].release()
        self._run_rank(0, jobs[0])
        second.join()
        if self.errors:
            raise self.errors[0]

    def _run_rank(self, rank: int, job: Callable[[], None]) -> None:
        self._take(rank)
        try:
            with torch.inference_mode():
                job()
        except BaseException as error:
            self.errors.append(error)
        self.finished[rank] = True
        self._pass(rank)

    def _take(self, rank: int) -> None:
        self.turns[rank].acquire()
        self.rank, UnifiedTreeNode.counter = rank, self.node_counters[rank]
        _CLOCKS.update(self.clocks[rank])

    def _pass(self, rank: int) -> None:
        self.node_counters[rank] = UnifiedTreeNode.counter
        self.clocks[rank] = {name: _CLOCKS[name] for name in self.clocks[rank]}
        self.turns[1 - rank].release()

    def new_group(self) -> str:
        self.groups_made[self.rank] += 1
        return f"group {self.groups_made[self.rank]}"

    def exchange(self, collective: str, value: object) -> list[object]:
        """Both ranks' values, by rank, once both have entered the same collective."""
        rank = self.rank
        if self.offer is None:
            offer = self.offer = (collective, [value, value])
            if not self.finished[1 - rank]:
                self._pass(rank)
                self._take(rank)
            if self.offer is offer:
                raise RanksDisagree(f"rank {rank} waits in a collective ({collective}) that the other never enters")
            return offer[1]
        (entered, values), self.offer = self.offer, None
        if entered != collective:
            raise RanksDisagree(f"rank {rank} enters {collective} while the other is in {entered}")
        values[rank] = value
        return values


def _all_reduce(tensor: torch.Tensor, op: torch.distributed.ReduceOp, group: str) -> None:
    values = Baton.active.exchange(f"{op.name} of {tensor.numel()} values in {group}", tensor.clone())
    tensor.copy_({"MIN": torch.minimum, "MAX": torch.maximum, "SUM": torch.add}[op.name](*values))


def _all_gather_object(gathered: list[object], value: object, group: str) -> None:
    gathered[:] = Baton.active.exchange(f"a gather in {group}", value)


@contextmanager
def two_ranks() -> Iterator[None]:
    with ExitStack() as undo:
        collectives = patch.multiple(
            torch.distributed,
            get_world_size=lambda group=None: 2,
            get_process_group_ranks=lambda group: [0, 1],
            all_reduce=_all_reduce,
            all_gather_object=_all_gather_object,
        )
        undo.enter_context(collectives)
        new_group = patch.object(parallel_state, "create_custom_parallel_group", lambda **_: Baton.active.new_group())
        undo.enter_context(new_group)
        yield

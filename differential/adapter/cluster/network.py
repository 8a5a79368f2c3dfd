"""A rank's collectives. Gloo carries each over loopback, once the conductor has seen that its peers are there."""

from __future__ import annotations

import traceback
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator
from torch import distributed
from torch.distributed import ProcessGroup, ProcessGroupGloo

from radixspec.differential.adapter.served import tasks
from radixspec.differential.adapter.theirs import Params, Result, Tensor

from .messages import Blocked, Channel, Collective, Posted

_COLLECTIVES = ("allreduce", "broadcast", "allgather", "all_gather_single", "gather", "scatter", "reduce", "barrier")
# These need GPUs, or shared memory that would outlive a killed process.
_NO_OTHER_TRANSPORT = dict.fromkeys(("use_pynccl", "use_custom_allreduce", "use_message_queue_broadcaster"), False)
_PLUMBING = ("/utils/process_group.py", "/distributed/")


def _place() -> str:
    """SGLang's two innermost callers that are more than a wrapper."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    theirs = (it for it in codes if "/sglang/" in it.co_filename and not any(map(it.co_filename.count, _PLUMBING)))
    return " in ".join(code.co_name for code, _ in zip(theirs, range(2), strict=False))


def _told(tensor: Tensor) -> str:
    return f"{tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}"


def _method(call: Callable[..., Result]) -> Callable[..., Result]:
    return lambda group, *args, **kwargs: call(group, *args, *kwargs.values())


class Network:
    def __init__(self, rank: int, size: int, folder: Path) -> None:
        self.rank, self.everyone, self.folder = rank, tuple(range(size)), folder
        self.backends: dict[tuple[int, ...], ProcessGroupGloo] = {}
        self.counts: Counter[tuple[Channel, bool]] = Counter()
        self.posted: list[Posted] = []
        self.blocked: dict[str, Blocked] = {}
        self.idle: set[str] = set()  # the tasks that only wait for work

    def install(self) -> None:
        """For the life of the process. SGLang's groups stay torch's fake ones, and share a gloo group by members."""
        for name in _COLLECTIVES:
            setattr(ProcessGroup, name, _method(partial(self._collective, name)))
        ProcessGroup.send, ProcessGroup.recv = _method(self._send), _method(self._receive)
        create = GroupCoordinator.__init__
        GroupCoordinator.__init__ = lambda *args, **kwargs: create(*args, **kwargs | _NO_OTHER_TRANSPORT)
        if len(self.everyone) > 1:
            self._backend(self.everyone)

    def _backend(self, members: tuple[int, ...]) -> ProcessGroupGloo:
        if members not in self.backends:
            options = ProcessGroupGloo._Options()
            options._devices, options._threads = [ProcessGroupGloo.create_device(hostname="127.0.0.1")], 1
            store = distributed.FileStore(str(self.folder / "-".join(map(str, members))), len(members))
            self.backends[members] = ProcessGroupGloo(store, members.index(self.rank), len(members), options)
        return self.backends[members]

    def wait_for(self, what: Collective | Posted | None) -> None:
        task = tasks.current()
        self.blocked[task.name] = Blocked(task.name, what, _place(), task.name in self.idle)
        task.wait_for_its_turn()
        del self.blocked[task.name]

    def _collective(self, name: str, group: ProcessGroup, *args: Params) -> Result:
        members = tuple(distributed.get_process_group_ranks(group))
        *tensors, options = args
        inputs = tensors[-1] if tensors and name != "scatter" else []
        shapes = [_told(it) for it in (inputs if isinstance(inputs, list) else [inputs])]
        detail = [options.reduceOp.op.name] if hasattr(options, "reduceOp") else []
        detail += [f"root {options.rootRank}"] if hasattr(options, "rootRank") else []
        if len(members) > 1:
            self.wait_for(Collective(group.group_name, members, f"{name}({', '.join(shapes + detail)})"))
        with torch.inference_mode(False):
            copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, tensors)
        work = getattr(self._backend(members), name)(*copies, options)
        work.wait()
        # Gloo's threads may not write into a tensor that was made for inference.
        for mine, copy in zip(*map(torch.utils._pytree.tree_leaves, (tensors, copies)), strict=True):
            mine.copy_(copy)
        return work

    def _post(self, group: ProcessGroup, tensor: Tensor, other: int, tag: int, is_send: bool) -> tuple[Posted, Result]:
        peer = distributed.get_process_group_ranks(group)[other]
        channel = (group.group_name, self.rank, peer, tag) if is_send else (group.group_name, peer, self.rank, tag)
        self.posted.append(Posted(channel, is_send, self.counts[channel, is_send], _told(tensor)))
        self.counts[channel, is_send] += 1
        backend, slot = self._backend(self.everyone), zlib.crc32(repr(channel).encode()) >> 1
        return self.posted[-1], lambda: (backend.send if is_send else backend.recv)([tensor], peer, slot)

    def _send(self, group: ProcessGroup, tensors: list[Tensor], other: int, tag: int) -> Result:
        posted, start = self._post(group, tensors[0], other, tag, True)
        work = start()
        return self._awaitable(posted, work.wait)

    def _receive(self, group: ProcessGroup, tensors: list[Tensor], other: int, tag: int) -> Result:
        """It is started only when the conductor has seen that the sizes agree."""
        posted, start = self._post(group, tensors[0], other, tag, False)
        return self._awaitable(posted, lambda: start().wait())

    def _awaitable(self, posted: Posted, finish: Callable[[], object]) -> Result:
        steps: list[Callable[[], object]] = [finish, lambda: self.wait_for(posted)]

        def wait(*_: Params) -> bool:
            while steps:
                steps.pop()()
            return True

        return SimpleNamespace(wait=wait)

"""What a storage backend holds, and the faults that a case gives it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import torch

from radixspec.invariants import activities as on
from radixspec.invariants.observation import HASH_DIGITS, StoredPage
from radixspec.models.state import FULL, MAMBA, SWA

from .record import memory
from .record.log import CallLog
from .stack import Stack
from .theirs import Params, Result, Tensor

Page = tuple[str, str, Callable[[], Tensor]]  # its key, its pool, and what reads it from the host


def _bytes_of(page: Tensor) -> bytes:
    return bytes(page.contiguous().view(torch.uint8).numpy().tobytes())


class Store:
    """The folder has a file for each page, pool and writing rank. A user's backend is shadowed by such files."""

    def __init__(self, stack: Stack, folder: Path | None, log: CallLog) -> None:
        self.stack, self.folder, self.log = stack, folder, log
        self.failures: dict[str, int] = {}
        self.stamps: dict[str, frozenset[int]] = {}  # by file
        self.is_shadowed = self.is_in_a_call = False
        self.on_failure: Callable[[on.StorageFailure], None] = lambda failure: None

    def watch(self, controller: Params) -> None:
        backend, kind = controller.storage_backend, controller.storage_backend_type
        self.is_shadowed = kind not in ("file", "fast_file")
        if kind == "file":
            backend.get = partial(self._one_page, "read", backend.get)
            backend.set = partial(self._one_page, "write", backend.set)
        for verb, access in (("get", "read"), ("set", "write")) if kind != "file" else ():
            for name in (f"batch_{verb}", f"batch_{verb}_v1", f"batch_{verb}_v2"):
                setattr(backend, name, partial(self._batch, access, name, getattr(backend, name)))
        if self.stack.config.prefix_keys:
            backend.batch_exists = partial(self._query, backend.batch_exists)
            backend.batch_exists_v2 = partial(self._query, backend.batch_exists_v2)

    def _query(self, call: Callable[..., Result], keys: list[str], *args: Params, **kwargs: Params) -> Result:
        for info in (each for each in (*args, *kwargs.values()) if hasattr(each, "prefix_keys")):
            self.log.note(on.KeyChain("query", list(info.prefix_keys or ()), list(keys)))
        return call(keys, *args, **kwargs)

    def _fails(self, access: str, key: str, page: Callable[[], Tensor]) -> bool:
        if access not in self.failures:
            return False
        self.failures[access] -= 1
        if self.failures[access] >= 0:
            return False
        del self.failures[access]
        stored = (it.stamps for name, it in self.restorable.items() if name[:HASH_DIGITS] == key[:HASH_DIGITS])
        stamps = frozenset().union(*stored) if access == "read" else memory.stamps_in(_bytes_of(page()))
        # A rank with only a part of each page cannot say where the page ends.
        self.on_failure(
            self.log.note(on.StorageFailure(access, stamps if self.stack.share.stride == 1 else frozenset()))
        )
        return True

    def _one_page(self, access: str, call: Callable[..., Result], key: str, page: Tensor, *args: object) -> Result:
        if self._fails(access, key, lambda: page):
            return False if access == "write" else None
        return call(key, page, *args)

    def _batch(self, access: str, name: str, call: Callable[..., Result], *args: Params, **kwargs: Params) -> Result:
        """The backend does its work, and one page's answer is then turned into a failure, as after a timeout."""
        if self.is_in_a_call:
            return call(*args, **kwargs)
        self.is_in_a_call = True
        try:
            result = call(*args, **kwargs)
        finally:
            self.is_in_a_call = False
        for pages, answers in self._pages_of(name, args, result):
            for at, (key, pool, page) in enumerate(pages):
                has_succeeded = answers[at] is not None and answers[at] is not False
                if access == "write" and has_succeeded and self.is_shadowed and self.folder:
                    (self.folder / f"{key}{pool}.bin").write_bytes(_bytes_of(page()))
                if has_succeeded and self._fails(access, key, page):
                    answers[at] = None if name == "batch_get" else False
                    result = False if name == "batch_set" else result
        return result

    def _pages_of(self, name: str, args: Params, result: Result) -> Iterator[tuple[list[Page], list[object]]]:
        group = self.stack.cache.host_pool_group

        def on_host(keys: Sequence[str], slots: Tensor, pool: Params) -> list[Page]:
            firsts, suffix = slots.tolist()[:: len(slots) // max(len(keys), 1) or 1], f".{getattr(pool, 'value', pool)}"
            read = group.get_pool(pool).get_data_page
            return [(key, suffix * (suffix != ".kv"), partial(read, at)) for key, at in zip(keys, firsts, strict=True)]

        if name.endswith("v2"):
            yield from ((on_host(it.keys, it.host_indices, it.name), result[it.name]) for it in args[0] if it.keys)
        elif name.endswith("v1"):
            yield on_host(args[0], args[1], memory.HOST_POOL_NAMES[FULL]), result
        elif result:
            pages: list[Page] = [(key, "", page.clone) for key, page in zip(args[0], args[1], strict=True)]
            yield pages, result if name == "batch_get" else [True] * len(pages)

    def _files(self) -> dict[str, str]:
        """Each page's folder, by its file's name. Paths would cost more than all else that a look does."""
        folders = os.walk(self.folder) if self.folder else ()
        return dict(sorted((name, folder) for folder, _, names in folders for name in names if name.endswith(".bin")))

    def has_changed(self) -> None:
        vars(self).pop("restorable", None)

    def lose_page(self, index: int) -> bool:
        if files := [] if self.is_shadowed else list(self._files().items()):
            name, folder = files[index % len(files)]
            Path(folder, name).unlink()
            self.has_changed()
        return bool(files)

    @cached_property
    def restorable(self) -> dict[str, StoredPage]:
        """A page cannot be restored without the file of each pool and each rank."""
        files = self._files().items()
        self.stamps = {name: self.stamps.get(name) or self._stamps_in(Path(folder, name)) for name, folder in files}
        copies = {component: self._copies(component) for component in (FULL, SWA, MAMBA)} if files else {}
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in self.stamps:
            groups[name[:HASH_DIGITS], self._component_of(name)].append(name)
        return {
            min(names): StoredPage(component, frozenset().union(*map(self.stamps.__getitem__, names)))
            for (_, component), names in groups.items()
            if len(names) >= copies[component]
        }

    def _copies(self, component: str) -> int:
        pools = [memory.COMPONENTS_BY_POOL.get(it, FULL) for it in self.stack.cache.host_pool_group.entry_map]
        return pools.count(component) * self.stack.share.writers(self.stack.config, component)

    def _component_of(self, name: str) -> str:
        return next((it for it in (SWA, MAMBA) if name.startswith(f".{it}", HASH_DIGITS)), FULL)

    def _stamps_in(self, path: Path) -> frozenset[int]:
        """A file's name carries its pool's, except for the first pool. A side pool's is judged when it is read back."""
        pool = path.name[HASH_DIGITS:].removesuffix(".bin")
        if self.stack.config.ring:
            is_stamped = pool.startswith(".deepseek_v4_c4_") and "indexer" not in pool
        else:
            is_stamped = not pool.startswith(".") or self._component_of(path.name) != FULL
        return memory.stamps_in(path.read_bytes()) if is_stamped else frozenset()

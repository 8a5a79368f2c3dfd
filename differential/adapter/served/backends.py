"""The storage backend that the command line names. SGLang's own factory builds it."""

from __future__ import annotations

import json
import sys
import uuid
from importlib import import_module
from pathlib import Path

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats.launch import OWN_BACKEND, Flags, given_in

FOLDER = "{dir}"
_chosen: list[tuple[str, dict[str, object]]] = []  # the flag's value, and the extra configuration


def choose(given: str, config: dict[str, object]) -> None:
    source, _, name = given.rpartition(":")
    if not source:
        if name not in (known := sorted(StorageBackendFactory._registry)):
            raise CannotCheck(
                f"SGLang has no storage backend `{name}`. Give MODULE:CLASS, or one of {', '.join(known)}."
            )
        _chosen.append((name, config))
        return
    if source.endswith(".py"):
        sys.path.append(str(Path(source).parent))
        source = Path(source).stem
    try:
        kind = getattr(import_module(source), name)
    except Exception as error:
        raise CannotCheck(f"--storage-backend {given} cannot be loaded: {error!r}.") from None
    if not (isinstance(kind, type) and issubclass(kind, HiCacheStorage)):
        raise CannotCheck(f"--storage-backend {given} is no subclass of SGLang's HiCacheStorage.")
    _chosen.append((OWN_BACKEND, config | {"backend_name": name, "module_path": source, "class_name": name}))


def flags_for(flags: Flags, storage: Path) -> list[str]:
    """Nothing is ever cleared, since the store may be a real one. Each run has a model name and a folder of its own."""
    if not _chosen:
        raise CannotCheck("the case needs a storage backend of your own. Name it with --storage-backend.")
    (name, config), options = _chosen[0], flags.hicache_storage_backend_extra_config
    folder = storage / "backend"
    folder.mkdir(parents=True, exist_ok=True)
    own = {key: it.replace(FOLDER, str(folder)) if isinstance(it, str) else it for key, it in config.items()}
    return [
        *("--hicache-storage-backend", name, "--served-model-name", f"radixspec-{uuid.uuid4().hex}"),
        *("--hicache-storage-backend-extra-config", json.dumps(own | (given_in(options) if options else {}))),
    ]

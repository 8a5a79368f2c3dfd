"""What the target offers and the suite leaves unused: methods of the core, and options of the cache."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module

from sglang.srt.mem_cache.cache_init_params import CacheInitParams

from radixspec.differential.adapter.directed import build
from radixspec.differential.adapter.theirs import Params, Result

_CLASSES = {
    "python": ("unified_cache.unified_tree_core", "UnifiedTreeCore"),
    "rust": ("rust_tree_core.adapter", "RustUnifiedTreeCore"),
}
newly_called: set[str] = set()


def watch_core_methods(cores: Sequence[str]) -> list[str]:
    """The public methods. Each notes its first call, and then costs nothing."""
    names = set()
    for module, class_name in (_CLASSES[core] for core in cores):
        owner = getattr(import_module(f"sglang.srt.mem_cache.{module}"), class_name)
        for name, method in list(vars(owner).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(owner, name, _noting_once(owner, name, method))
                names.add(name)
    return sorted(names)


def _noting_once(owner: type, name: str, call: Callable[..., Result]) -> Callable[..., Result]:
    @wraps(call)
    def noting(*args: Params, **kwargs: Params) -> Result:
        newly_called.add(name)
        setattr(owner, name, call)
        return call(*args, **kwargs)

    return noting


def unset_options() -> list[str]:
    return [field.name for field in dataclasses.fields(CacheInitParams) if field.name not in build.options_set]

"""What the target offers and the suite leaves unused: methods of the core, and options of the cache."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import wraps

from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.unified_cache.unified_tree_core import UnifiedTreeCore

from radixspec.differential.adapter.directed import build
from radixspec.differential.adapter.theirs import Params, Result

newly_called: set[str] = set()


def _class_of(core: str) -> Result:
    if core == "python":
        return UnifiedTreeCore
    from sglang.srt.mem_cache.rust_tree_core.adapter import RustUnifiedTreeCore  # it loads the binary

    return RustUnifiedTreeCore


def watch_core_methods(cores: Sequence[str]) -> list[str]:
    """The public methods. Each notes its first call, and then costs nothing."""
    names = set()
    for owner in map(_class_of, cores):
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

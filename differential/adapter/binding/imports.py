"""The adapter's own imports find a name wherever it now lives. SGLang's imports are left alone, to fail if wrong."""

from __future__ import annotations

import builtins
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import names

from . import search

_ADAPTER = __name__.rsplit(".", 2)[0]


def _module(name: str) -> ModuleType | None:
    """None only if this very module is missing, and not something that it imports."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def find(module: str, name: str, used: set[str] | None = None) -> object:
    """What `from module import name` gave. If that is a module, these of its names are `used`."""
    for wanted in dict.fromkeys([names.declared.get(name, name), name]):
        with suppress(AttributeError):
            if (owner := _module(module)) is not None:
                return getattr(owner, wanted)
        if (inner := _module(f"{module}.{wanted}")) is not None:
            return inner
        if len(namesakes := search.modules_named(wanted)) == 1:
            return import_module(namesakes[0])
        if home := search.home_of({wanted}, module):
            return getattr(import_module(home), wanted)
    if name.islower() and used and (home := search.home_of(used, f"{module}.{name}")):
        return import_module(home)
    guess = search.likeliest_successor(name, vars(_module(module) or SimpleNamespace()))
    raise CannotCheck(f"this SGLang has no `{name}`, which was in {module}. {names.advice(name, guess)}")


def _import(
    name: str, scope: Mapping[str, str] | None = None, _: object = None, wanted: Sequence[str] = (), level: int = 0
) -> object:
    if not (name.startswith("sglang.") and wanted and scope):
        return builtins.__import__(name, scope, None, wanted, level)
    if _module(name) is not None:
        module = builtins.__import__(name, scope, None, wanted, level)
        if all(hasattr(module, each) and each not in names.declared for each in wanted):
            return module
    source = Path(scope["__file__"]).read_text(encoding="utf-8")
    used = {each: set(re.findall(rf'\b{each}(?:\.|, ")(\w+)', source)) for each in wanted}
    return SimpleNamespace(**{each: find(name, each, used[each]) for each in wanted})


_builtins = vars(builtins) | {"__import__": _import}


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = _builtins
        super().exec_module(module)
        _builtins.update(vars(builtins), __import__=_import)  # the lifter adds one as it is imported


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.startswith(f"{_ADAPTER}.") and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())

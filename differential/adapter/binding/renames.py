"""A renamed member answers to its old name, but not to SGLang, where a use that was left behind must still fail."""

from __future__ import annotations

import re
import sys
from functools import wraps
from importlib import import_module
from types import ModuleType

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import names
from radixspec.differential.formats.repository import NAMES

from . import search

CORE = "UnifiedTreeCore"
_UNKNOWN_KEYWORD = re.compile(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'")
_renamed: dict[type, dict[str, str]] = {}


def _is_sglang_asking() -> bool:
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("sglang."))


class _Alias:
    def __init__(self, old: str, new: str) -> None:
        self.old, self.new = old, new

    def __get__(self, instance: object, owner: type) -> object:
        if not _is_sglang_asking():
            return getattr(owner if instance is None else instance, self.new)
        if self.old in getattr(instance, "__dict__", ()):
            return vars(instance)[self.old]
        raise AttributeError(f"'{owner.__name__}' object has no attribute '{self.old}'")

    def __set__(self, instance: object, value: object) -> None:
        if _is_sglang_asking():
            vars(instance)[self.old] = value
        else:
            setattr(instance, self.new, value)


def members_of(owner: str) -> dict[str, str]:
    return {old.partition(".")[2]: new for old, new in names.declared.items() if old.startswith(f"{owner}.")}


def alias(owner: type, members: dict[str, str]) -> None:
    if not members or owner in _renamed:
        return
    _renamed[owner], build = members, owner.__init__  # type: ignore[misc]
    for old, new in members.items():
        setattr(owner, old, _Alias(old, new))

    @wraps(build)
    def build_with_old_names(self: object, *args: object, **kwargs: object) -> None:
        if not _is_sglang_asking():
            kwargs |= {members[old]: kwargs.pop(old) for old in members.keys() & kwargs.keys()}
        build(self, *args, **kwargs)

    if build is not object.__init__:
        owner.__init__ = build_with_old_names  # type: ignore[misc]


def current(owner: type, name: str) -> str:
    return _renamed.get(owner, {}).get(name, name)


def _class_named(name: str) -> type | None:
    home = search.home_of({name}, "sglang.srt.mem_cache")
    found = getattr(import_module(home), name) if home else None
    return found if isinstance(found, type) else None


def apply_declared() -> None:
    for owner in {old.partition(".")[0] for old in names.declared if "." in old}:
        if (found := _class_named(names.declared.get(owner, owner))) is None:
            raise CannotCheck(f"{NAMES} names the class `{owner}`, and this SGLang has none. Correct that line.")
        alias(found, members_of(owner))


def advice_on(error: Exception) -> str:
    """The line for names.toml that may mend this error, if any."""
    if isinstance(error, AttributeError) and error.name and not isinstance(error.obj, ModuleType):
        owner, old, offered = error.obj if isinstance(error.obj, type) else type(error.obj), error.name, dir(error.obj)
    elif (keyword := _UNKNOWN_KEYWORD.search(str(error))) and (found := _class_named(keyword[1])):
        owner, old, offered = found, keyword[2], list(found.__init__.__code__.co_varnames)  # type: ignore[misc]
    else:
        return ""
    if not owner.__module__.startswith("sglang."):
        return ""
    name = CORE if owner.__name__.endswith(CORE) else owner.__name__
    return names.advice(f"{name}.{old}", search.likeliest_successor(old, offered))

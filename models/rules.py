"""A checkout's own version of one of the spec's rules."""

import sys
from collections.abc import Callable
from typing import TypeVar

Rule = TypeVar("Rule", bound=Callable[..., object])


def replaces(old: Rule) -> Callable[[Rule], Rule]:
    """The decorated function takes the place of `old` in every module that has it, and in their tables of rules."""

    def put_in_place(new: Rule) -> Rule:
        package = __name__.partition(".")[0]
        scopes = [vars(module) for name, module in list(sys.modules.items()) if name.startswith(f"{package}.")]
        tables = [it for scope in scopes for name, it in scope.items() if name.isupper() and isinstance(it, dict)]
        places = [(owner, name) for owner in (*scopes, *tables) for name, value in owner.items() if value is old]
        if not places:
            raise ValueError(f"{old!r} is no rule of the spec")
        for owner, name in places:
            owner[name] = new
        return new

    return put_in_place

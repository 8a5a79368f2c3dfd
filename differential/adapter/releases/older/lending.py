"""Ways to give an older SGLang a newer name, none of which changes what its own code does."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from radixspec.differential.adapter.theirs import Params, Result


class Derived:
    """Like a property, except that an attribute which the object really has comes first."""

    def __init__(self, compute: Callable[[Result], Result]) -> None:
        self.compute = compute

    def __get__(self, instance: object, owner: type) -> Result:
        return self if instance is None else self.compute(instance)


def lend(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        if not hasattr(owner, name):
            setattr(owner, name, value)


def lend_module(path: str, **attributes: object) -> None:
    """`path` is below sglang.srt. The module is made if there is none."""
    name = f"sglang.srt.{path}"
    parent, _, child = name.rpartition(".")
    package = import_module(parent)
    if name not in sys.modules and not (hasattr(package, "__path__") and find_spec(name)):
        sys.modules[name] = ModuleType(name)
        setattr(package, child, sys.modules[name])
    lend(import_module(name), **attributes)


@cache
def parameters_of(function: Callable[..., Result]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def accepted(function: Callable[..., Result], **arguments: Params) -> dict[str, Params]:
    known = parameters_of(getattr(function, "__func__", function))  # a method would keep its cache alive
    return {name: value for name, value in arguments.items() if name in known}

"""Ways to give an older SGLang a newer name, none of which changes what its own code does."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_ADAPTER = __name__.rsplit(".", 2)[0]


class Derived:
    """Like a property, except that an attribute which the object really has comes first."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self.compute(instance)


def lend(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        if not hasattr(owner, name):
            setattr(owner, name, value)


def lend_module(path: str, **attributes: Any) -> None:
    """`path` is below sglang.srt. The module is made if there is none."""
    name = f"sglang.srt.{path}"
    parent, _, child = name.rpartition(".")
    package = import_module(parent)
    if name not in sys.modules and not (hasattr(package, "__path__") and find_spec(name)):
        sys.modules[name] = ModuleType(name)
        setattr(package, child, sys.modules[name])
    lend(import_module(name), **attributes)


def replace(**names: Any) -> None:
    """In the adapter's own modules, and not in SGLang."""
    for path, module in list(sys.modules.items()):
        if path.startswith(_ADAPTER) and not path.startswith(__package__):
            used = {name for name, value in vars(module).items() if not isinstance(value, ModuleType)}
            vars(module).update({name: value for name, value in names.items() if name in used})


@cache
def parameters_of(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def accepted(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name in parameters_of(function)}

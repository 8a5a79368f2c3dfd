"""Releases from 0.5.19 on that predate the spec. The rest of the adapter knows only the newest interface.

These modules give an older SGLang the names that it lacks. Each is added only where the target does not offer it.
"""

from importlib.util import find_spec

_CAME_WITH_THE_SPEC = ("managers.req", "mem_cache.static_kv_storage", "managers.scheduler_components.request_retirer")


def adapt() -> bool:
    """Whether the target is older. Any one newer module says no, so that a rename cannot switch the spec off."""
    if any(find_spec(f"sglang.srt.{module}") for module in _CAME_WITH_THE_SPEC):
        return False
    from . import modules

    modules.provide()
    from . import building, cores, serving

    building.adapt()
    cores.adapt()
    serving.adapt()
    return True

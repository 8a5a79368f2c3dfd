"""Releases from 0.5.19 on that predate the spec. The rest of the adapter knows only the newest interface.

These modules give an older SGLang the names that it lacks. Each is added only where the target does not offer it.
"""

from pathlib import Path

_CAME_WITH_THE_SPEC = (
    "managers/req.py",
    "mem_cache/static_kv_storage.py",
    "managers/scheduler_components/request_retirer.py",
)


def adapt() -> bool:
    """Whether the target is older. Any one newer module says no, so that a rename cannot switch the spec off."""
    import sglang

    if any(Path(sglang.__path__[0], "srt", file).exists() for file in _CAME_WITH_THE_SPEC):
        return False
    from . import modules

    modules.provide()
    from . import building, cores, serving

    building.adapt()
    cores.adapt()
    serving.adapt()
    return True

"""How releases of SGLang differ. Each difference is chosen by what the target offers, and never by its version."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .newest import Release

_CAME_WITH_THE_SPEC = (
    "managers/req.py",
    "mem_cache/static_kv_storage.py",
    "managers/scheduler_components/request_retirer.py",
)


def release_of_target() -> Release:
    """Any one newer module says that it is not older, so that a rename cannot switch the spec off."""
    import sglang

    if any(Path(sglang.__path__[0], "srt", file).exists() for file in _CAME_WITH_THE_SPEC):
        from .newest import Release

        return Release()
    from .older.modules import lend_modules

    lend_modules()
    from .older.attributes import lend_attributes
    from .older.release import OlderRelease

    lend_attributes()
    return OlderRelease()

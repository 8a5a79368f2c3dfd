"""Which driver runs a case."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from radixspec.differential.errors import NotOffered
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.launch import Launch

from . import release
from .directed import deployment
from .interface import Deployment


def deployed(setting: Config | Launch, device: str) -> AbstractContextManager[Callable[[str], Deployment]]:
    """Yields a function that starts a core."""
    page = (setting if isinstance(setting, Config) else setting.config()).page
    if device != "cpu" and page & (page - 1):
        raise NotOffered("CUDA kernels for a page size that is no power of two")
    if isinstance(setting, Config):
        return deployment.deployed(setting, device)
    if not release.can_be_served:
        raise NotOffered("a scheduler that the served driver can run")
    if setting.deployments and not release.follows_spec:
        raise NotOffered("several ranks, speculation, other pools and backends in their present form")
    if setting.deployments and device != "cpu" and not (setting.flags.enable_unified_memory and setting.processes == 1):
        raise NotOffered("a GPU for several ranks, speculation, other pools and backends, which run with --device cpu")
    release.require(setting.config())
    from .served.launching import launched  # it imports a server's model runner

    return launched(setting, device)

"""What the lockstep runner needs of a driver, and which driver runs a case."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from radixspec.differential.errors import NotOffered
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.launch import Launch
from radixspec.differential.formats.operations import Op
from radixspec.invariants.observation import Look
from radixspec.models.serving.requests import Serving

from . import release
from .directed import deployment
from .rank import Rank


class Deployment(Protocol):
    """One core's ranks."""

    config: Config
    serving: Serving
    ranks: list[Rank]

    def take(self, op: Op, look: bool = True) -> Iterator[Look]:
        """The operation's steps, each as soon as it is done. Without `look`, a driver may leave them to the next."""


def deployed(setting: Config | Launch, device: str) -> AbstractContextManager[Callable[[str], Deployment]]:
    """Yields a function that starts a core."""
    page = (setting if isinstance(setting, Config) else setting.config()).page
    if device != "cpu" and page & (page - 1):
        raise NotOffered("CUDA kernels for a page size that is no power of two")
    if isinstance(setting, Config):
        return deployment.deployed(setting, device)
    if not release.can_be_served:
        raise NotOffered("a scheduler that the served driver can run")
    release.require(setting.config())
    from .served.launching import launched  # it imports a server's model runner

    return launched(setting, device)

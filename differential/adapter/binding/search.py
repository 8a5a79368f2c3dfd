"""Where SGLang defines a name, read from its source, and what a name that has gone may now be called."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import sglang

from radixspec.differential.formats.files import files_under

_PACKAGE = Path(sglang.__path__[0])
_DEFINITION = re.compile(rb"^(?:(?:async )?def |class )?(\w+) ?[(:=\[]", re.MULTILINE)


@cache
def _definitions() -> dict[str, frozenset[str]]:
    """By module: its top-level names. This is read only once something is missing."""
    names = {}
    for path in (path for path in files_under(_PACKAGE / "srt") if path.suffix == ".py"):
        module = ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        names[module] = frozenset(map(bytes.decode, _DEFINITION.findall(path.read_bytes())))
    return names


def home_of(names: set[str], former: str) -> str | None:
    """The module that defines the most of these. Among equals, the one that is named most like its `former` home."""
    last = former.rpartition(".")[2]
    scores = {
        module: (len(names & own), module.endswith(f".{last}"), difflib.SequenceMatcher(None, module, former).ratio())
        for module, own in _definitions().items()
        if names & own or (not names and module.endswith(f".{last}"))
    }
    return max(scores, key=scores.__getitem__, default=None)


def modules_named(last: str) -> list[str]:
    return [module for module in _definitions() if module.endswith(f".{last}")]


@cache
def _words_of_the_adapter() -> frozenset[str]:
    sources = (path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].rglob("*.py"))
    return frozenset(word.removeprefix("on_") for source in sources for word in re.findall(r"\w+", source))


def likeliest_successor(old: str, offered: Iterable[str]) -> str | None:
    """A name that the adapter already uses is none."""
    unused = [name for name in offered if name not in _words_of_the_adapter() and not name.startswith("__")]
    return next(iter(difflib.get_close_matches(old, unused, 1, 0)), None)

"""Where SGLang defines a name, read from its source, and what a name that has gone may now be called."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import sglang

from radixspec.differential.formats.files import files_under

_PACKAGE = Path(sglang.__path__[0])
_ALIKE = 0.8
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
        if names & own
    }
    return max(scores, key=scores.__getitem__, default=None)


def modules_named(last: str) -> list[str]:
    return [module for module in _definitions() if module.endswith(f".{last}")]


@cache
def _words_in(folder: Path) -> frozenset[str]:
    sources = (path.read_bytes() for path in folder.rglob("*.py"))
    return frozenset(word.decode() for source in sources for word in set(re.findall(rb"\w+", source)))


def likeliest_successor(old: str, offered: Iterable[str]) -> str | None:
    """A name that the adapter uses is none. One that the installed release lacks is new, and so the likelier."""
    ours = _words_in(Path(__file__).parents[1])
    unused = {name for name in offered if ours.isdisjoint([name, f"on_{name}"]) and not name.startswith("__")}
    installed = (Path(str(it.locate_file("sglang/srt"))) for it in distributions(name="sglang"))
    new = unused.difference(*map(_words_in, installed))
    return next(iter(difflib.get_close_matches(old, new or unused, 1, 0 if new else _ALIKE)), None)

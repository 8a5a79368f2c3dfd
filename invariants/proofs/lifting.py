"""Runs ordinary Python on symbols, once for each path through it, and merges what it computes into one term each."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from types import CodeType
from typing import NamedTuple

from .rewriting import Watch
from .symbols import Outputs, Path, Symbol, Unliftable, Value, Variables, choose, current_path, declare, symbol_of

MOST_PATHS = 5_000
_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


class Lifted(NamedTuple):
    terms: dict[str, tuple[str, str]]  # each output's term and sort, which hold on the paths that were not refused
    paths: list[tuple[str, str]]  # each one's condition, and why it could not be followed to its end, if so
    constants: list[int]  # the numbers in the code that ran


def lift(function: Callable[..., Outputs], variables: Variables) -> Lifted:
    """`function` takes the variables by name. Whether a refused path can be taken at all is left to the solver."""
    paths: list[tuple[str, str]] = []
    _run(lambda: function(**declare(variables)), Path({}))  # fills caches, which is slow under the watch
    with closing(Watch()) as watch:
        token = _watch.set(watch)
        try:
            merged = _explore(lambda: function(**declare(variables)), {}, paths)
        except Unliftable as reason:
            merged, paths = {}, [("true", str(reason))]
        finally:
            _watch.reset(token)
    terms = {name: (symbol_of(value).term, symbol_of(value).sort) for name, value in merged.items()}
    return Lifted(terms, paths, watch.constants)


def formula(function: Callable[[], Value]) -> Value:
    """A value, or each of a tuple's, as one term, so that the forks behind it do not multiply the caller's."""

    def numbered() -> Outputs:
        value = function()
        return {str(index): part for index, part in enumerate(value)} if isinstance(value, tuple) else {"": value}

    watch = _watch.get()
    if not current_path.get() or not watch or watch.unguarded:  # a real run, or one that will not count
        return function()
    paths: list[tuple[str, str]] = []
    merged = _explore(numbered, {}, paths)
    if refusal := max(refusal for _, refusal in paths):
        raise Unliftable(refusal)
    return merged[""] if "" in merged else tuple(merged.values())


def _explore(function: Callable[[], Outputs], first: dict[str, bool], paths: list[tuple[str, str]]) -> dict[str, Value]:
    if len(paths) >= MOST_PATHS:
        raise Unliftable(f"it has more than {MOST_PATHS} paths")
    path, merged = _follow(function, first)
    answers = list(path.answers.items())
    if answers[: len(first)] != list(first.items()):
        raise Unliftable("it does not run the same way twice")
    literals = (question if answer else f"(not {question})" for question, answer in answers)
    paths.append((f"(and true {' '.join(literals)})", path.refusal))
    for depth in reversed(range(len(first), len(answers))):
        question = answers[depth][0]
        other, fork = _explore(function, dict(answers[:depth]) | {question: False}, paths), Symbol(question, "Bool")
        merged = other | {name: choose(fork, value, other.get(name, value)) for name, value in merged.items()}
    return merged


def _follow(function: Callable[[], Outputs], first: dict[str, bool]) -> tuple[Path, dict[str, Value]]:
    """Only a run in which all code was guarded counts. Code that runs just once, such as an import, is left alone."""
    watch = _watch.get()
    assert watch
    seen: set[CodeType] = set()
    rewritten: set[CodeType] = set()
    while True:
        path = Path(first)
        with watch.tracing():
            outputs = _run(function, path)
        unguarded, watch.unguarded = watch.unguarded, {}
        codes = set(unguarded)
        if codes <= rewritten:
            for code in codes:
                path.refusal = f"the source of {code.co_qualname} cannot be had"
            return path, {} if path.refusal else outputs
        for code in codes & seen:
            watch.rewrite(unguarded[code])
        rewritten |= codes & seen
        seen |= codes


def _run(function: Callable[[], Outputs], path: Path) -> dict[str, Value]:
    token = current_path.set(path)
    try:
        outputs = dict(function())
        for value in outputs.values():
            symbol_of(value)  # refuses what has no term
        return outputs
    except (Exception, Unliftable) as error:
        path.refusal = path.refusal or f"it raises {type(error).__name__}"
        return {}
    finally:
        current_path.reset(token)

"""Puts base's version of one function in the place of head's, in a running process."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from radixspec.differential.generate.mutants import Definition, code_of, definitions_in, first_line_of, live_functions


@cache
def _by_name(path: Path) -> dict[str, Definition]:
    definitions = definitions_in(ast.parse(path.read_bytes())) if path.is_file() else ()
    return {".".join(scope.name for scope in definition if scope): definition for definition in definitions}


@contextmanager
def reverted(path: Path, base_path: Path, name: str) -> Iterator[bool]:
    """Yields whether that could be done. It cannot for a function that is new."""
    ours, theirs = _by_name(path).get(name), _by_name(base_path).get(name)
    live = live_functions(path).get(first_line_of(ours.function)) if ours else None
    code = code_of(theirs, base_path, uses_its_class=bool(live.__code__.co_freevars)) if live and theirs else None
    if not (live and code and code.co_freevars == live.__code__.co_freevars):
        yield False
        return
    own, live.__code__ = live.__code__, code
    try:
        yield True
    finally:
        live.__code__ = own

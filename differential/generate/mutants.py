"""One-line mutants of Python source, and planting one in a running process."""

import __future__

import ast
import copy
import gc
import types
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

SWAPS: dict[type, type] = {
    ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn, ast.NotIn: ast.In,
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.FloorDiv, ast.FloorDiv: ast.Mult,
    ast.And: ast.Or, ast.Or: ast.And,
}  # fmt: skip
NAMES = {"min": "max", "max": "min", "any": "all", "all": "any", "reversed": "list"}


class Definition(NamedTuple):
    owner: ast.ClassDef | None
    function: ast.FunctionDef


class Mutant(NamedTuple):
    line: int  # of the statement
    owner: ast.ClassDef | None
    function: ast.FunctionDef
    original: ast.AST
    replacement: ast.AST

    @property
    def change(self) -> str:
        return "  ->  ".join(" ".join(ast.unparse(node).split())[:90] for node in (self.original, self.replacement))


def _variants(node: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Compare(left, [operator], right) if type(operator) in SWAPS:
            yield ast.Compare(left, [SWAPS[type(operator)]()], right)
        case ast.BinOp(left, operator, right) if type(operator) in SWAPS:
            yield ast.BinOp(left, SWAPS[type(operator)](), right)
        case ast.BoolOp(operator, values):
            yield ast.BoolOp(SWAPS[type(operator)](), values)
            for index in range(len(values)):
                rest = values[:index] + values[index + 1 :]
                yield rest[0] if len(rest) == 1 else ast.BoolOp(operator, rest)
        case ast.UnaryOp(ast.Not() | ast.USub(), operand):
            yield operand
        case ast.Constant(bool() as value):
            yield ast.Constant(not value)
        case ast.Constant(int() as value):
            yield ast.Constant(value + 1)
        case ast.Name(name, ast.Load()) if name in NAMES:
            yield ast.Name(NAMES[name], ast.Load())
        case ast.AugAssign(target, operator, value) if type(operator) in SWAPS:
            yield ast.AugAssign(target, SWAPS[type(operator)](), value)
            yield ast.Pass()
        case ast.Expr(ast.Call()) | ast.Assign([ast.Attribute() | ast.Subscript()]) | ast.Delete() | ast.Return(None):
            yield ast.Pass()
        case ast.Break():
            yield ast.Continue()
        case ast.Continue():
            yield ast.Pass()


def _mutable_parts(node: ast.AST, line: int = 0) -> Iterator[tuple[int, ast.AST]]:
    """Assertions, error messages and logging say nothing about behaviour."""
    if isinstance(node, ast.Assert | ast.Raise | ast.arguments):
        return
    if isinstance(node, ast.Expr) and ast.unparse(node).startswith("logger."):
        return
    line = node.lineno if isinstance(node, ast.stmt) else line
    yield line, node
    for child in ast.iter_child_nodes(node):
        yield from _mutable_parts(child, line)


def _mutants_in(owner: ast.ClassDef | None, function: ast.FunctionDef) -> Iterator[Mutant]:
    for line, node in (part for statement in function.body for part in _mutable_parts(statement)):
        variants = list(_variants(node))
        if isinstance(node, ast.If | ast.IfExp):
            node, variants = node.test, [ast.Constant(False), ast.Constant(True)]
        yield from (Mutant(line, owner, function, node, variant) for variant in variants)


def definitions_in(module: ast.Module) -> Iterator[Definition]:
    for top in module.body:
        owner = top if isinstance(top, ast.ClassDef) else None
        yield from (Definition(owner, it) for it in (owner.body if owner else [top]) if isinstance(it, ast.FunctionDef))


@cache
def mutants_of(path: Path) -> list[Mutant]:
    """Always in the same order, so that a mutant is named by its place in the list."""
    return [mutant for each in definitions_in(ast.parse(path.read_bytes())) for mutant in _mutants_in(*each)]


@cache
def live_functions(path: Path) -> dict[int, types.FunctionType]:
    """By first line, so that decorators need no unwrapping."""
    gc.unfreeze()
    found = [item for item in gc.get_objects() if type(item) is types.FunctionType]
    gc.freeze()
    return {each.__code__.co_firstlineno: each for each in found if each.__code__.co_filename == str(path)}


def first_line_of(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(it.lineno for it in function.decorator_list)])


def code_of(definition: Definition, path: Path, uses_its_class: bool) -> types.CodeType:
    """To take a live function's place, it must close over its class as that one does."""
    owner, function = definition.owner, copy.copy(definition.function)
    function.body = function.body + ast.parse("if False: super" * uses_its_class).body
    top = ast.copy_location(ast.ClassDef(owner.name, [], [], [function], []), owner) if owner else function
    module = ast.fix_missing_locations(ast.Module([top], []))
    code: types.CodeType = compile(module, path, "exec", __future__.annotations.compiler_flag)
    for scope in (owner, function) if owner else (function,):
        code = next(item for item in code.co_consts if getattr(item, "co_name", None) == scope.name)
    return code


def plant(path: Path, index: int) -> None:
    mutant = mutants_of(path)[index]
    replacement = ast.copy_location(mutant.replacement, mutant.original)
    changed = copy.deepcopy(mutant.function, {id(mutant.original): replacement})
    live = live_functions(path)[first_line_of(mutant.function)]
    live.__code__ = code_of(Definition(mutant.owner, changed), path, uses_its_class=bool(live.__code__.co_freevars))

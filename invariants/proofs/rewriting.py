"""Keeps code from telling a stand-in from the real value.

An operator asks the stand-in, which answers rightly or refuses. But `is`, patterns and functions written in C do
not ask. So each function that a lifted run executes is compiled anew, with those passing through `_Guards`.
"""

from __future__ import annotations

import ast
import builtins
import gc
import linecache
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType

from .symbols import StandIn, Symbol, Unliftable, Value, current_path

_GUARDS = "__radixspec_guards__"
# These reach a value only through its operators, or only store it.
_BLIND_FUNCTIONS = set(map(id, (min, max, abs, sum, next, setattr, object.__setattr__)))
_CONTAINERS = (list, dict, set, deque)
_BLIND_MODULES = ("collections", "dataclasses")
# These would not be guarded if C code called them, as in `map(type, values)`.
_INSPECTORS = set(map(id, (type, id, isinstance, callable, hasattr, getattr, dir, vars, operator.is_, operator.is_not)))
_OWN_MODULES = {f"{__package__}.{name}" for name in ("symbols", "spans", "orderings", "lifting", "rewriting")}


def _holds_stand_in(value: object, depth: int = 3) -> bool:
    if depth and type(value) in (list, tuple, dict):
        parts = value.values() if isinstance(value, dict) else value
        return any(_holds_stand_in(part, depth - 1) for part in parts)  # type: ignore[attr-defined]
    return issubclass(type(value), StandIn)


class _Guards:
    @staticmethod
    def same(left: object, right: object) -> bool:
        if not (issubclass(type(left), StandIn) or issubclass(type(right), StandIn)):
            return left is right
        kinds = {each.kind if isinstance(each, StandIn) else type(each) for each in (left, right)}
        if len(kinds) == 2:
            return False
        if kinds == {bool}:
            return bool(left) is bool(right)
        raise Unliftable("it compares by identity")

    @staticmethod
    def unguardable(value: object) -> object:
        if current_path.get():
            raise Unliftable("it matches a pattern, or chains `is`")
        return value

    @staticmethod
    def call(function: Value, /, *arguments: Value, **options: object) -> object:
        if type(function) is FunctionType or type(function) is MethodType or not current_path.get():
            return function(*arguments, **options)
        if isinstance(function, partial):
            return _Guards.call(function.func, *function.args, *arguments, **function.keywords | options)
        if function is eval or function is exec:
            raise Unliftable("it runs code from a string")
        first = arguments[0] if arguments else None
        if function is isinstance:
            return issubclass(first.kind, arguments[1]) if isinstance(first, StandIn) else isinstance(*arguments)
        if issubclass(type(first), StandIn) and len(arguments) == 1 and not options:
            if function is type:
                return arguments[0].kind
            if function is len:
                return arguments[0].length()
            if function is int and isinstance(first, Symbol):
                return first + 0
        given = (*arguments, *options.values())
        if not _INSPECTORS.isdisjoint(map(id, given)):
            raise Unliftable("it hands on a function that inspects values")
        is_blind = (
            isinstance(function, type)
            or id(function) in _BLIND_FUNCTIONS
            or (isinstance(function, BuiltinFunctionType) and isinstance(function.__self__, _CONTAINERS))
        )
        if not is_blind and _holds_stand_in(given):
            raise Unliftable(f"it calls {getattr(function, '__name__', type(function).__name__)} on a symbolic value")
        return function(*arguments, **options)


setattr(builtins, _GUARDS, _Guards)


def _guarded(name: str, place: ast.expr, *arguments: ast.expr) -> ast.Call:
    guard = ast.Attribute(ast.Name(_GUARDS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(guard, list(arguments), []), place)


class _Rewriter(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if not any(isinstance(each, ast.Is | ast.IsNot) for each in node.ops):
            return node
        if len(node.ops) > 1:
            return _guarded("unguardable", node, node)
        same = _guarded("same", node, node.left, *node.comparators)
        return same if isinstance(node.ops[0], ast.Is) else ast.UnaryOp(ast.Not(), same)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        # A call without arguments is handed no stand-in, and `super()` has to stay in its frame.
        if node.args or node.keywords:
            node.func, node.args = _guarded("call", node).func, [node.func, *node.args]
        return node

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        node.subject = self.visit(node.subject)
        patterns = (each for case in node.cases for each in ast.walk(case.pattern) if isinstance(each, ast.pattern))
        if not all(isinstance(each, ast.MatchValue | ast.MatchOr | ast.MatchAs) for each in patterns):  # these use ==
            node.subject = _guarded("unguardable", node.subject, node.subject)
        for case in node.cases:
            case.guard, case.body = case.guard and self.visit(case.guard), [self.visit(each) for each in case.body]
        return node


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


_rewritten: dict[int, CodeType] = {}  # by id, which is quicker than a code object's hash


@cache
def _twins(file: str, loaded: CodeType | None) -> dict[CodeType, CodeType]:
    """Code objects are equal if their instructions are, so code that is not what the file says has no twin."""
    source = "".join(linecache.getlines(file))
    tree = ast.fix_missing_locations(_Rewriter().visit(ast.parse(source)))
    plain = list(_nested(loaded or compile(source, file, "exec", dont_inherit=True)))
    guarded = list(_nested(compile(tree, file, "exec", dont_inherit=True)))
    _rewritten.update((id(code), code) for code in guarded)
    return dict(zip(plain, guarded, strict=True)) if len(plain) == len(guarded) else {}


class Watch:
    """Sees every function that lifted runs execute, and swaps each for its twin until it is closed."""

    def __init__(self) -> None:
        self.originals: dict[FunctionType, CodeType] = {}
        self.executed: dict[int, CodeType] = {}
        self.unguarded: dict[CodeType, FrameType] = {}

    def close(self) -> None:
        for function, code in self.originals.items():
            function.__code__ = code

    @property
    def constants(self) -> list[int]:
        found = (each for code in self.executed.values() for each in code.co_consts)
        parts = (part for each in found for part in (each if isinstance(each, tuple | frozenset) else [each]))
        return sorted({int(part) for part in parts if isinstance(part, int | float) and abs(part) < sys.maxsize})

    def rewrite(self, finished: FrameType) -> None:
        code = finished.f_code
        # A file that is traced for coverage was compiled with probes, and its loader has kept the result.
        loaded = getattr(finished.f_globals.get("__loader__"), "code_with_probes", None)
        if twin := _twins(code.co_filename, loaded).get(code):
            for function in gc.get_referents(finished):
                if isinstance(function, FunctionType) and function.__code__ is code:
                    self.originals[function], function.__code__ = code, twin

    @contextmanager
    def tracing(self) -> Iterator[None]:

        def on_error(frame: FrameType, event: str, error: Value) -> Callable[..., Value]:
            # Real values might not have raised it, and the code may go on to catch it.
            if event == "exception" and issubclass(error[0], TypeError | RecursionError):
                Unliftable(f"it raises {error[0].__name__} on a symbolic value")
            return on_error

        def on_call(frame: FrameType, *_: object) -> Callable[..., Value] | None:
            if (module := frame.f_globals.get("__name__") or "") in _OWN_MODULES:
                return None
            code = frame.f_code
            if id(code) in _rewritten:
                self.executed[id(code)] = code
            elif _is_blind(code, module):
                return None
            elif module.partition(".")[0] in sys.stdlib_module_names:
                if _holds_stand_in(dict(frame.f_locals)):
                    Unliftable(f"it calls {module}.{code.co_name} on a symbolic value")
            else:
                self.unguarded.setdefault(code, frame)
            frame.f_trace_lines = False
            return on_error

        before = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        finally:
            sys.settrace(before)


def _is_blind(code: CodeType, module: str) -> bool:
    """Named tuples and data classes only store and compare their fields."""
    is_generated = code.co_filename == "<string>" and code.co_name.startswith("__")
    return is_generated or module in _BLIND_MODULES or module.startswith("namedtuple_")

"""The files of an exported test: the test itself, and a helper that is copied from this project's own source."""

import ast
import json
import re
import textwrap
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

import jinja2
import msgspec

import radixspec
from radixspec.differential.compare.outcome import Failure
from radixspec.differential.formats.case import Case, case_digest, case_text
from radixspec.differential.formats.known import BUNDLED
from radixspec.differential.runner import standalone

from .story import tell_model, tell_setting

HELPER = "radix_cache_check"
MOST_OPERATIONS_IN_A_TEST = 10  # which keeps it to 40 lines; a longer case lies beside it
_ROOT = Path(radixspec.__file__).parent
_LEFT_OUT = "radixspec.differential.adapter.releases.older"
_OWN_IMPORT = re.compile(r"^(\s*from )radixspec\b", re.MULTILINE)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("radixspec"), trim_blocks=True, keep_trailing_newline=True, autoescape=False
)
Files = dict[Path, str]  # by the path below the output folder


def files_of_test(case: Case, failure: Failure) -> Files:
    """The test comes first."""
    violation = failure.violation
    name = "_".join(re.findall("[a-z0-9]+", (failure.known or f"{violation.check} {violation.field}").lower()))[:80]
    path = Path(f"test_{name}_{case_digest(case)[:8]}.py")
    is_long = len(case.ops) > MOST_OPERATIONS_IN_A_TEST
    about = f"Fails while {violation.summary}. {tell_setting(case)}."
    arguments = [_literal(standalone.rule_of(failure)), "CASE", f"cores={_literal(failure.core.split(' and '))}"]
    if failure.known:
        arguments.append(f"fault={_literal(failure.known)}")
    source = _TEMPLATES.get_template("test.py.jinja").render(
        about="\n".join(map(_escaped, textwrap.wrap(about, 110, max_lines=2))),
        helper=HELPER,
        case_file=is_long,
        setting=f'"launch": {_literal(case.launch)}' if case.launch else f'"config": {_literal(case.config)}',
        ops=map(_literal, case.ops),
        name=name,
        arguments=", ".join(arguments),
    )
    files = {path: source} | ({path.with_suffix(".json"): case_text(case)} if is_long else {})
    if case.launch and not case.launch.decode:  # a pair needs a router
        script = Path(f"{path.stem.removeprefix('test_')}_over_http.py")
        files[script] = _TEMPLATES.get_template("over_http.py.jinja").render(
            about="\n".join(map(_escaped, textwrap.wrap(f"In simulation, {violation.summary}.", 110, max_lines=2))),
            name=script,
            model=f"The case's model has {tell_model(case.launch.model)}. Scale the lengths if yours differs.",
            flags=_literal(case.launch.arguments),
            variables=_literal(case.launch.variables),
            ops=map(_literal, case.ops),
        )
    return files


def _escaped(text: str) -> str:
    return text.encode("unicode_escape").decode().replace('"', '\\"')


def _literal(value: object) -> str:
    """As Python, in the case file's words."""
    if isinstance(value, str):
        return f'"{_escaped(value)}"'
    if isinstance(value, msgspec.Struct):
        return _literal(json.loads(msgspec.json.encode(value)))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(name)}: {_literal(each)}" for name, each in value.items()) + "}"
    return f"[{', '.join(map(_literal, value))}]" if isinstance(value, list) else repr(value)


def files_of_helper() -> Files:
    """All that `standalone` imports, as a package of another name. It is the same for every case."""
    sources: Files = {}
    waiting = [standalone.__name__]
    while waiting:
        module = waiting.pop()
        path = _file_of(module)
        if path and path not in sources and not module.startswith(_LEFT_OUT):
            sources[path] = (_ROOT / path).read_text(encoding="utf-8")
            package = module if path.stem == "__init__" else module.rpartition(".")[0]
            waiting += [package, package.rpartition(".")[0], *_imports(sources[path], package)]
    files = {path: _OWN_IMPORT.sub(rf"\1{HELPER}", source) for path, source in sources.items()}
    files[BUNDLED.relative_to(_ROOT)] = BUNDLED.read_text(encoding="utf-8")
    files[Path("__init__.py")] = (
        '"""Drives SGLang\'s radix cache and judges it. `radixspec export` writes this folder: do not edit."""\n\n'
        f"from {standalone.__name__.removeprefix('radixspec')} import violations as violations\n"
    )
    return {HELPER / path: text for path, text in sorted(files.items())}


def _file_of(module: str) -> Path | None:
    package, *parts = module.split(".")
    paths = [Path(*parts, "__init__.py"), Path(f"{Path(*parts)}.py")] if package == "radixspec" else []
    return next((path for path in paths if (_ROOT / path).is_file()), None)


def _imports(source: str, package: str) -> Iterator[str]:
    """A name that is imported from a package may be a module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{each.name}" for each in node.names))

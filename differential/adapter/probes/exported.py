"""Runs the text of an exported test."""

import unittest
from typing import Any


def run(source: str) -> dict[str, Any]:
    """What its one test method returns. Nothing, if that raises."""
    module: dict[str, Any] = {"__name__": "exported"}
    exec(compile(source, "<exported test>", "exec"), module)
    kind = module["TestUnifiedRadixCache"]
    (name,) = unittest.defaultTestLoader.getTestCaseNames(kind)
    try:
        return {"value": repr(getattr(kind(name), name)())}
    except Exception as error:
        return {"raised": type(error).__name__}

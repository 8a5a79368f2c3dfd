"""A finding as one self-contained page that steps through its case."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from radixspec.differential.compare.frames import DrawnNode
from radixspec.differential.formats.files import write_whole
from radixspec.differential.formats.operations import Op

from .report import Finding
from .story import Shown, tell_operation, tell_place, tell_setting

MOST_STEPS_DRAWN = 200
_POOLS = ("Full", "SWA", "Mamba")


class Step(NamedTuple):
    number: int
    operation: str
    remark: str
    trees: dict[str, dict[str, list[DrawnNode]]]  # by side, then by parent
    differing: set[str]
    is_before: bool  # the step left nothing to draw, so the trees are those that it began with


def write_page(shown: Shown, finding: Finding, version: str, path: Path, known: str = "") -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # only here, since a pass needs no page

    config = shown.case.config
    steps = [_step(shown, index, op) for index, op in shown.steps[-MOST_STEPS_DRAWN:]]
    firsts = [step.number for step in steps if step.differing] + list(filter(None, [finding.first_wrong_op]))
    pages = Environment(loader=PackageLoader("radixspec"), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    html = pages.get_template("finding.html.jinja").render(
        violation=finding,
        known=known,
        cause=finding.cause and tell_place(finding.cause),
        scope=f"{finding.core}, sglang {version}; {tell_setting(shown.case)}",
        pools=[pool for pool, used in zip(_POOLS, (True, config.window, config.mamba), strict=True) if used],
        has_host=bool(config.write_policy),
        steps=steps,
        first_difference=min(firsts, default=None),
        replay=finding.rerun,
    )
    write_whole(path, html)


def _step(shown: Shown, index: int, op: Op) -> Step:
    frame = shown.frames[index] if index < len(shown.frames) else None
    trees = frame.trees if frame else {}
    if is_before := index == shown.failure.step and not any(trees.values()) and 0 < index <= len(shown.frames):
        trees = shown.frames[index - 1].trees
    accounts: dict[str, list[object]] = defaultdict(list)
    children: dict[str, dict[str, list[DrawnNode]]] = {side: defaultdict(list) for side in trees}
    for side, nodes in trees.items():
        for node in nodes:
            accounts[node.name].append((node.parent, node.slots, node.locks))
            children[side][node.parent if node.parent in accounts else ""].append(node)
    differing = {name for name, each in accounts.items() if each != each[:1] * len(trees)}
    return Step(
        index + 1,
        tell_operation(op, bool(shown.case.launch)),
        frame.remark if frame else "",
        children,
        differing,
        is_before,
    )

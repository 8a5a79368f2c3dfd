"""A finding as one self-contained page that steps through its case."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from radixspec.differential.compare.frames import DrawnNode
from radixspec.differential.formats.files import write_whole
from radixspec.differential.formats.operations import ENDING

from .report import Finding
from .story import tell_config, tell_operation

MOST_STEPS_DRAWN = 200
_POOLS = ("Full", "SWA", "Mamba")


def write_page(finding: Finding, version: str, replay: str, path: Path) -> None:
    failure, config = finding.failure, finding.case.config
    steps = [
        _step(finding, index, tell_operation(op))
        for index, op in enumerate((finding.case.ops + ENDING)[: failure.step + 1])
    ][-MOST_STEPS_DRAWN:]
    pages = Environment(loader=PackageLoader("radixspec"), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    html = pages.get_template("finding.html.jinja").render(
        violation=failure.violation,
        known=finding.reason,
        scope=f"{failure.core}, sglang {version}; {tell_config(config)}",
        pools=[pool for pool, used in zip(_POOLS, (True, config.window, config.mamba), strict=True) if used],
        has_host=bool(config.write_policy),
        steps=steps,
        first_difference=next((step["number"] for step in steps if step["differing"]), None),
        replay=replay,
    )
    write_whole(path, html)


def _step(finding: Finding, index: int, operation: str) -> dict[str, Any]:
    frame = finding.frames[index] if index < len(finding.frames) else None
    trees = frame.trees if frame else {}
    accounts: dict[str, list[Any]] = defaultdict(list)
    children: dict[str, dict[str, list[DrawnNode]]] = {side: defaultdict(list) for side in trees}
    for side, nodes in trees.items():
        for node in nodes:
            accounts[node.name].append((node.parent, node.slots, node.locks))
            children[side][node.parent if node.parent in accounts else ""].append(node)
    return {
        "number": index + 1,
        "operation": operation,
        "remark": frame.remark if frame else "",
        "trees": children,
        "differing": {name for name, each in accounts.items() if each != each[:1] * len(trees)},
    }

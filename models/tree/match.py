"""Matching: how much of a key a request may reuse."""

from dataclasses import replace

from radixspec.models.deviations import Deviation
from radixspec.models.events import Matched
from radixspec.models.state import FULL, MAMBA, SWA, Node, Prefix, Settings, Tree


def present(on_device: bool, on_host: bool, device_only: bool) -> bool:
    return on_device or (on_host and not device_only)


def window_step(
    run: int, has_swa: bool, length: int, window: int, gated: bool, refuses_short_run: bool = False
) -> tuple[int, bool]:
    """Extend the unbroken run of SWA over one node, and say whether a match may end there.

    A path starts with `run = window`, since nothing is missing before the root. Without the gate any end will do.
    """
    if not has_swa:
        return 0, not gated
    return run + length, run + length >= window or not (gated or refuses_short_run)


def branch_point(cached: int, usable: int, grid: int) -> int | None:
    """The last grid position that has Full KV but that the match could not use."""
    position = cached // grid * grid
    return position if position > usable else None


def deepest_usable(path: list[Node], settings: Settings, device_only: bool) -> Node | None:
    def has(node: Node, component: str) -> bool:
        return present(component in node.device, component in node.host, device_only)

    deepest, runs = None, dict(settings.windows)
    refuses_short_run = Deviation.SHORT_RUN_IS_REFUSED in settings.deviations
    for node in path:
        usable = has(node, FULL) and (not settings.state_grid or has(node, MAMBA))
        for component, window in settings.windows.items():
            run = window_step(
                runs[component], has(node, component), len(node.units), window, settings.gated, refuses_short_run
            )
            runs[component], usable = run[0], usable and run[1]
        if usable:
            deepest = node
    return deepest


def swa_only_on_host(node: Node, window: int) -> list[Node]:
    """The nodes of the window that must be loaded before it can be read, shallowest first."""
    missing = []
    for part in node.trailing(window):
        if SWA not in part.device:
            if SWA not in part.host:
                break
            missing.append(part)
    return missing[::-1]


def _ends(tree: Tree, path: list[Node]) -> tuple[Node, Node]:
    """The deepest usable end with everything on the device, and the deepest on either tier."""
    settings = tree.settings
    best = deepest_usable(path, settings, device_only=False) or tree.root
    if settings.host_only_states:
        # The state always comes from the host, so the KV on the device counts as far as it goes.
        path, settings = [node for node in path if node.end <= best.end], replace(settings, state_grid=None)
    return deepest_usable(path, settings, device_only=True) or tree.root, best


def match(tree: Tree, key: Prefix) -> Matched:
    settings = tree.settings
    path = list(tree.descend(key))
    if not settings.gated:
        tree.forks.add(Deviation.SHORT_RUN_IS_REFUSED)
    (on_device, best), last = _ends(tree, path), path[-1] if path else tree.root
    host_hit = sum(len(node.host.get(FULL, ())) for node in best.trailing(best.end - on_device.end))
    usable = on_device.end + host_hit

    tree.use_window(best)
    now = tree.tick()
    for node in best.upward():
        node.used = now
    if MAMBA in best.device:
        tree.use(best, MAMBA)
    return Matched(
        cached_length=last.end,
        device_length=on_device.end,
        best=best.name,
        on_device=on_device.name,
        host_anchor=best.name,
        last_visited=last.name,
        host_hit=host_hit,
        swa_host_hit=sum(len(node.units) for node in swa_only_on_host(best, settings.window or 0)),
        mamba_host_hit=int(MAMBA in best.host and MAMBA not in best.device),
        swa_branch=branch_point(last.end, usable, settings.page) if settings.window else None,
        mamba_branch=branch_point(last.end, usable, settings.state_grid) if settings.state_grid else None,
    )

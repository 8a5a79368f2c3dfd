"""Matching: how much of a key a request may reuse."""

from dataclasses import dataclass, replace

from radixspec.models.state import FULL, MAMBA, SWA, Node, Prefix, Settings, Tree


@dataclass
class Match:
    on_device: Node  # the deepest usable end with everything on the device
    best: Node  # the deepest usable end on either tier
    last_visited: Node
    host_hit: int = 0
    swa_host_hit: int = 0
    mamba_host_hit: int = 0
    swa_branch: int | None = None
    mamba_branch: int | None = None


def present(on_device: bool, on_host: bool, device_only: bool) -> bool:
    return on_device or (on_host and not device_only)


def window_step(run: int, has_swa: bool, length: int, window: int, gated: bool) -> tuple[int, bool]:
    """Extend the unbroken run of SWA over one node, and say whether a match may end there.

    A path starts with `run = window`, since nothing is missing before the root.
    """
    if not has_swa:
        return 0, not gated
    return run + length, run + length >= window


def branch_point(cached: int, usable: int, grid: int) -> int | None:
    """The last grid position that has Full KV but that the match could not use."""
    position = cached // grid * grid
    return position if position > usable else None


def deepest_usable(path: list[Node], settings: Settings, device_only: bool) -> Node | None:
    def has(node: Node, component: str) -> bool:
        return present(component in node.device, component in node.host, device_only)

    deepest, run = None, settings.window or 0
    for node in path:
        usable = has(node, FULL) and (not settings.state_grid or has(node, MAMBA))
        if settings.window:
            run, whole = window_step(run, has(node, SWA), len(node.units), settings.window, settings.gated)
            usable = usable and whole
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


def match(tree: Tree, key: Prefix) -> Match:
    settings = tree.settings
    path = list(tree.descend(key))
    best = deepest_usable(path, settings, device_only=False) or tree.root
    if settings.host_only_states:
        # The state always comes from the host, so the KV on the device counts as far as it goes.
        above = [node for node in path if node.end <= best.end]
        on_device = deepest_usable(above, replace(settings, state_grid=None), device_only=True) or tree.root
    else:
        on_device = deepest_usable(path, settings, device_only=True) or tree.root
    found = Match(on_device, best, path[-1] if path else tree.root)
    found.host_hit = sum(len(node.host.get(FULL, ())) for node in best.trailing(best.end - on_device.end))
    usable = on_device.end + found.host_hit

    tree.use_window(best)
    now = tree.tick()
    for node in best.upward():
        node.used = now
    if settings.window:
        found.swa_host_hit = sum(len(node.units) for node in swa_only_on_host(best, settings.window))
        found.swa_branch = branch_point(found.last_visited.end, usable, settings.page)
    if settings.state_grid:
        if MAMBA in best.device:
            tree.use(best, MAMBA)
        found.mamba_host_hit = int(MAMBA in best.host and MAMBA not in best.device)
        found.mamba_branch = branch_point(found.last_visited.end, usable, settings.state_grid)
    return found

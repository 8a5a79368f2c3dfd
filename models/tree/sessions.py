"""Session-aware caching: what a session's finished requests have claimed goes last."""

from radixspec.models.deviations import Deviation
from radixspec.models.state import FULL, MAMBA, Claim, Node, Tree

from .match import window_step


def join(tree: Tree, request: str, session: str) -> None:
    tree.members[request] = session


def claim(tree: Tree, request: str, node: Node) -> None:
    """A finished request claims its prefix, in place of the nearest claim that its session has above it."""
    if (session := tree.members.pop(request, None)) is None:
        return
    for component in tree.settings.components:
        own = {each.anchor: each for each in tree.claims if (each.session, each.component) == (session, component)}
        anchor = _anchor(tree, node, component)
        if anchor and anchor not in own:
            _add(tree, session, component, anchor)
            if replaced := next((own[above] for above in anchor.upward() if above in own), None):
                _withdraw(tree, replaced)


def close(tree: Tree, session: str) -> None:
    """Requests that are still running claim nothing, even if the session opens again."""
    tree.members = {request: own for request, own in tree.members.items() if own != session}
    for component in tree.settings.components:
        claims = [each for each in tree.claims if (each.session, each.component) == (session, component)]
        began = tree.clock
        for each in claims:
            _withdraw(tree, each)
        if len(claims) > 1:
            tree.forget_order_since(began)


def recede(tree: Tree, gone: Node) -> None:
    """The claims on a deleted node move up to where a match could end."""
    assert gone.parent is not None
    for component in tree.settings.components:
        claims = [each for each in tree.claims if (each.anchor, each.component) == (gone, component)]
        anchor, began = _anchor(tree, gone.parent, component), tree.clock
        for each in claims:
            _withdraw(tree, each)
            if anchor and not any(other[:3] == (each.session, component, anchor) for other in tree.claims):
                _add(tree, each.session, component, anchor)
            elif component == FULL:
                tree.reordered[FULL] = tree.tick()
        if len(claims) > 1:
            tree.forget_order_since(began)


def goes_whole(tree: Tree, leaf: Node, component: str) -> bool:
    """A leaf that is picked for an unclaimed part keeps the parts that a session has claimed."""
    return bool(tree.claimed(leaf, component)) or not tree.claimed(leaf, FULL)


def _anchor(tree: Tree, node: Node, component: str) -> Node | None:
    """The run of SWA is counted upward here, so past a gap the claim lands at the top of the next whole window."""
    window = run = tree.settings.windows.get(component, 0)
    short_is_refused = not tree.settings.gated and tree.deviates(Deviation.SHORT_RUN_IS_REFUSED)
    for above in node.upward():
        usable = component in above.device or component in above.host
        if window:
            run, usable = window_step(run, usable, len(above.units), window, tree.settings.gated, short_is_refused)
        if usable:
            return above
    return None


def _add(tree: Tree, session: str, component: str, anchor: Node) -> None:
    span = anchor.end if component == FULL else tree.settings.windows.get(component, 0) + tree.settings.page
    start = anchor.end - 1 if component == MAMBA else min(node.start for node in anchor.trailing(span))
    new = Claim(session, component, anchor, start)
    _refresh_unclaimed(tree, new)
    tree.claims.append(new)


def _withdraw(tree: Tree, old: Claim) -> None:
    tree.claims.remove(old)
    _refresh_unclaimed(tree, old)


def _refresh_unclaimed(tree: Tree, changing: Claim) -> None:
    """Gaining the first claim or losing the last counts as a use, deepest node first."""
    component = changing.component
    for node in changing.anchor.trailing(changing.anchor.end - changing.start):
        for stamps in (node.device_used, node.host_used):
            if component in stamps and not tree.claimed(node, component):
                stamps[component] = tree.reordered[component] = tree.tick()

"""The least that drives the spec: an allocator that counts, and a controller that does what each answer asks."""

import itertools
from collections import defaultdict

from radixspec.models import events as on
from radixspec.models.state import DEVICE, FULL, HOST, MAMBA, SWA, Settings, Tree, key_of
from radixspec.models.step import step


class Controller:
    """The SWA slot of Full slot n is n + 1000."""

    def __init__(self, **settings):
        self.tree = Tree(Settings(**settings))
        self.numbers = itertools.count(1)
        self.out = defaultdict(
            set
        )  # by tier and component: the slots that are allocated. SWA on the device is not kept.
        self.acks = []

    def step(self, event):
        answer = step(self.tree, event)
        if isinstance(answer, on.Released):
            self.free(DEVICE, answer.freed)
            self.free(HOST, answer.freed_on_host)
        return answer

    def allocate(self, tier, component, count):
        slots = tuple(itertools.islice(self.numbers, count))
        if tier == HOST or component in (FULL, MAMBA):
            self.out[tier, component].update(slots)
        return slots

    def free(self, tier, freed):
        for component, slots in freed.items():
            for slot in slots if tier == HOST or component in (FULL, MAMBA) else ():
                self.out[tier, component].remove(slot)

    def key(self, tokens, salt=None):
        return key_of(tokens, (None, salt), self.tree.settings.page, bigram=False)

    def put(self, tokens, salt=None, **fields):
        key = self.key(tokens, salt)
        full = self.allocate(DEVICE, FULL, len(key.units))
        state = self.allocate(DEVICE, MAMBA, 1) if self.tree.settings.state_grid else ()
        done = self.step(on.Insert(key, full, tuple(slot + 1000 for slot in full), state, **fields))
        unused = [*full[: fields.get("shared", 0)], *done.free_full_only, *done.free_both]
        self.free(DEVICE, {FULL: unused, MAMBA: state if done.state_existed else ()})
        for node in done.backups:
            self.back_up(node)
        if done.checks_path_cap:
            self.step(on.PathCap(done.node))
        return done

    def match(self, tokens, salt=None):
        return self.step(on.Match(self.key(tokens, salt)))

    def hit(self, tokens, salt=None):
        return len(self.match(tokens, salt).best.units)

    def lock(self, node, tier=DEVICE):
        receipt = next(self.numbers)
        self.step(on.Lock(node, tier, receipt))
        return on.Unlock(node, tier, receipt, self.tree.settings.components)

    def back_up(self, node):
        """Write-through leaves the ack for later. Write-back waits for it."""
        sources = self.step(on.PlanBackup(node)).sources
        self.step(on.CommitBackup(node, {part: self.allocate(HOST, part, len(it)) for part, it in sources.items()}))
        if not self.tree.settings.write_back and not self.tree.node(node).backup_ack:
            self.step(on.MarkPending([node], node))
            self.acks += [on.FinishBackup([node], node), self.lock(node)]

    def load(self, node):
        if sources := self.step(on.PlanLoad(node)).sources:
            self.acks += [self.lock(node, HOST)]
            self.step(on.CommitLoad(node, {part: self.allocate(DEVICE, part, len(it)) for part, it in sources.items()}))
            self.acks += [self.lock(node), on.FinishLoad(node)]

    def acknowledge(self):
        while self.acks:
            self.step(self.acks.pop(0))

    def fetch(self, tokens):
        """From storage, into the host tier."""
        key, anchor, settings = self.key(tokens), self.match(tokens).best, self.tree.settings
        full = self.allocate(HOST, FULL, length := len(key.units) - len(anchor.units))
        kept_before = self.on(HOST, FULL)
        done = self.step(on.InsertHost(anchor, key, full))
        self.free(HOST, {FULL: set(full) - (self.on(HOST, FULL) - kept_before)})
        sizes = {SWA: min(settings.window or 0, length), MAMBA: bool(settings.state_grid and length)}
        fetched = {part: self.allocate(HOST, part, size) for part, size in sizes.items() if size}
        self.step(on.FillHost(anchor, done.filled, fetched))

    def evict_one(self, component):
        """What the first victim frees on the device, or None if there is none."""
        self.step(on.StartEviction(component, 1))
        victim = self.step(on.NextVictim(component))
        if victim.back_up_first:
            self.back_up(victim.back_up_first)
            return self.step(on.FinishInner(victim.back_up_first)).freed
        if not victim.leaf:
            return victim.freed if victim.progress else None
        evicted = self.step(on.EvictLeaf(victim.leaf))
        for node in evicted.backups:
            self.back_up(node)
            evicted = self.step(on.Demote(node))
        return evicted.freed

    def on(self, tier, component):
        return {slot for node in self.tree.nodes() for slot in node.slots(tier).get(component, ())}

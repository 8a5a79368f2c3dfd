"""staging: prefetches and staged writes take the host room that they need, no more, and as soon as it is there."""

from collections.abc import Iterator

from radixspec.models.state import DEVICE, FULL, HOST, Prefix
from radixspec.models.tiers import staging

from .history import Step
from .hits import cached_positions, fell_short, usable_length
from .observation import Call, describe, flatten
from .storage import STORAGE_LOSSES, stored_positions
from .violation import LABELS, Violation

CHECK = "staging"


def _policy(field: str, summary: str) -> Violation:
    return Violation(CHECK, field, summary, kind="spec")


class StagingDuties:
    def __init__(self, prefetch_policy: str) -> None:
        self.policy = prefetch_policy
        self.keys: dict[str, Prefix] = {}  # by request: what it last looked up
        self.on_device: dict[str, int] = {}  # by request: how much of that it found there
        self.starts: dict[str, int] = {}  # by request: where its staged tokens begin
        self.parked: set[str] = set()  # the requests whose hits have waited for room
        self.has_waited = False
        self.is_undisturbed = True  # so SGLang knows exactly what storage holds
        self.written: set[str] = set()

    def check(self, step: Step) -> Iterator[Violation]:
        self.has_waited |= step.operation == "wait"
        self.is_undisturbed &= not step.named(*STORAGE_LOSSES, "reset")
        keys = {id(lookup): key for lookup, key in step.lookups}
        for call in step.calls:
            name = call.args.get("request", "")
            if call.name == "lookup":
                self.keys[name], self.on_device[name] = keys[id(call)], call.result["on_device"]
            elif call.name == "admission" and call.result.get("fetches_again"):
                if self.on_device[name] >= self.starts[name]:
                    yield _policy("needless refetch", f"request {name} fetches again what it has staged and can use")
            elif call.name == "prefetch_progress" and call.result["done"]:
                # A read that is cut short makes SGLang doubt the pages that it did not get to.
                self.is_undisturbed &= not call.result["was_fetching"]
                yield from self._waited_long_enough(call)
            elif call.name == "stage_prefetch":
                self.starts[name] = call.args["start"]
                yield from self._stages_what_is_missing(step, call)
            elif call.name == "prefetch_dropped":
                yield from self._is_retried(step, call)
            elif call.name == "prefetch_parked":
                self.parked.add(name)
            elif call.name == "prefetch_stranded":
                yield Violation(CHECK, "stranded", f"the prefetch of request {name} is open, and in no queue")
            elif call.name == "poll":
                yield from _hits_wait_for_a_reason(step, call)
                yield from _takes_what_fits(step, call)
            elif call.name == "load_staged" and call.result["deferred"]:
                yield from _is_deferred_for_room(call)
            elif call.name == "staged_write":
                yield from _keeps_its_budget(step, call)
            elif call.name == "write_to_storage":
                yield from self._is_wanted(step, call)

    def _waited_long_enough(self, call: Call) -> Iterator[Violation]:
        name, may_stop = (
            call.args["request"],
            self.policy == "best_effort" or (self.policy == "timeout" and self.has_waited),
        )
        if call.result["is_fetching"] or (call.result["was_fetching"] and not may_stop):
            yield Violation(CHECK, "wait cut short", f"request {name} goes on while its prefetch is under way")

    def _stages_what_is_missing(self, step: Step, call: Call) -> Iterator[Violation]:
        settings, args, name = step.serving.tree, call.args, call.args["request"]
        key = self.keys[name].cut(args["end"])
        for component, size in args["slots"].items():
            hit = args["end"] - (args["start"] if component == FULL else args["found"][0])
            if size != (needed := staging.fetch_size(settings, component, hit)):
                yield _policy(
                    "prefetch size", f"a prefetch takes {size} host {LABELS[component]} slots and needs {needed}"
                )
        if args["end"] != args["found"][1] and (settings.buffer_only or not step.named("evict_host")):
            yield _policy("partial prefetch", f"storage has {args['found'][1]} tokens, and {args['end']} are fetched")
        # Only the poll of a settle or a poll leaves the device as the snapshot shows it.
        if not settings.buffer_only or step.operation not in ("poll", "settle"):
            return
        held = cached_positions(step.after, key, (DEVICE,))
        # A hit that has waited, and has no Full KV left to read, is not compared with the device again.
        is_compared = name not in self.parked or args["start"] < args["end"]
        if is_compared and usable_length(held, settings, args["end"]) == args["end"]:
            yield _policy("needless prefetch", f"{describe(key)} is fetched although the device has it")
        elif args["start"] != (on_device := len(held[FULL]) // settings.page * settings.page):
            summary = f"the device has {on_device} tokens of {describe(key)}, and a prefetch reads from {args['start']}"
            yield _policy("prefetch start", summary)
        cap = staging.pin_cap(len(step.after.pools[DEVICE, FULL].pages) * settings.page)
        # A pin takes the whole node that the key ends in.
        start, anchor = 0, 0
        for end, node in step.before.path(key):
            start, anchor = end, start + node.length if end - start >= settings.page else anchor
        if args["all_pinned"] > cap or (not args["pinned"] and 0 < anchor <= cap):
            summary = f"a prefetch pins {args['pinned']} of its {anchor} tokens; {args['all_pinned']} are pinned"
            yield _policy("pin", f"{summary}, and the cap is {cap}")

    def _is_retried(self, step: Step, call: Call) -> Iterator[Violation]:
        """A prefetch that a poll ends before it has read anything gets another turn, unless that is pointless."""
        settings, args, name = step.serving.tree, call.args, call.args["request"]
        if args["is_retried"] or (self.policy == "timeout" and self.has_waited):
            return
        held = cached_positions(step.after, self.keys[name].cut(args["end"]), (DEVICE,))
        pool = step.after.pools[HOST, FULL]
        is_covered = usable_length(held, settings, args["end"]) == args["end"]
        if not (settings.buffer_only and (is_covered or (args["end"] - len(held[FULL])) > len(pool.pages) * pool.page)):
            yield _policy("no retry", f"the prefetch of request {name} was dropped, and will not be tried again")

    def _is_wanted(self, step: Step, call: Call) -> Iterator[Violation]:
        hashes, settings = call.args["hashes"], step.serving.tree
        if call.result["written"] != len(hashes) * settings.page and not step.named("storage_failure"):
            yield Violation(
                CHECK, "write count", f"{len(hashes)} pages were stored, and {call.result['written']} tokens reported"
            )
        if settings.buffer_only and self.is_undisturbed and hashes:
            if self.written.issuperset(hashes):
                yield _policy("needless write", f"{len(hashes)} Full pages are stored a second time")
            elif lonely := _below_a_gap(step, hashes[0]):
                yield _policy("write below a gap", f"{describe(lonely)} is stored without the page before its last")
        self.written.update(hashes)


def _hits_wait_for_a_reason(step: Step, poll: Call) -> Iterator[Violation]:
    if any(call.name == "stage_prefetch" for call in poll.inner):
        return  # it took room of its own
    for args in (call.args for call in poll.inner if call.name == "prefetch_parked" and call.args["found"]):
        start, end = args["found"]
        fits = all(staging.fetch_size(step.serving.tree, name, end - start) <= n for name, n in args["free"].items())
        if fits and not args["is_busy"]:
            yield _policy("prefetch waits", f"the prefetch of request {args['request']} waits although there is room")


def _takes_what_fits(step: Step, poll: Call) -> Iterator[Violation]:
    """Full KV alone is of use up to any page, so a hit that is too large for the host is fetched in part."""
    settings, names = step.serving.tree, [call.name for call in poll.inner]
    if settings.components == (FULL,) and "prefetch_dropped" in names and "stage_prefetch" not in names:
        for call in (call for call in poll.inner[:1] if call.name == "evict_host"):
            if (room := call.extra["room"] + call.result["counted"].get(FULL, 0)) >= settings.page:
                yield _policy("no partial prefetch", f"a prefetch is dropped although {room} host slots are free")


def _is_deferred_for_room(load: Call) -> Iterator[Violation]:
    inner = list(flatten(load.inner))
    if not any(call.name == "queue_load" or (call.name == "eviction" and fell_short(call)) for call in inner):
        yield _policy("load deferred", "a staged prefetch is put off although the device has room")
    elif not load.result["is_kept"]:
        yield _policy("staged prefetch lost", "a staged prefetch is dropped as soon as the device lacks room")


def _below_a_gap(step: Step, digest: str) -> Prefix | None:
    """No lookup can reach such a page."""
    stored, page = step.after.stored, step.serving.tree.page
    stamps = (
        stamp for name, it in stored.items() if name.startswith(digest) and it.component == FULL for stamp in it.stamps
    )
    text, last = max(
        (step.writers[stamp] for stamp in stamps if stamp in step.writers), key=lambda it: it[1], default=(None, 0)
    )
    if text is None or last < page:
        return None
    key = text.cut(last + 1)
    return None if last - page in stored_positions(list(stored.values()), key, page)[FULL] else key


def _keeps_its_budget(step: Step, call: Call) -> Iterator[Violation]:
    must_wait, label = staging.write_must_wait(step.serving.tree, **call.args), LABELS[call.args["component"]]
    if must_wait == call.result["started"]:
        verb = "starts" if must_wait else "waits"
        summary = (
            f"a write of {call.args['size']} {label} slots {verb} with {call.args['free']} of {call.args['pool']} free"
        )
        yield _policy(f"write {verb}", summary)

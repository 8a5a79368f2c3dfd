"""Makes a failing case smaller, for as long as it stays the same failure."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, zip_longest
from typing import TypeVar, cast

from msgspec import ValidationError, convert, structs, to_builtins

from radixspec.differential.formats import operations as ops
from radixspec.differential.formats.case import Case, make_case, weight_of
from radixspec.differential.formats.config import Config, Record
from radixspec.differential.formats.launch import Launch

# Given a case: the step at which it shows the failure, or None.
Probe = Callable[[Case], int | None]
MAX_ATTEMPTS = 600  # a count and not a time, so that the result is the same on every machine
SERVED_WEIGHT = 4  # for each process, since each attempt starts a server
_OF_A_PAIR = ("disaggregation", "optimistic")
T = TypeVar("T")


def shrink(case: Case, probe: Probe, attempts: int = MAX_ATTEMPTS) -> Case:
    tried: set[Case] = set()
    spent = 0

    def improve(candidates: Callable[[Case], Iterator[Case]]) -> bool:
        """Take each candidate that still fails, and go on from the same place in the list."""
        nonlocal case, spent
        position, improved = 0, False
        options = list(candidates(case))
        while position < len(options) and spent < attempts:
            option = options[position]
            step = None if option in tried else probe(option)
            servers = SERVED_WEIGHT * option.processes if option.launch else 1
            spent += 0 if option in tried else weight_of(option) * servers
            tried.add(option)
            if step is None:
                position += 1
            else:
                case, improved = structs.replace(option, ops=option.ops[: step + 1]), True
                options = list(candidates(case))
        return improved

    improve(lambda same: iter([same]))
    while True:
        size = len(case.ops)
        while size > 1:
            size = (size + 1) // 2
            improve(lambda longer, size=size: _without_operations(longer, size))  # type: ignore[misc]
        if not any(
            [
                improve(_simpler_launches if case.launch else _simpler_configs),
                improve(_simpler_keys),
                improve(_simpler_operations),
            ]
        ):
            return _renamed(case)


def neighbours(case: Case, count: int) -> list[Case]:
    """Cases that are one simplification away. Around a shrunk case, most of them pass."""
    simpler = _simpler_launches if case.launch else _simpler_configs
    kinds = _without_operations(case, 1), simpler(case), _simpler_keys(case), _simpler_operations(case)
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*kinds)))))[:count]


def _without_operations(case: Case, size: int) -> Iterator[Case]:
    for start in range(0, len(case.ops), size):
        yield structs.replace(case, ops=case.ops[:start] + case.ops[start + size :])


def _simpler_configs(case: Case) -> Iterator[Case]:
    config, default = case.config, Config()
    lower_tiers = ("write_policy", "storage", "buffer_only", "prefix_keys", "ranks", "host_only_states", "linker")
    groups = [
        lower_tiers,
        lower_tiers[1:4],
        ("window", "ring", "short_window"),
        ("unified", "short_window"),
        *((name,) for name in Config.__struct_fields__),
    ]
    changes: list[dict[str, object]] = [{name: getattr(default, name) for name in group} for group in groups]
    changes += [{name: getattr(config, name) // 2 for name in ("full_pages", "swa_pages")}] * (config.full_pages > 64)
    changes += [{"page": config.page // 2 or 1}, {"window": config.window and max(config.window - 1, 1)}]
    for change in changes:
        try:
            simpler = convert(structs.asdict(config) | change, Config)
        except ValidationError:
            continue
        if simpler != config:
            yield structs.replace(case, config=simpler)


def _simpler_launches(case: Case) -> Iterator[Case]:
    """A flag, a variable or a part of the model goes, alone or with those that are named like it, or gets smaller."""
    given: dict[str, dict[str, object]] = to_builtins(case.launch)
    options = [
        {
            part: {name: it for name, it in own.items() if word not in name.lower().replace("hierarchical", "hicache")}
            for part, own in given.items()
        }
        for word in (
            "hicache",
            "storage",
            "mamba",
            "priority",
            "speculative",
            "int8",
            *(name.lower() for own in given.values() for name in own),
        )
    ]
    if case.launch and case.launch.decode:
        flags = {name: it for name, it in given["flags"].items() if not name.startswith(_OF_A_PAIR)}
        options.insert(0, {part: own for part, own in given.items() if part != "decode"} | {"flags": flags})
    for part, own in given.items():
        smaller = ((name, it // 2) for name, it in own.items() if type(it) is int and name != "max_total_tokens")
        options += [given | {part: own | {name: value}} for name, value in smaller]
    for option in (option for option in options if option != given):
        with suppress(ValueError):
            yield make_case(convert(option, Launch), *case.ops)


def _rewritten(value: T, rewrite: Callable[[str, object], object]) -> T:
    """A copy in which `rewrite` has seen every field, by name, at any depth."""
    if isinstance(value, Record):
        fields = structs.asdict(value).items()
        return cast(T, type(value)(**{name: rewrite(name, _rewritten(item, rewrite)) for name, item in fields}))
    return cast(T, tuple(_rewritten(item, rewrite) for item in value)) if isinstance(value, tuple) else value


def _simpler_keys(case: Case) -> Iterator[Case]:
    """Keys matter through what they share, so they are all changed alike."""
    page = case.config.page

    def keys(change: Callable[[ops.Key], ops.Key]) -> Case:
        changed = _rewritten(case.ops, lambda _, item: change(item) if isinstance(item, ops.Key) else item)
        return structs.replace(case, ops=changed)

    def tokens_up_to(most: int) -> Case:
        def capped(field: str, item: object) -> object:
            return tuple(min(token, most) for token in item) if field == "tokens" and isinstance(item, tuple) else item

        return structs.replace(case, ops=_rewritten(case.ops, capped))

    candidates = [
        keys(lambda key: ops.Key(key.tokens)),
        keys(lambda key: structs.replace(key, tokens=key.tokens[::2])),
        keys(lambda key: structs.replace(key, tokens=key.tokens[page:] or key.tokens)),
        keys(lambda key: structs.replace(key, tokens=key.tokens[:-1] or key.tokens)),
        tokens_up_to(1),
        tokens_up_to(2),
    ]
    return (candidate for candidate in candidates if candidate != case)


def _simpler_operations(case: Case) -> Iterator[Case]:
    for index, op in enumerate(case.ops):
        for simpler in _simpler(op, case.config.page):
            yield structs.replace(case, ops=(*case.ops[:index], cast(ops.Op, simpler), *case.ops[index + 1 :]))


def _simpler(value: object, page: int) -> Iterator[object]:
    if isinstance(value, Record):
        for field in structs.fields(value):
            item = getattr(value, field.name)
            if not field.required and item != field.default:
                yield structs.replace(value, **{field.name: field.default})
            yield from (structs.replace(value, **{field.name: simpler}) for simpler in _simpler(item, page))
    elif isinstance(value, tuple) and value and isinstance(value[0], int):
        lengths = sorted({1, len(value) // 2, len(value) - page, len(value) - 1})
        yield from (value[:length] for length in lengths if 0 < length < len(value))
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            if len(value) > 1:
                yield value[:index] + value[index + 1 :]
            yield from ((*value[:index], simpler, *value[index + 1 :]) for simpler in _simpler(item, page))
    elif isinstance(value, int) and value > 1:
        yield from sorted({1, value // 2, value - 1})


def _renamed(case: Case) -> Case:
    names: dict[str, str] = {}
    width = len(str(len(case.ops))) if case.launch else 1  # a server aborts every id that starts with the one given

    def rename(field: str, item: object) -> object:
        if field == "requests" and isinstance(item, tuple):
            return tuple(rename("request", name) for name in item)
        if field in ("request", "holder", "extends") and item:
            letter = "h" if field == "holder" else "r"
            number = sum(name[0] == letter for name in names) + 1
            return names.setdefault(f"{letter}{item}", f"{letter}{number:0{width}}")
        return item

    prompts: dict[str, ops.Prompt] = {}

    def as_first_given(field: str, item: object) -> object:
        """Only a request's first prompt counts, so a later one that says otherwise would mislead."""
        if field == "prompts" and isinstance(item, tuple):
            return tuple(as_first_given("prompt", prompt) for prompt in item)
        return prompts.setdefault(item.request, item) if isinstance(item, ops.Prompt) and item.key.tokens else item

    return structs.replace(case, ops=_rewritten(_rewritten(case.ops, rename), as_first_given))

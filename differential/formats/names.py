"""names.toml: what a checkout now calls the classes, functions, methods and fields that radixspec uses."""

import re
import tomllib
from pathlib import Path

from radixspec.differential.errors import CannotCheck

from .repository import NAMES

MAX_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# In a target's server: the new name, by `name` or `Class.name`. It is filled before the adapter is imported.
declared: dict[str, str] = {}


def read_names(path: Path) -> dict[str, str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise CannotCheck(f"cannot read {path}: {error}. The format is in docs/pull-requests.md.") from None
    names: dict[str, str] = {}
    for key, value in document.items():
        names |= {f"{key}.{old}": new for old, new in value.items()} if isinstance(value, dict) else {key: value}
    for old, new in names.items():
        if not (isinstance(new, str) and all(map(_NAME.fullmatch, [*old.split(".", 1), new]))):
            raise CannotCheck(f'{path} has {old!a} = {new!a}. Write `old = "new"` or `Class.old = "new"`.')
    return names


def advice(old: str, guess: str | None) -> str:
    return f'If it was renamed, add this line to {NAMES} in your repository:\n    {old} = "{guess or "NEW_NAME"}"'

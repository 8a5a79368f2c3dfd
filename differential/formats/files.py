"""Reading and writing the JSON files that users keep."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from radixspec.differential.errors import CannotCheck

MAX_BYTES = 16 << 20
T = TypeVar("T")


def read_versioned(path: Path, kind: type[T], what: str, newest: int) -> T:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise CannotCheck(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a {what}. Split it.")
        document = json.loads(data, object_pairs_hook=_without_repeats)
        version = document.get("format") if isinstance(document, dict) else None
        if isinstance(version, int) and version > newest:
            raise CannotCheck(f"{path} has format {version}, and this radixspec reads up to {newest}. Upgrade it.")
        return msgspec.convert(document, kind)
    except OSError as error:
        raise CannotCheck(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CannotCheck(f"{path} is not a valid {what}: {error}. The format is in docs/cases.md.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field `{max(names, key=names.count)}` is given twice")
    return fields


def write_whole(path: Path, text: str) -> None:
    """A reader, or an interrupt, sees the old file or the new one."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_text(text, encoding="utf-8")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.part")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise CannotCheck(f"cannot write {path}: {error.strerror}. Choose another place for it.") from None

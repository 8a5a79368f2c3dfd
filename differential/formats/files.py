"""Reading and writing the JSON files that users keep."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar
from uuid import uuid4

import msgspec

from radixspec.differential.errors import CannotCheck, CannotWrite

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


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"the field `{repeated(name for name, _ in pairs)}` is given twice")
    return fields


def read_text_only(path: Path, kind: type[T], what: str, newest: int) -> T:
    """For what is sent on to a target: JSON can spell half a surrogate pair, which no encoding carries."""
    value = read_versioned(path, kind, what, newest)
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise CannotCheck(f"{path} is not a valid {what}: {error.object!a} has a lone surrogate.") from None
    return value


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(msgspec.to_builtins(value), sort_keys=True).encode()).hexdigest()[:16]


def files_under(folder: Path) -> Iterator[Path]:
    """At any depth and behind links, in a fixed order, without Python's caches."""

    def refuse(error: OSError) -> NoReturn:
        raise CannotCheck(f"cannot read the folder {error.filename}: {error.strerror}. Check the path.")

    visited = {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        inner = {Path(parent, name).resolve(): name for name in sorted(folders) if name != "__pycache__"}
        folders[:] = [name for real, name in inner.items() if real not in visited]
        visited.update(inner)
        yield from (Path(parent, name) for name in sorted(names))


def write_whole(path: Path, text: str) -> None:
    """A reader, or an interrupt, sees the old file or the new one."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_text(text, encoding="utf-8")
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}.part")  # another run may be writing the same file
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CannotWrite(f"cannot write {path}: {error.strerror}. Choose another place for it.") from None

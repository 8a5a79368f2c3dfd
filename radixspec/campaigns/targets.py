"""From a command's options to a running target, and to what the report says about it."""

import json
import os
import sysconfig
from contextlib import AbstractContextManager
from pathlib import Path

from radixspec.differential.errors import CannotCheck
from radixspec.differential.formats import repository
from radixspec.differential.formats.files import digest_of
from radixspec.differential.formats.known import FORMAT, KnownFile, load_known, read_known
from radixspec.differential.formats.names import read_names
from radixspec.differential.runner.messages import Backend, Crate, Setup
from radixspec.differential.runner.sources import Source, locate
from radixspec.differential.runner.target import Runner, Target, started
from radixspec.differential.runner.trees import content_digest, own_digest
from radixspec.options import Options
from radixspec.reports.report import Report

from .acceptance import Acceptance


def head_of(options: Options) -> Source:
    return locate(options.sglang, options.python)


def base_of(options: Options, head: Source) -> Source:
    return locate(options.base, options.python, beside=head)


def kept(source: Source, name: Path) -> Path | None:
    """A file or folder in the source's own .radixspec/, so that base and head each go by theirs."""
    return source.repository / name if source.repository and os.path.lexists(source.repository / name) else None


def _snapshots_given(options: Options) -> list[Path]:
    """An accepted.json stays one when it is named with --known, where its entries would cover far more."""
    return [path for path in options.known if read_known(path).recorded_by]


def acceptance_of(options: Options, source: Source) -> Acceptance:
    paths = {path.resolve() for path in (kept(source, repository.ACCEPTED), *_snapshots_given(options)) if path}
    if len(paths) > 1:
        raise CannotCheck(f"{' and '.join(map(str, sorted(paths)))} both hold accepted findings. Keep one.")
    file = read_known(min(paths)) if paths else KnownFile(FORMAT)
    if entry := next((each for each in file.entries if each.kind != "spec"), None):
        raise CannotCheck(
            f"{min(paths)} accepts the {entry.kind} finding `{entry.id}`, and only spec findings can be accepted. "
            "Remove the entry, and fix the change."
        )
    return Acceptance(
        file, options.accept_again, min(paths, default=Path()).parent, bool(kept(source, repository.RULES))
    )


def _known(options: Options, source: Source) -> KnownFile:
    known = load_known(*(path for path in options.known if path not in _snapshots_given(options)))
    accepted = acceptance_of(options, source).file
    if shared := known.ids & accepted.ids:
        raise CannotCheck(f"among the known-findings files the id `{min(shared)}` is used twice. Rename one.")
    # An id under `mended` may be one that a later radixspec no longer bundles.
    if unknown := set(options.strike) - known.ids - set(accepted.mended):
        raise CannotCheck(f"no known finding has the id `{min(unknown)}`. `radixspec check --verbose` lists them.")
    return known.without({*options.strike, *accepted.mended})


def start(
    options: Options, source: Source, traced: tuple[str, ...] = (), is_base: bool = False
) -> AbstractContextManager[Target]:
    paths = source.folder, kept(source, repository.OVERRIDE), kept(source, repository.RULES)
    folder, override, rules = (str(path) if path else None for path in paths)
    names = read_names(path) if (path := kept(source, repository.NAMES)) else {}
    crate = None if is_base else _crate(options)
    scope = options.cores, options.device, options.tiers, options.jobs
    known = _known(options, source)
    setup = Setup(
        folder, *scope, known, str(source.python), override, crate, traced, source.commit,
        drivers=options.drivers, names=names, rules=rules, tells_all_points=bool(options.base),
        backend=_backend(options),
    )  # fmt: skip
    return started(setup)


def _backend(options: Options) -> Backend | None:
    name = options.storage_backend
    return Backend(name, json.loads(options.storage_config or "{}")) if name else None


def _crate(options: Options) -> Crate | None:
    if not options.rust_crate:
        return None
    if "rust" not in options.cores:
        raise CannotCheck("--rust-crate gives the Rust core, which --cores leaves out. Drop one of the two.")
    if not (options.rust_crate / "Cargo.toml").is_file():
        raise CannotCheck(f"{options.rust_crate} has no Cargo.toml. Give --rust-crate the folder of a crate.")
    return Crate(str(options.rust_crate.resolve()), str(Path(sysconfig.get_path("scripts"), "maturin")))


def _inherited_variables() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith("SGLANG_")}


def describe_run(report: Report, target: Runner, base: Runner | None = None) -> None:
    setup, about = target.setup, target.about
    report.cores, report.tiers, report.device = setup.cores, setup.tiers, setup.device
    report.drivers = setup.drivers
    report.torch, report.rust_binary, report.environment = about.torch, about.rust_binary, list(_inherited_variables())
    report.trees["head"] = about.tree
    try:
        report.trees |= {"base": base.about.tree} if base else {}
    except CannotCheck as error:
        raise CannotCheck(f"in the base: {error}") from None
    if setup.override:
        report.notes.append(f"{setup.override} changes how SGLang is driven")
    if setup.rules:
        report.notes.append(f"{setup.rules} replaces rules of the spec")
    if "spec" not in about.kinds and report.command != "diff":
        report.notes.append("this SGLang is older than the spec, so it is judged by contracts, parity and proofs alone")


def identify_run(report: Report, target: Runner, sources: dict[str, Source]) -> None:
    """By content, since a version or a commit says nothing of an edit, and a path differs between machines."""
    known = [(entry.id, entry.kind, entry.check) for entry in target.setup.known.entries]
    report.run |= {
        "commands": report.command,
        "numbers of shards": str(report.shard.of),
        "versions of radixspec": own_digest(),
        "cores": ",".join(report.cores),
        "tiers": ",".join(report.tiers),
        "drivers": ",".join(report.drivers),
        "devices": report.device,
        "storage backends": digest_of(target.setup.backend),
        "Rust binaries": (report.rust_binary or "").rpartition(" ")[2],
        "SGLANG_ variables": digest_of(_inherited_variables()),
        "known findings": digest_of(known),
    }
    for side, source in sources.items():
        package = Path(report.trees[side].folder)
        folders = [package, *([source.repository / repository.FOLDER] if source.repository else [])]
        own = {str(folder): content_digest(folder) for folder in folders}
        report.digests |= own
        report.run[f"{side} trees"] = digest_of(list(own.values()))

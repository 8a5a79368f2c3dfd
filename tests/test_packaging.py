"""A wheel adds one name to an environment, brings no SGLang or torch, and runs from any folder."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
LIBRARIES = ("models", "invariants", "differential")


def test_wheel_from_a_clone_without_symbolic_links(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "out", "*.egg-info"))
    # As git leaves them where it makes no symbolic links.
    for link in filter(Path.is_symlink, list((source / "radixspec").iterdir())):
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))
    in_place = subprocess.run([sys.executable, "-m", "radixspec", "check"], cwd=source, capture_output=True, text=True)
    assert (in_place.returncode, "symbolic links" in in_place.stderr) == (2, True)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)

    assert {path.name.split("-")[0] for path in site.iterdir()} == {"radixspec"}
    sources = {path.relative_to(ROOT) for name in LIBRARIES for path in (ROOT / name).rglob("*.*")}
    assert [path for path in sources if path.suffix != ".pyc" and not (site / "radixspec" / path).exists()] == []
    needs = [
        line for line in next(site.glob("*/METADATA")).read_text().splitlines() if line.startswith("Requires-Dist")
    ]
    assert needs
    assert not [line for line in needs if "sglang" in line or "torch" in line]

    case = site / "radixspec" / "differential" / "cases" / "state-cost-tie.json"
    where = "import radixspec.cli as cli; print(cli.__file__, flush=True); raise SystemExit(cli.main())"
    done = subprocess.run(
        [sys.executable, "-c", where, "replay", case],
        cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True, check=True,
    )  # fmt: skip
    assert done.stdout.startswith(str(site))
    assert "KNOWN parity" in done.stdout

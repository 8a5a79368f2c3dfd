"""JUnit, Markdown and the page of a finding, from a case whose names are hostile."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from scratch import Edit, report_of, scratch_sglang

from radixspec.differential.formats.case import make_case, save_case
from radixspec.differential.formats.config import Config
from radixspec.differential.formats.operations import Admit, Evict, Finish, Key, Prompt

HOSTILE = "```</code><script>document.title='x'</script>\x1b&"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    only_salted = "if len(node.key.cache_salt or '') > 9:\n    return -node.last_access_time"
    faulty = scratch_sglang(folder, Edit("mem_cache/evict_policy.py", "LRUStrategy.get_priority", "", only_salted))
    served = [op for n in "12" for op in (Admit((Prompt(n, Key((int(n),), salt=HOSTILE)),)), Finish(n))]
    save_case(make_case(Config(), *served, Evict(full=1)), folder / "cases" / "order.json")
    files = ("--junit", "junit.xml", "--markdown", "summary.md", "--cases", "cases", "--out", "out")
    report_of(
        "check",
        "--sglang",
        faulty,
        "--tiers",
        "device",
        "--drivers",
        "directed",
        "--shard",
        "1/256",
        *files,
        cwd=folder,
        status=1,
    )
    return folder


def test_junit_has_the_failure_and_its_story(folder):
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    (failure,) = suite.findall("*/failure")
    assert suite.get("failures") == "1"
    assert int(suite.get("tests")) == len(suite.findall("testcase"))
    assert "<script>" in failure.text
    assert "<- here" in failure.text


def test_markdown_keeps_the_story_in_its_fence(folder):
    text = (folder / "summary.md").read_text()
    outside = re.sub(r"^(`{3,})\n.*?\n\1$", "", text, flags=re.DOTALL | re.MULTILINE)
    assert "<script>" in text
    assert "<script>" not in outside
    assert text.startswith("## radixspec check: fail")


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium")
def test_page_steps_through_the_case_in_a_browser(folder):
    (page,) = (folder / "out").glob("*.html")

    def shown(fragment):
        command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
        dom = subprocess.run([*command, page.as_uri() + fragment], capture_output=True, text=True, check=True).stdout
        assert "<title>x</title>" not in dom
        (section,) = re.findall(r'<section data-step="step-\d+">.*?</section>', dom, flags=re.DOTALL)
        return section

    last, first = shown(""), shown("#step-1")
    assert re.findall("<h3>(.*?)</h3>", last) == ["spec", "python", "rust"]
    assert "node differs" in last
    assert "After step 1" in first
    assert "node differs" not in first
    assert not re.search(r'(src|href)="[^#]', page.read_text())

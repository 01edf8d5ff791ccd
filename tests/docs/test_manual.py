"""The manual's Python and its `bellwire` commands. Those of curl and grpcurl are run by their own tests."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

from bellwire_server.cli import main
from helpers import command

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))


def blocks_of(page):
    return [
        (kind, textwrap.dedent(block))
        for kind, block in re.findall(r"```(\w+)\n(.*?) *```", page.read_text(), re.DOTALL)
    ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```python|\nbellwire ", page.read_text())],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, ran = {}, 0
    for kind, block in blocks_of(page):
        if kind == "python":
            exec(block.replace("127.0.0.1:50057", server.address), names)
            ran += 1
        elif kind == "toml":
            Path(block.split()[1]).write_text(block)
        for line in re.findall("^bellwire (.*)", block, re.MULTILINE) if kind == "sh" else ():
            words, ran = shlex.split(line.partition(" > ")[0], comments=True), ran + 1
            if words[0] == "serve":
                main.commands["serve"].make_context("serve", words[1:])
            else:
                result = command(*words, env={"BELLWIRE_SERVER": server.address})
                assert result.exit_code == 0, (line, result.output)
    assert ran


def test_links_lead_to_files_and_headings_that_exist():
    for page in (*PAGES, ROOT / "CONTRIBUTING.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
                ], page.name

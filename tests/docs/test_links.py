"""Whatever the manual points to exists, and so does every page that the code points to."""

import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def links(page):
    """Yield the file and the anchor of each link that stays in the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`([\w/]+/\w+\.py|(?:prebuild|cache_server|ci|tests)/[\w/.-]*)`", prose(page))
    yet_to_come = re.compile("NAME")
    missing = [path for path in named if not (ROOT / path).exists() and not (ROOT / "prebuild" / path).exists()]
    assert [path for path in missing if not yet_to_come.search(path)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    assert set(PAGES[1:]) - {file for file, _ in links(index)} == {index}
    assert index in {file for file, _ in links(ROOT / "README.md")}


def test_the_pages_that_the_code_names_exist():
    sources = [
        file for folder in ("prebuild", "cache_server", "ci", "tests") for file in ROOT.glob(f"{folder}/**/*.py")
    ]
    sources += [file for file in (*ROOT.glob("ci/*"), *ROOT.glob("deploy/*")) if file.is_file()]
    named = {path for file in sources for path in re.findall(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_names_that_the_scripts_import_exist():
    """No linter reads the Python inside a shell script."""
    scripts = [file.read_text(encoding="utf-8") for file in ROOT.glob("ci/*") if file.is_file()]
    imports = [found for script in scripts for found in re.findall(r"from (dsprebuild[\w.]*) import (\w+)", script)]
    assert imports
    assert [name for module, name in imports if not hasattr(import_module(module), name)] == []

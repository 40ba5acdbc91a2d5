"""The manual's links lead somewhere, and its commands name this release."""

import re

import pytest

from agent import __version__
from hack.paths import REPO

README = REPO / "README.md"
PAGES = [README, *sorted(REPO.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_links_every_page():
    linked = {REPO / link.partition("#")[0] for link in links(README)}
    assert set(PAGES) - linked == {README}


def test_the_files_that_commands_and_the_chart_name_exist():
    chart = REPO / "daemonset/chart"
    files = [*PAGES, chart / "values.yaml", chart / "templates/NOTES.txt"]
    text = "\n".join(file.read_text() for file in files)
    named = set(re.findall(r"\b(?:daemonset|docs|tests)/[\w/.-]+\.(?:yaml|md|py)\b", text))
    assert "daemonset/examples/volume-basic.yaml" in named
    assert {name for name in named if not (REPO / name).exists()} == set()


def test_the_image_is_built_with_the_tag_that_the_chart_pulls():
    tags = {tag for page in PAGES for tag in re.findall(r"\$IMAGE:(\S+)", page.read_text())}
    assert tags == {__version__}

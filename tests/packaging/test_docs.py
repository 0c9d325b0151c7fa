"""The manual's links, manifests and use of the glossary."""

import re

import pytest

from rankwise_cli.manifests.files import read_job
from tests.support.jobs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
# The others are for contributors, are generated, or are the glossary itself.
USER_PAGES = [
    page
    for page in PAGES
    if page.name not in ("CONTRIBUTING.md", "architecture.md", "reference.md", "glossary.md")
]
# The words that a reader would not know, or would take in Kubernetes' sense.
TERMS = ("agent", "coordinator", "probe", "node", "machine", "attempt", "standby", "verdict")


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return [re.sub(r"[^\w-]", "", heading.replace(" ", "-")) for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_manifests_are_valid(page, tmp_path):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target), f"{path}#{anchor}"
    for block in re.findall(r"```yaml\n(apiVersion: rankwise.*?)```", text, re.S):
        (tmp_path / "job.yaml").write_text(block)
        assert read_job(str(tmp_path / "job.yaml")).spec.has_image


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_a_page_links_to_the_glossary_for_each_term_that_it_uses(page):
    text = page.read_text()
    prose = re.sub(r"```.*?```|`[^`]*`|\[[^\]]*\]\([^)]*\)|^#[^\n]*", "", text, flags=re.S | re.M)
    used = [term for term in TERMS if re.search(rf"(?<![\w-]){term}s?(?![\w-])", prose)]
    assert [term for term in used if f"glossary.md#{term})" not in text] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [page.relative_to(ROOT) for page in PAGES if page.name != "README.md"]
    assert [path for path in paths if f"]({path})" not in readme] == []

import re

import pytest

from rankwise_cli.manifests import read_job
from tests.support.jobs import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_manifests_are_valid(page, tmp_path):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", it.replace(" ", "-")) for it in headings]
    for block in re.findall(r"```yaml\n(apiVersion: rankwise.*?)```", text, re.S):
        (tmp_path / "job.yaml").write_text(block)
        assert read_job(str(tmp_path / "job.yaml")).spec.has_image

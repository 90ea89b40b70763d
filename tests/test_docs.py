"""The recipes in the manual and in the repository stay valid."""

import re

import pytest

from support.project import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}-{index}": block
    for page in PAGES
    for index, block in enumerate(re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL))
}
FILES = {path.name: path.read_text() for path in sorted((ROOT / "recipes").glob("*.toml"))}


@pytest.mark.parametrize("name", BLOCKS | FILES)
def test_recipe_is_valid(project, name):
    project.recipe((BLOCKS | FILES)[name])
    # Targets are looked up once the whole recipe is checked, and before any source is read.
    assert "unknown target `absent`" in project.run("recipe.toml", "absent", status=2).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
        target = page.parent / path
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

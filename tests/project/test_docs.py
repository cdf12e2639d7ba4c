"""Every page's Python code runs as it stands, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")])


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def with_its_needs(page):
    needs_more = re.search(r"torch_geometric|tkernels.pyg|init_device_mesh", code_of(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.ecosystem] if needs_more else [])


@pytest.mark.parametrize("page", [with_its_needs(page) for page in PAGES if code_of(page)])
def test_the_code_runs(page, tmp_path, monkeypatch, own_ops, torchrun, device, kernels):
    script = tmp_path / "example.py"
    script.write_text(code_of(page))
    monkeypatch.chdir(tmp_path)
    if "WORLD_SIZE" in code_of(page):
        torchrun(script)
    else:
        for name, function in runpy.run_path(str(script)).items():
            if name.startswith("test_"):
                function(device, kernels)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if page.name != "README.md" and f"{page.name})" not in readme] == []


@pytest.mark.ecosystem
def test_the_api_reference_is_what_the_docstrings_give():
    builder = runpy.run_path(str(ROOT / "docs" / "build_api.py"))
    assert builder["PAGE"].read_text() == builder["reference"](), "run `make docs`"

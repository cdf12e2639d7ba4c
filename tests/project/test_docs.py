"""Every Python block of the manual runs by itself, and every link leads somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*/*.md")])


def python_blocks():
    """A test case for each Python block of each page. Those that need PyG or several ranks are marked `ecosystem`."""
    cases = []
    for page in PAGES:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        for number, code in enumerate(blocks, start=1):
            needs_more = re.search(r"torch_geometric|tkernels.pyg|init_device_mesh", code)
            marks = [pytest.mark.ecosystem] if needs_more else []
            cases.append(pytest.param(code, id=f"{page.name}-{number}", marks=marks))
    return cases


@pytest.mark.parametrize("code", python_blocks())
def test_each_block_runs_alone(code, tmp_path, monkeypatch, own_ops, torchrun, device, kernels):
    """A block runs as a script in a fresh namespace, so it must have its own imports and data."""
    script = tmp_path / "example.py"  # Triton reads a kernel's source from its file.
    script.write_text(code)
    monkeypatch.chdir(tmp_path)
    if "WORLD_SIZE" in code:
        torchrun(script)
        return

    namespace = runpy.run_path(str(script), run_name="__main__")
    for name, function in namespace.items():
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

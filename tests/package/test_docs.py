"""The programs and the links in the docs."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from support import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])
GUIDE = (ROOT / "docs/guide.md").read_text()
FIRST_SECTION, *LATER_SECTIONS = GUIDE.split("\n## ")[1:]


def programs(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run(program):
    assert "assert" in program
    subprocess.run([sys.executable, "-c", program], check=True, timeout=250)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The names that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ["api.md", "capacity.md", "moe.md", "precision.md"])
def test_the_example_of_a_page_runs(page):
    run(programs((ROOT / "docs" / page).read_text())[0])


@pytest.mark.long
def test_the_second_example_of_the_api_page_runs():
    run(programs((ROOT / "docs/api.md").read_text())[1])


@pytest.mark.long
def test_the_programs_of_the_page_about_moe_run_one_after_another():
    found = programs((ROOT / "docs/moe.md").read_text())
    assert len(found) > 1
    run("\n".join(found))


def test_the_guide_starts_with_a_layer_that_runs():
    run("\n".join(programs(FIRST_SECTION)))


@pytest.mark.long
def test_the_guide_runs_from_top_to_bottom():
    run("\n".join(programs(GUIDE)))


@pytest.mark.long
def test_each_section_of_the_guide_needs_only_the_first():
    sections = ["\n".join(programs(section)) for section in LATER_SECTIONS]
    assert all("assert" in section for section in sections)
    apart = [f"exec({section!r}, dict(globals()))" for section in sections]
    run("\n".join([*programs(FIRST_SECTION), *apart]))


def test_the_layer_in_the_readme_loses_no_token_in_a_buffer_for_the_even_load():
    draw = np.random.default_rng(0).standard_normal
    w = {"up": draw((64, 4, 6), np.float32), "down": draw((64, 6, 4), np.float32)}
    x, gates = draw((32, 4), np.float32), draw((32, 2), np.float32)
    ids, readme, capacities = np.tile(np.int32([0, 1]), (32, 1)), {}, []

    def watched(w, rows, group_sizes):
        capacities.append(len(rows))
        return experts(w, rows, group_sizes)

    # The README sets a mesh for good. The end of this block puts the old one back.
    with jax.set_mesh(jax.make_mesh((1,), ("unused",))):
        exec(programs((ROOT / "README.md").read_text())[0], readme)
        experts, readme["experts"] = readme["experts"], watched
        out = readme["moe_layer"](w, x, ids, gates)
    assert jax.sharding.get_abstract_mesh().empty

    each = np.asarray(jax.nn.gelu(x @ w["up"][:2])) @ w["down"][:2]
    np.testing.assert_allclose(out, np.einsum("te,eth->th", gates, each), rtol=1e-4, atol=1e-4)
    assert capacities == [ids.size // 8]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_of_a_page_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and anchor not in anchors(target / "README.md" if target.is_dir() else target)
        ):
            broken.append(f"{path}#{anchor}")
    assert not broken

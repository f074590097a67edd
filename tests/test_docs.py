import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_tutorial_runs(tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S))
    code = f"import matplotlib; matplotlib.use('agg')\n{code}"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[0]) > 0.3
    assert {path.name for path in tmp_path.glob("*.png")} == {"umap.png", "markers.png", "panel.png"}


def test_the_demo_prints_its_rand_index(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "workflows/demo.py", tmp_path], capture_output=True, text=True)
    assert float(re.search(r"Rand index ([\d.]+)", done.stdout)[1]) > 0.8, done.stderr


def test_the_api_reference_is_current():
    page = runpy.run_path(ROOT / "docs/build_api.py")["page"]()
    assert (ROOT / "docs/api.md").read_text() == page, "Run: python docs/build_api.py"


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("[!.]*/*.md")], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]

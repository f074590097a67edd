import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from support import counts, logged

ROOT = Path(__file__).parents[1]


def test_the_tutorial_runs(tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S))
    code = f"import matplotlib; matplotlib.use('agg')\n{code}"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[0]) > 0.3
    assert {path.name for path in tmp_path.glob("*.png")} == {"umap.png", "markers.png", "panel.png"}


def test_the_examples_of_a_new_transform_and_step_need_only_their_own_files(tmp_path):
    being_written = shutil.ignore_patterns("*.tmp.*", "*.pyc.*")  # by any other process
    shutil.copytree(ROOT / "scdimred", tmp_path / "scdimred", ignore=being_written)
    for path, code in re.findall(r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S):
        (file := tmp_path / path).write_text(code)
        steps = re.findall(r"@step.*\ndef (\w+)", code)
        module, names = (file.stem, steps) if steps else ("", [file.stem])
        with file.with_name("__init__.py").open("a") as index:
            index.write(f"from .{module} import {', '.join(names)}\n__all__ += {names}\n")
    ad.AnnData(counts()).write_h5ad(tmp_path / "in.h5ad")
    steps = ["gene_maximum", {"normalize_total": {"target_sum": 1e4}}, "log1p", "center_cells", {"pca": {"n_comps": 3}}]
    (tmp_path / "run.yaml").write_text(json.dumps({"input": "in.h5ad", "output": "out", "steps": steps}))
    for command in ("run run.yaml", "convert out/result.zarr saved.h5ad"):
        words, copy = [sys.executable, "-m", "scdimred", *command.split()], os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(words, cwd=tmp_path, env=copy, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    saved, expected = ad.read_h5ad(tmp_path / "saved.h5ad"), logged(counts())
    expected -= expected.mean(axis=1, keepdims=True)
    np.testing.assert_array_equal(saved.var["maximum"], counts().max(axis=0))
    np.testing.assert_allclose(saved.X, expected, atol=1e-4)
    variances = np.linalg.eigvalsh(np.cov(expected.T))[::-1]
    np.testing.assert_allclose(saved.uns["pca"]["variance"], variances[:3], rtol=1e-3)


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

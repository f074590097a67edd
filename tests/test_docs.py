import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from support import blood, counts, logged

import scdimred as sd

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("[!.]*/*.md"), *ROOT.glob("docs/*/*.md")]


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


@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_the_first_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blood.study().write_h5ad("atlas.h5ad")
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1], names := {})
    assert sd.metrics.adjusted_rand_index(names["adata"].obs["cell_type"], names["adata"].obs["leiden"]) > 0.99


def test_the_demo_prints_its_rand_index_and_little_else(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "workflows/demo.py", tmp_path], capture_output=True, text=True)
    assert float(re.search(r"Rand index ([\d.]+)", done.stdout)[1]) > 0.8, done.stderr
    assert len((done.stdout + done.stderr).splitlines()) <= 8


def test_every_public_name_is_on_a_page_of_the_api_reference():
    listed = []
    for page in ROOT.glob("docs/api/*.md"):
        listed += re.findall(r"^\.\. [\w:]+:: (\S+)", page.read_text(), re.M)
        listed += [f"scdimred.{page.stem}.{name}" for name in re.findall(r"^   (\w+)$", page.read_text(), re.M)]
    listed = [attrgetter(name.removeprefix("scdimred."))(sd) for name in listed]
    public = {name: getattr(sd, name) for name in sd.__all__}
    for space in [name for name, each in public.items() if inspect.ismodule(each)]:
        module = public.pop(space)
        public |= {f"{space}.{name}": getattr(module, name) for name in module.__all__}
    assert not [name for name, each in public.items() if each not in listed or not each.__doc__]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target

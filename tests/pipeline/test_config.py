"""A config means what it looks like, and what is wrong with it is named before any data is read."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import scdimred as sd
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.config.overrides import parse_override
from scdimred.pipeline.config.requirements import check_order
from scdimred.pipeline.config.schema import schema
from scdimred.pipeline.config.yaml_loader import read_yaml

CONFIGS = Path(__file__).parents[2] / "configs"
HEAD = "input: cells.h5ad\noutput: out\n"
CLEAN = HEAD + "labels: cell_type\nsteps:\n  - normalize_total: {target_sum: 1e4}\n  - pca:\n      scale: true\n"


@pytest.fixture
def load(tmp_path):
    def loaded(text, *sets):
        (path := tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        config = load_config(path, map(parse_override, sets))
        check_order(config)
        return config

    return loaded


def arguments(config):
    return {step.name: step.arguments for step in config.steps}


def test_yaml_changes_no_setting(load):
    config = load(
        HEAD + "compute: {walltime: 12:00:00, account: 0123}\nsteps:\n- normalize_total: {target_sum: 1e4}\n"
        "- subset: {genes: [NO, on, 0012, 2020-01-01]}\n- highly_variable_genes: {n_top_genes: 2e3, subset: yes}"
    )
    assert config.compute.batch().minutes == 12 * 60
    assert config.compute.account == "0123"
    assert arguments(config)["normalize_total"] == {"target_sum": 10_000}
    assert arguments(config)["subset"] == {"genes": ["NO", "on", "0012", "2020-01-01"]}
    assert repr(arguments(config)["highly_variable_genes"]) == "{'n_top_genes': 2000, 'subset': True}"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "# My run\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("labels", "Labels").replace("pca", "PCA").replace("scale: true", "Scale: TRUE"),
        CLEAN.replace("- pca", "- sd.pp.pca").replace("1e4", "10_000"),
        CLEAN.replace("1e4", "'1e4'").replace("true", "'True'"),
    ],
)
def test_a_config_as_people_save_it(load, text):
    assert load(text) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labels: a\nlabels: b", "line 4: 'labels' is given twice"),
        ("labels: a\nLabels: b", "'labels' is given twice"),
        ("lables: a", "Did you mean 'labels'"),
        ("compute: {worker: 2}", "Did you mean 'workers'"),
        ("compute: {memory: lots}", "not a usable size"),
        ("compute:\n\tworkers: 2", "line 4"),
        ("steps: [normalise_total]", "Did you mean 'normalize_total'"),
        ("steps: [{pca: {ncomps: 5}}]", "Did you mean 'n_comps'"),
        ("steps: [{pca: {n_comps: many}}]", "pca.n_comps must be a whole number or a number or null"),
        ("steps: [{pca: {n_comps: true}}]", "pca.n_comps must be a whole number"),
        ("steps: [{pca: {scale: 2}}]", "pca.scale must be true or false, not 2"),
        ("steps: [{neighbors: {n_neighbors: 2.5}}]", "must be a whole number"),
        ("steps: [{name_clusters: {markers: {B: [CD19, 1.10]}}}]", r"markers.B.1 must be text, not 1.1. Put it in quo"),
        ("steps: [{leiden: {restrict_to: [leiden]}}]", "restrict_to must be a list of 2 or null"),
        ("obs: ''", "obs must be a path or null"),
        ("compute: {cluster: cloud}", "compute.cluster must be 'threads' or 'local'"),
        ("steps: [{leiden: {resolution: 0,5}}]", "decimal point"),
        ("steps:\n- leiden:\n    resolution: 0,5", "decimal point"),
        ("steps:\n- pca:\n  n_comps: 5", "indent its arguments"),
        ("steps: [{rank_genes_groups: {groupby: a, method: wilcoxen}}]", "Did you mean 'wilcoxon'"),
        ("steps: [{subset: {obs: {n_genes: {maximum: 5}}}}]", "rule='maximum'"),
        ("steps: [{pca: {copy: true}}]", "work in place"),
        ("steps: [kmeans]", "needs a value for 'n_clusters'"),
        ("steps: [rank_features]", "needs a value for 'labels'"),
        ("steps: [log1p, normalize_total]", "Move it before log1p"),
        ("steps: [log1p, log1p]", "Keep one"),
        ("steps: [defaults, log1p]", "Keep one"),
        ("steps: [{defaults: {scale: {}}}]", "not among the default steps"),
        ("labels: leiden", "would overwrite the labels"),
        ("labels: a\nbatch: a", "labels would shape the clusters"),
        ("labels: !!python/name:os.getcwd", "constructor"),
        ("sweep: {output: [a, b]}", "cannot vary"),
        ("sweep: {pca.n_comps: [5, 5]}", "each once"),
        ("sweep: {pca.n_comp: [5, 6]}", "Did you mean 'n_comps'"),
    ],
)
def test_what_is_wrong_is_named(load, text, message):
    with pytest.raises(sd.InputError, match=message):
        load(HEAD + text)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("leiden: {restrict_to: [kmeans, [0, b]]}", {"restrict_to": ("kmeans", ["0", "b"])}),
        ("leiden: {resolution: [1, '0.5']}", {"resolution": [1.0, 0.5]}),
        ("leiden: {resolution: 1, key_added: 7}", {"resolution": 1.0, "key_added": "7"}),
        ("name_clusters: {names: {0: 12}, markers: {B: CD19}}", {"names": {0: "12"}, "markers": {"B": ["CD19"]}}),
        ("pca: {n_comps: 0.5, max_value: None}", {"n_comps": 0.5, "max_value": None}),
        ("pca: {n_comps: '30', max_value: '.inf'}", {"n_comps": 30, "max_value": float("inf")}),
    ],
)
def test_values_take_the_types_of_the_signature(load, step, expected):
    assert repr(load(f"{HEAD}steps:\n- {step}").steps[0].arguments) == repr(expected)


def test_paths_start_from_the_config_and_those_typed_from_the_working_folder(load, tmp_path):
    config = load(HEAD + "obs: labels.csv\nsteps: [{write: x.h5ad}]", "output=elsewhere")
    assert (config.input, config.reading["obs"]) == (tmp_path / "cells.h5ad", tmp_path / "labels.csv")
    assert arguments(config)["write"]["path"] == tmp_path / "x.h5ad"
    assert config.output == Path.cwd() / "elsewhere"


@pytest.mark.parametrize("key", ["pca.n_comps", "steps.pca.n_comps", "steps.1.n_comps", "steps.1.pca.n_comps"])
def test_set_reaches_any_value(load, key):
    config = load(CLEAN, f"{key}=7", "compute.walltime=12:00:00", "labels=a #1: b")
    assert arguments(config)["pca"] == {"scale": True, "n_comps": 7}
    assert (config.compute.walltime, config.labels) == ("12:00:00", "a #1: b")


def test_set_changes_and_drops_default_steps(load):
    changed = arguments(load(HEAD, "leiden.key_added=mine", "umap=false"))
    assert "umap" not in changed
    assert changed["rank_genes_groups"]["groupby"] == "mine"


def test_labels_and_donors_reach_supervised_steps_only(load):
    config = load(HEAD + "labels: t\ndonor: d\nseed: 7\nsteps: [defaults, cross_validate]")
    assert arguments(config)["cross_validate"] == {"labels": "t", "groups": "d", "random_state": 7}
    assert arguments(config)["leiden"]["random_state"] == 7
    assert not {"'t'", "'d'"} & {repr(value) for step in config.steps[:-1] for value in step.arguments.values()}


def test_the_published_schema_is_current():
    assert json.loads((CONFIGS / "schema.json").read_text()) == schema(), "Run: scdimred schema > configs/schema.json"


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_example_configs_pass_the_checks_and_the_schema(path):
    check_order(load_config(path))
    jsonschema.validate(read_yaml(path), schema())


@pytest.mark.parametrize("steps", [["pcaa"], [{"pca": {"ncomps": 5}}], [{"pca": {"n_comps": "many"}}]])
def test_the_schema_refuses_slips(steps):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"steps": steps}, schema())


def test_help_imports_nothing_heavy():
    shown = subprocess.run([sys.executable, "-X", "importtime", "-m", "scdimred", "-h"], capture_output=True, text=True)
    assert "verify" in shown.stdout
    assert not {"numba", "anndata", "numpy"} & set(shown.stderr.split())

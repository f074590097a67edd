"""Any mixture of our calls, scanpy's and anndata's gives the true answer or a refusal, or says that it guessed.

SCDIMRED_SEQUENCES sets how many random sequences are drawn.
"""

import os
import tempfile
from itertools import cycle
from pathlib import Path

import pytest
from hypothesis import HealthCheck, event, given, seed, settings
from hypothesis import strategies as st
from support.true_state import TrueState

pytestmark = pytest.mark.filterwarnings("ignore")

FORMS = ("lazy", "sparse", "dense")
QUESTIONS = ("markers", "gene_scores", "sums", "quality", "pca")


def move(name, *choices):
    return st.tuples(st.just(name), *map(st.sampled_from, choices))


BY, LAYERS = ("sd", "sc"), ("counts", "kept")
MOVES = st.one_of(
    move("normalize", BY, (1e4, None, 1)),
    move("log", BY, (None, 2)),
    move("log", BY, (None, 10), LAYERS),
    move("scale", BY, (True, False), (None, 2)),
    *(move(name, BY) for name in ("regress", "filter_cells", "filter_genes", "keep_variable_genes")),
    *(move(name, LAYERS) for name in ("keep_layer", "assign_layer")),
    *(move(name) for name in ("set_raw", "back_to_raw", "restore_counts", "load")),
    move("slice", (0, 1), range(4)),
    move("concat", (None, "first")),
    move("save_and_open", ("sd", "anndata"), ("sd", "anndata")),
)
# Most sessions begin in one of these ways, and moves drawn at random seldom get as far.
OPENINGS = st.lists(st.sampled_from(BY), min_size=2, max_size=2).flatmap(
    lambda by: st.sampled_from(
        [
            [],
            [("normalize", by[0], 1e4), ("log", by[1], None)],
            [("keep_layer", "counts"), ("normalize", by[0], None), ("log", by[1], None), ("set_raw",)],
            [("set_raw",), ("normalize", by[0], 1e4), ("log", by[1], 2), ("keep_layer", "kept")],
        ]
    )
)


@seed(0)
@settings(
    max_examples=int(os.environ.get("SCDIMRED_SEQUENCES", 60)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.sampled_from(FORMS), st.sampled_from([False] * 3 + [True]), OPENINGS, st.lists(MOVES, min_size=8, max_size=14)
)
def test_any_sequence_gives_the_truth_or_a_refusal(form, fractional, opening, moves):
    with tempfile.TemporaryDirectory() as folder:
        state = TrueState(Path(folder), form, len(moves), fractional)
        for name, *arguments in opening + moves:
            getattr(state, name)(*arguments)
        for question in QUESTIONS:
            event(question, str(getattr(state, question)()))


TUTORIALS = {
    "clustering": [("keep_layer", "counts"), ("normalize", None), ("log", None), ("slice", 0, 1)],
    "pbmc3k": [
        *(("filter_cells",), ("filter_genes",), ("normalize", 1e4), ("log", None), ("set_raw",)),
        *(("keep_variable_genes",), ("regress",), ("scale", True, 10), ("save_and_open", "anndata", "anndata")),
    ],
    "pbmc3k, back from raw": [("normalize", 1e4), ("log", None), ("set_raw",), ("scale", True, 10), ("back_to_raw",)],
    "joined samples": [
        ("concat", None),
        ("filter_cells",),
        ("keep_layer", "counts"),
        ("normalize", None),
        ("log", None),
    ],
}


@pytest.mark.parametrize("libraries", [("sd",), ("sc",), ("sd", "sc"), ("sc", "sd")], ids="-".join)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tutorial", TUTORIALS)
def test_the_sequences_of_scanpys_tutorials_are_never_refused(tutorial, form, libraries, tmp_path):
    state, turns = TrueState(tmp_path, form), cycle(libraries)
    for name, *arguments in TUTORIALS[tutorial]:
        is_step = name in (
            "normalize",
            "log",
            "scale",
            "regress",
            "filter_cells",
            "filter_genes",
            "keep_variable_genes",
        )
        getattr(state, name)(*[next(turns)] * is_step, *arguments)
    assert state.markers() and state.gene_scores() and state.pca()
    assert "counts" not in state.layers or (state.sums() and state.quality())

"""The format of checkpoints gives back what it was given, and builds nothing else."""

import json
import zlib

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from scdimred.engine.saving import archive
from scdimred.pipeline.resume.array_files import ArrayFiles
from scdimred.pipeline.resume.frame_kinds import FRAME_KINDS


@pytest.fixture
def again(tmp_path):
    def saved_and_loaded(value):
        kinds = (*ArrayFiles(tmp_path).kinds(), *FRAME_KINDS)
        archive.save(tmp_path / "file", value, kinds)
        return archive.load(tmp_path / "file", kinds)

    return saved_and_loaded


def test_plain_values_keep_their_types(again):
    value = {("totals", np.dtype("f4"), None): [1, 0.1, -np.inf, True, "γδ\0\ud800", b"\xff", range(2, 5), {3}, ()]}
    value |= {
        7: [np.float32(0.1), np.float64(2), np.bool_(True), np.str_("a")],
        "long": [str(n) for n in range(70_000)],
    }
    assert repr(again(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12, dtype=">i2").reshape(3, 4),
        np.asfortranarray(np.arange(12.0).reshape(3, 4)),
        np.empty((0, 3), bool),
        np.array(np.nan),
        np.array(["a", "γδ"]),
        np.array([["a", None], [1.5, "b"]], object),
        np.array(["2020-01-01"], "M8[D]"),
        np.rec.fromarrays([np.array(["a", "b"], object), np.ones(2, "f4")], names=["0", "T/NK"]),
    ],
)
def test_arrays_keep_their_type_and_order(again, array):
    found = again(array)
    np.testing.assert_array_equal(found, array, strict=True)
    assert type(found) is type(array) and found.strides == array.strides and found.flags.writeable


def test_tables_keep_their_types(again):
    columns = {
        "text": pd.array(["a", None, "c"], "string"),
        "default text": ["a", None, "c"],
        "objects": pd.Series(["a", "b", "c"], dtype=object),
        "ordered": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
        "numbered": pd.Categorical([2, 1, 2]),
        "whole": pd.array([2**60 + 1, None, 3], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
        5: np.ones(3, "f4"),
    }
    frame = pd.DataFrame(columns)
    for each in (
        frame,
        frame.set_index("objects"),
        frame.set_index("ordered"),
        frame.set_index(["text", 5]),
        frame[[]],
    ):
        pd.testing.assert_frame_equal(again(each), each, check_exact=True, check_index_type=True)
    pd.testing.assert_series_equal(again(frame["objects"]), frame["objects"])


def test_what_is_shared_stays_shared(again, tmp_path):
    large, small = np.arange(2.0**18), np.arange(3)
    found = again([large, small, {"a": large, "b": small}, large.copy()])
    assert found[0] is found[2]["a"] and found[1] is found[2]["b"] and np.array_equal(found[3], large)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.01 * large.nbytes


def test_any_other_type_is_refused_and_leaves_no_file(again, tmp_path):
    with pytest.raises(TypeError, match="cannot hold"):
        again([np.ones(3), print])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("part", "values"), [("indices", [0, 1, 3]), ("indices", [0, -1, 2]), ("indptr", [0, 9, 2, 3])]
)
def test_a_sparse_matrix_that_points_outside_itself_is_refused(again, part, values):
    matrix = sp.identity(3, format="csr")
    assert (again(matrix) != matrix).nnz == 0
    getattr(matrix, part)[:] = values
    with pytest.raises(OSError, match="damaged"):
        again(matrix)


@pytest.mark.parametrize(
    "node",
    [
        ["os.system", "true"],
        ["array", "|O", [1], 0, 8],
        ["array", "<f8", [2], 0, 8],
        ["array", "<f8", [10**12], 0, 8 * 10**12],
        ["array file", "../notes-8", ["tuple", 1], ["dtype", "<f8"]],
        ["same", 3],
    ],
)
def test_a_file_with_a_sound_checksum_cannot_ask_for_anything_else(tmp_path, node):
    def load(node):
        text = json.dumps(node).encode()
        content = archive.MAGIC + text + len(text).to_bytes(8)
        (tmp_path / "file").write_bytes(content + zlib.crc32(content).to_bytes(4))
        return archive.load(tmp_path / "file", ArrayFiles(tmp_path / "arrays").kinds())

    (tmp_path / "arrays").mkdir()
    (tmp_path / "notes-8").write_text("my notes")
    assert load(["tuple", 1]) == (1,)
    with pytest.raises(OSError, match="damaged"):
        load(node)
    assert (tmp_path / "notes-8").exists()

import gzip
import zipfile

import numpy as np
import pytest
import torch

from tkernels.core.files.json_files import FileError
from tkernels.perf.demo.graphs import default_graph, load_graph

EDGES = np.array([[0, 1, 2, 3], [1, 2, 0, 0]])
X = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez_compressed(tmp_path / "graph.npz", **arrays)
        return tmp_path / "graph.npz"

    return save


def refusal(path, columns=None):
    with pytest.raises(FileError) as caught:
        load_graph(path, columns)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"edges": EDGES}, "no array named edge_index, only ['edges']"),
        ({"edge_index": np.eye(3)}, "shape [2, E] or [E, 2], not [3, 3]"),
        ({"edge_index": EDGES[0]}, "shape [2, E] or [E, 2], not [4]"),
        ({"edge_index": np.array(3)}, "shape [2, E] or [E, 2], not []"),
        ({"edge_index": np.empty((2, 0))}, "no edges"),
        ({"edge_index": EDGES * 1.5}, "whole numbers, not 1.5"),
        ({"edge_index": EDGES.astype(np.float32) + 2**25}, "ids that float32 has rounded"),
        ({"edge_index": EDGES > 0}, "integers, not bool"),
        ({"edge_index": EDGES.astype(str)}, "integers, not <U"),
        ({"edge_index": EDGES - 1}, "negative id -1"),
        ({"edge_index": EDGES.astype(np.uint64) + np.uint64(2**63), "x": X}, "x has 4 rows"),
        ({"edge_index": EDGES.astype(object)}, "edge_index holds pickled objects"),
        ({"edge_index": EDGES, "x": None}, "x holds pickled objects"),
        ({"edge_index": EDGES, "x": X[:3]}, "x has 3 rows, but edge_index names node 3"),
        ({"edge_index": EDGES, "x": X[:, 0]}, "shape [nodes, features], not [4]"),
        ({"edge_index": EDGES, "x": X[:, :0]}, "shape [nodes, features], not [4, 0]"),
        ({"edge_index": EDGES, "x": X * 1j}, "real numbers, not complex64"),
    ],
)
def test_bad_arrays_are_named(saved, arrays, cause):
    assert cause in refusal(saved(**arrays))


def test_other_files_are_named(saved, tmp_path):
    whole = saved(edge_index=EDGES).read_bytes()
    np.save(tmp_path / "array.npy", EDGES)
    for contents in (b"", b"0,1\n1,2\n", (tmp_path / "array.npy").read_bytes(), whole[:-30]):
        (tmp_path / "graph.npz").write_bytes(contents)
        assert "not an .npz file" in refusal(tmp_path / "graph.npz")
    assert "No such file" in refusal(tmp_path / "absent.npz")
    assert "Is a directory" in refusal(tmp_path)


def test_damage_inside_the_archive_is_named(saved):
    path = saved(edge_index=EDGES)
    whole = path.read_bytes()
    path.write_bytes(whole[:80] + bytes(20) + whole[100:])
    assert "edge_index cannot be read" in refusal(path)
    with zipfile.ZipFile(path, "w") as archive, archive.open("edge_index.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<i8", "fortran_order": False, "shape": (2, 2**50)})
    assert "edge_index cannot be read" in refusal(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("edge_index", "0 1")
    assert "not a numpy array" in refusal(path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"edge_index": EDGES.astype(">i8"), "x": X.astype(">f4")},
        {"edge_index": EDGES.astype(np.uint8), "x": X.astype(np.int16)},
        {"edge_index": EDGES.astype(np.uint64), "x": X.astype(np.float64)},
        {"edge_index": np.asfortranarray(EDGES), "x": np.asfortranarray(X)},
        {"edge_index": EDGES, "x": X, "y": np.array([{}, None])},
        {"edge_index": EDGES.T * 1.0, "node_feat": X},
    ],
)
def test_any_way_of_saving_gives_the_same_graph(saved, arrays):
    dataset = load_graph(saved(**arrays))
    assert (dataset.degrees.tolist(), dataset.graph.row.tolist()) == ([2, 1, 1, 0], [2, 3, 0, 1])
    assert dataset.x.tolist() == X.tolist()


def edges_of(dataset):
    targets = torch.repeat_interleave(dataset.degrees)
    return sorted(zip(dataset.graph.row.tolist(), targets.tolist(), strict=True))


def lines(template, header=""):
    return header + "".join(template.format(*edge, at) + "\n" for at, edge in enumerate(EDGES.T))


@pytest.mark.parametrize(
    "text",
    [
        lines("{},{}"),
        lines("{}\t{}", "# Directed graph\n# FromNodeId\tToNodeId\n"),
        lines("  {}   {} 0.5", "% weighted\n\n"),
        lines("{};{};0,5", "a;b;weight\n") + ";;\n",
        lines('"{}", {} ,"a; b"', '"Source","Target","Label"\n'),
        lines('"{2}",{0},{1}', '"","from","to"\n'),
        lines("{2}\t{0}\t{1}", "\tsrc\tdst\n"),
        lines("10{2},{0},{1}", "# time,source,target\n"),
        lines("{1} {0}", "# Target Source\n"),
        lines("{} {}  # cites", "# 4 4\n"),
        lines("May {2},{0},{1}", "day,source_id,target_id\n"),
        lines("C#,{},{}", "language,from,to\n"),
        lines("{},{}", "node_1,node_2\n"),
        "0\t1\n1 2\n2\t0\n3  0\n",
        lines("7.5,{1},{0}", "weight,dst,src\n"),
        lines("{:e} {:e}"),
        lines("{1},{0}", "Citations,\ntarget,source\n"),
        lines("{},{}", "Citations of 2020\nAll fields\n\nu,v\n"),
        lines("{},{}", "Citations\n"),
        lines("{1} {0}", "Cora citations\ndst src\n"),
        lines("{} {}", "The citations of 2020\n"),
        lines("{1};{0}", "sep=;\ntarget;source\n"),
        lines("{}:{}", "sep=:\n"),
        lines("{} {} {{'weight': 1, 'colour': 2}}"),
        lines("{}000000000000000001 {}000000000000000001"),
        "%%MatrixMarket matrix coordinate pattern general\n4 4 4\n1 2\n2 3\n3 1\n4 1\n",
        "\n%MatrixMarket matrix coordinate pattern general\n4 4 4\n1 2\n2 3\n3 1\n4 1\n",
    ],
)
@pytest.mark.parametrize(
    "stored",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode("utf-16")),
    ],
)
def test_any_edge_list_gives_the_same_graph(tmp_path, text, stored):
    (tmp_path / "edges.csv").write_bytes(stored(text))
    assert edges_of(load_graph(tmp_path / "edges.csv")) == list(map(tuple, EDGES.T.tolist()))


@pytest.mark.parametrize(
    ("text", "columns", "read"),
    [
        (lines("{2},{0},{1}", ",0,1\n"), "2,3", "column 2 ('0') and targets column 3 ('1'), from line 2 on"),
        (lines("{2},{0},{1}", "Unnamed: 0,u,v\n"), "U, v", "column 2 ('u') and targets column 3 ('v')"),
        (lines("10{2},{1},{0}", "# time,v,u\n"), "u,v", "column 3 ('u') and targets column 2 ('v')"),
        (lines('"{2}" {0} {1}', '"from" "to"\n'), "2,3", "column 2 and targets column 3, from line 2 on"),
        (lines("{2} {0} {1}", " source target\n"), "2,3", "column 2 and targets column 3"),
        (lines("{},{},1"), "1,2", "column 1 and targets column 2, from line 1 on"),
        (lines("likes,{},{}"), "2,3", "on: 'likes,0,1' is an edge, not a header"),
        (lines("{1},{0}", "cited,source\n"), "source,cited", "column 2 ('source')"),
    ],
)
def test_columns_in_doubt_are_refused_until_they_are_given(tmp_path, text, columns, read):
    (tmp_path / "edges.csv").write_text(text)
    message = refusal(tmp_path / "edges.csv")
    assert ("--columns SOURCE,TARGET" in message, repr(text.splitlines()[1]) in message) == (True, True)
    dataset = load_graph(tmp_path / "edges.csv", columns)
    assert (edges_of(dataset), read in dataset.columns) == (list(map(tuple, EDGES.T.tolist())), True)


@pytest.mark.parametrize("columns", ["u", "u,u", "u,1", "u,w", "0,1", "1,3", "1,2,2", "u,.", "("])
def test_wrong_columns_are_named(tmp_path, saved, columns):
    (tmp_path / "edges.csv").write_text(lines("{},{}", "u,v\n"))
    assert f"must be two of ['u', 'v', '1', '2'], not {columns!r}" in refusal(tmp_path / "edges.csv", columns)
    assert "--columns is for an edge list" in refusal(saved(edge_index=EDGES), columns)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (b"# nothing\n", "no edges"),
        (b"source,target\n", "no edges"),
        (b"source,target\n1.23457E+11,9.87654E+11\n1.23457E+11,5.55556E+11\n", "1.23457E+11 has been rounded"),
        (b"u,v\n5,1E+11\n7,9\n", "1E+11 has been rounded"),
        (b"u,v\n1.23E+05,123456\n1.23E+05,123457\n", "1.23E+05 has been rounded"),
        (b"1\n2\n", "needs two columns"),
        (b'"sep="\n5,7\n7,9\n', "other than the quotation mark"),
        (b"ann,bob\nbob,eve\n", "between numeric ids"),
        (b"# a comment\n0,1\n1\n2,3\n3,4\n", "line 3, '1', is not a row of 2 columns"),
        (b"5 7\n7 9\n9 5\n6 5 7\n", "line 4, '6 5 7'"),
        (b"10 3\n5 7 0.5\n7 9 0.5\n9 5 0.5\n", "['10 3', "),
        (b"10 3\n5 7\n7 9\n9 5\n", "'10 3' may be a header, or count the nodes"),
        (b"source,target\n5,7\n7,9\n9,5\n(3 rows)\n", "line 5, '(3 rows)'"),
        (b"target,source\nN/A,N/A\n5,7\n7,9\n9,5\n", "'N/A,N/A' is no edge"),
        (b'src,dst,note\n5,7,a\n7,9,b\n9,5,"c\n5,9,d\n', "line 4"),
        (b"0,1\n5,7\n7,9\n", "'0,1' may be a header"),
        (b"u,v\n5,7\n#REF!,9\n9,5\n7,5\n", "line 3, '#REF!,9'"),
        (b"x,7\n7,9\n9,5\n", "line 1, 'x,7', is not a row of 2 columns with two numeric ids: column 1 holds 'x'"),
        (b"5,7O\n7,9\n9,5\n", "column 2 holds '7O'"),
        (b"#REF!,7,0.5\n7,9,0.5\n9,5,0.5\n", "column 1 holds '#REF!'"),
        (b",0\n0,5\n1,7\n", "no header says"),
        (b"0,1,0\n0,0,1\n1,0,0\n", "which of its 3 columns"),
        (b"0 1 2 3 4\n1 2 0 0 3\n", "which of its 5 columns"),
        (gzip.compress(b"0,1\n" * 9, mtime=0)[:-9], "cut short"),
        (b"\x89HDF\r\n\0\0\1", "not text"),
    ],
)
def test_a_bad_or_ambiguous_edge_list_is_named(tmp_path, stored, cause):
    (tmp_path / "edges.csv").write_bytes(stored)
    assert cause in refusal(tmp_path / "edges.csv")


def test_round_ids_as_r_writes_them_are_exact(tmp_path):
    (tmp_path / "edges.csv").write_text("from,to\n1e+05,1.2e+07\n99999,12000001\n")
    assert len(load_graph(tmp_path / "edges.csv").x) == 4


def test_arrays_and_tensors_give_the_same_graph(tmp_path):
    np.save(tmp_path / "a.npy", EDGES.T)
    torch.save(torch.tensor(EDGES), tmp_path / "b.pt")
    x = torch.tensor(X).bfloat16().requires_grad_()
    torch.save({"edge_index": torch.tensor(EDGES), "x": x, "y": torch.arange(4)[:, None]}, tmp_path / "c.pt")
    graphs = [load_graph(path) for path in sorted(tmp_path.iterdir())]
    assert [edges_of(graph) for graph in graphs] == [list(map(tuple, EDGES.T.tolist()))] * 3
    assert (graphs[1].y, graphs[2].y.tolist(), graphs[2].x.tolist()) == (None, [0, 1, 2, 3], X.tolist())


def test_code_in_a_torch_file_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    torch.save({"edge_index": torch.tensor(EDGES), "extra": MakesFolder()}, tmp_path / "graph.pt")
    assert "code is never unpickled" in refusal(tmp_path / "graph.pt")
    assert not (tmp_path / "ran").exists()


def test_the_default_graph_is_the_real_one():
    pytest.importorskip("networkx")
    assert str(default_graph()) == "Les Miserables: 77 nodes, 508 edges, 32 random features"

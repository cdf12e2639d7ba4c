import gzip
import zipfile

import numpy as np
import pytest
import torch

from tkernels.core.files import FileError
from tkernels.perf.demo.graphs import default_graph, load_graph

EDGES = np.array([[0, 1, 2, 3], [1, 2, 0, 0]])
X = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez_compressed(tmp_path / "graph.npz", **arrays)
        return tmp_path / "graph.npz"

    return save


def refusal(path):
    with pytest.raises(FileError) as caught:
        load_graph(path)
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
        lines("{2},{0},{1}", ",0,1\n"),
        lines("{2}\t{0}\t{1}", "\tu\tv\n"),
        lines("7.5,{1},{0}", "weight,dst,src\n"),
        lines("{:e} {:e}"),
        lines("{} {} {{'weight': 1, 'colour': 2}}"),
        lines("{}000000000000000001 {}000000000000000001"),
        "%%MatrixMarket matrix coordinate pattern general\n4 4 4\n1 2\n2 3\n3 1\n4 1\n",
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


def test_two_long_lines_are_the_sources_and_the_targets(tmp_path):
    np.savetxt(tmp_path / "edges.txt", np.tile(EDGES, 2))
    assert edges_of(load_graph(tmp_path / "edges.txt")) == sorted(map(tuple, EDGES.T.tolist() * 2))


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (b"# nothing\n", "no edges"),
        (b"source,target\n", "no edges"),
        (b"1\n2\n", "needs two columns"),
        (b"0,1\n1\n2,3\n", "two numeric ids"),
        (b"ann,bob\nbob,eve\n", "could not convert string 'bob'"),
        (b"0,1,2\n1,2,0\n", "two edges, or the sources and the targets"),
        (b"0,5,6\n1,6,7\n2,7,5\n", "sources or row numbers"),
        (gzip.compress(b"0,1\n" * 9, mtime=0)[:-9], "cut short"),
        (b"\x89HDF\r\n\0\0\1", "not text"),
    ],
)
def test_a_bad_or_ambiguous_edge_list_is_named(tmp_path, stored, cause):
    (tmp_path / "edges.csv").write_bytes(stored)
    assert cause in refusal(tmp_path / "edges.csv")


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

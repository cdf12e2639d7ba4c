"""Other people's models, unmodified, under `enabled()`; and the examples."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import tkernels as tk

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(params=["cora", "random"])
def graph(request, shared_file, device):
    torch.manual_seed(0)
    if request.param == "random":
        return torch.randn(50, 8, device=device), torch.randint(50, (2, 200), device=device)
    cora = np.load(shared_file("data/cora.npz"))
    # The simulator would take minutes over all 1,433 words of each paper.
    x = torch.from_numpy(cora["x"]) @ torch.randn(cora["x"].shape[1], 24)
    return x.to(device), torch.from_numpy(cora["edge_index"]).to(device)


@pytest.mark.ecosystem
@pytest.mark.parametrize("architecture", ["GraphSAGE", "GAT"])
def test_a_pyg_model_has_the_same_outputs_and_gradients(architecture, graph, device, kernels):
    import torch_geometric

    x, edge_index = graph
    model = getattr(torch_geometric.nn, architecture)(x.shape[1], 16, num_layers=2, out_channels=7).to(device)

    def step():
        logits = model(x, edge_index)
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    expected = step()
    with kernels() as launched, tk.enabled() as summary:
        actual = step()
    # On a GPU, PyG's own scatter adds in no fixed order.
    torch.testing.assert_close(actual, expected, **({"rtol": 0, "atol": 0} if device.type == "cpu" else {}))
    assert len(launched) >= summary.served.total() >= summary.served["index_select"] >= 2


@pytest.mark.ecosystem
@pytest.mark.parametrize("beams", [1, 2])
def test_a_transformer_generates_the_same_tokens_and_gradients(beams, device, kernels):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, eos_token_id=None, pad_token_id=0, **sizes)).to(device).eval()
    prompt = torch.randint(1, 64, (2, 4), device=device)

    def step():
        options = {"max_new_tokens": 5, "num_beams": beams, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **options)
        loss = model(output.sequences, labels=output.sequences).loss
        return (output.sequences, output.logits), torch.autograd.grad(loss, list(model.parameters()))

    expected, expected_grads = step()
    with kernels(), tk.enabled() as summary:
        actual, grads = step()
    tk.testing.assert_same(actual, expected)
    torch.testing.assert_close(grads, expected_grads)
    assert summary.served.keys() >= {"cat", "index_select"}


def final_accuracy(example, capsys, *args):
    runpy.run_path(str(EXAMPLES / example))["main"](*args)
    return float(capsys.readouterr().out.split()[-1])


def test_the_recommender_example_learns_as_plain_torch_does(capsys):
    runpy.run_path(str(EXAMPLES / "recommender.py"), run_name="__main__")
    found = re.findall(r"[\d.]+ ms a step, mean loss ([\d.]+), held-out accuracy ([\d.]+)", capsys.readouterr().out)
    (torchs_loss, _), (loss, accuracy) = [map(float, each) for each in found]
    assert loss == pytest.approx(torchs_loss, abs=1e-3)
    assert accuracy > 0.85


def test_the_recommender_examples_features_are_the_same_on_the_kernels(device, kernels):
    example = runpy.run_path(str(EXAMPLES / "recommender.py"))
    dense, ids, lists, _ = torch.utils._pytree.tree_map(lambda x: x.to(device), example["made_up_clicks"](100))
    with tk.backend("torch"):
        expected, lengths = example["encode"](dense, ids)
        model = example["Trainer"](lengths, device, None, in_plain_torch=False).model
        expected_logits = model(dense, expected, *zip(*lists, strict=True))
    with kernels() as launched:
        rows, _ = example["encode"](dense, ids)
        tk.testing.assert_same(rows, expected)
        torch.testing.assert_close(model(dense, rows, *zip(*lists, strict=True)), expected_logits)
    assert "_bag_kernel" in launched


@pytest.mark.ecosystem
def test_the_graphsage_example_learns(capsys):
    assert final_accuracy("graphsage.py", capsys) > 0.8


@pytest.mark.ecosystem
def test_the_graphsage_example_learns_cora(capsys, shared_file):
    assert final_accuracy("graphsage.py", capsys, shared_file("data/cora.npz")) > 0.8


@pytest.mark.ecosystem
def test_the_link_prediction_example_learns(capsys):
    runpy.run_path(str(EXAMPLES / "link_prediction.py"))["main"]()
    hidden, removed = map(float, re.findall(r"0\.\d+", capsys.readouterr().out)[-2:])
    assert removed > 0.8
    assert hidden == pytest.approx(removed, abs=0.02)


@pytest.mark.ecosystem
def test_the_link_prediction_example_learns_blogcatalog(capsys, shared_file):
    assert final_accuracy("link_prediction.py", capsys, shared_file("data/blogcatalog.npz")) > 0.8

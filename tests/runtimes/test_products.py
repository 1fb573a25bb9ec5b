"""Each way to do a linear layer's product, and the choice among them."""

import json
import os
import time

import pytest
import torch

from loadstone.runtimes.torch import products

WAYS = [
    (dtype, name) for dtype in (torch.float32, torch.float16, torch.bfloat16) for name in products.products_for(dtype)
]


@pytest.mark.parametrize(("dtype", "name"), WAYS, ids=str)
@pytest.mark.parametrize(("rows", "outputs", "has_bias"), [(1, 96, True), (5, 2051, False), (40, 2100, True)])
@torch.inference_mode()
def test_each_way_computes_the_product(dtype, name, rows, outputs, has_bias):
    if "onednn" in name and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(512, outputs, has_bias, dtype=dtype), torch.randn(1, 512, rows).to(dtype).mT
    wanted = inputs.double() @ layer.weight.double().T + (layer.bias.double() if has_bias else 0)
    products.use_products([layer], dtype, [products.products_for(dtype)[name]] * 4)
    found = layer(inputs)
    assert (found.dtype, found.is_contiguous()) == (dtype, True)
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=max(1e-5, 2 * torch.finfo(dtype).eps))


def test_the_fastest_way_for_each_size_is_chosen_and_remembered_unless_the_machine_was_busy(tmp_path, monkeypatch):
    now, calls = [0.0], []

    def taking(name, seconds):
        def product(inputs, weight, bias):
            calls.append(name)
            now[0] += seconds(inputs.shape[1])

        return product

    def lacking(*_):
        raise RuntimeError("This processor cannot.")

    ways = {
        "plain": taking("plain", lambda rows: 8 + rows),
        "short": taking("short", lambda rows: 2 * rows),
        "new": lacking,
    }
    monkeypatch.setattr(products, "products_for", lambda _: ways)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    for busy_cores, files in ((os.cpu_count(), 0), (0, 1), (0, 1)):
        monkeypatch.setattr(products, "others_cpu_seconds", lambda cores=busy_cores: cores * now[0])
        calls.clear()
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="meta") for _ in range(3)))
        products.tune_products(model, torch.float32, tmp_path)
        assert len([*tmp_path.iterdir()]) == files
    (file,) = tmp_path.iterdir()
    assert (calls, json.loads(file.read_text())["products"]) == ([], ["short", "short", "plain", "plain"])
    for rows in (1, 6, 7, 200):
        model[0](torch.empty(1, rows, 2048, device="meta"))
    assert calls == ["short", "short", "plain", "plain"]


def test_a_slow_moment_does_not_decide(tmp_path, monkeypatch):
    now = [0.0]

    def taking(in_the_moment, otherwise):
        def product(*_):
            now[0] += in_the_moment if now[0] < 0.03 else otherwise

        return product

    ways = {"plain": taking(6e-4, 6e-4), "threaded": taking(2e-3, 4e-4)}
    monkeypatch.setattr(products, "products_for", lambda _: ways)
    monkeypatch.setattr(products, "others_cpu_seconds", lambda: 0)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="meta") for _ in range(3)))
    products.tune_products(model, torch.float32, tmp_path)
    (file,) = tmp_path.iterdir()
    assert json.loads(file.read_text())["products"] == ["threaded"] * 4

import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from faltung.bench import results
from faltung.bench.contest import Job
from faltung.workloads import load

SCRIPTS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def job(key, model="m", count=1):
    return Job(
        key,
        SimpleNamespace(dtype_name="float32"),
        SimpleNamespace(model=model, name=key, count=count),
        "forward",
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_checksum_sees_one_bit_and_a_swap(script, device, dtype):
    checksums = script("checksums")
    values = torch.randn(3, 5, 40, 40, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    values = values.to(memory_format=torch.channels_last)
    flipped, swapped = values.clone(), values.clone()
    checksums.bits(flipped)[-1, -1, -1, -1] ^= 1
    swapped[0, :2, 0, 0] = values[0, :2, 0, 0].flip(0)
    sums = [checksums.checksum(each) for each in (values, values.clone(), flipped, swapped, -values)]
    assert sums[0] == sums[1]
    assert len(set(sums)) == 4


@pytest.mark.host
@pytest.mark.parametrize("name", ["depthwise_3d", "unet_3d"])
def test_the_3d_networks_have_their_workloads_layers(script, name):
    network = script("networks").NETWORKS[name]
    traced = load(f"networks:{network.build.__name__}", input_shape=network.input_shape)
    assert {(layer.geometry, layer.count) for layer in traced} == {
        (layer.geometry, layer.count) for layer in load(network.workload)
    }


@pytest.mark.host
def test_a_broken_or_unmeasured_promise_shows(script):
    promises, journal = script("promises"), results.Journal(None)
    journal.add("a", {"us": 10, "variants": {"limit": {"us": 20, "peak": 9}}})
    journal.add("b", {"us": 10, "variants": {"limit": {"us": 10, "peak": 8}}})
    journal.add("c", {"us": 10, "variants": {"limit": {"failure": "none fits"}}})
    cost = promises.cost_of("limit", 8, [job("a", count=3), job("b"), job("c"), job("d")], journal)
    assert (cost["time_over_free_choice"], cost["calls_over_limit"], cost["wrong_or_not_run"]) == (1.75, 1, 2)

    for key, checksum in {"a1": "1", "a2": "1", "b1": "1", "b2": "2", "c1": "1"}.items():
        journal.add(key, {"checksums": checksum})
    hashes = promises.hashes_of([[job(f"{name}{repeat}") for name in "abc"] for repeat in "12"], journal)
    assert (hashes["passes"], hashes["compared"], hashes["different"]) == (3, 2, 1)


@pytest.mark.host
def test_the_chart_and_tables_show_losses_and_gaps(script, tmp_path):
    chart, common = script("chart"), script("common")
    rows = [
        {
            "model": "fast",
            "name": "a",
            "count": 1,
            "layer_pass": "forward",
            "us": 10,
            "rivals": {"PyTorch": 80},
        },
        {
            "model": "slow",
            "name": "a",
            "count": 1,
            "layer_pass": "forward",
            "us": 20,
            "rivals": {"PyTorch": 10},
        },
        {"model": "slow", "name": "a", "count": 1, "layer_pass": "wgrad", "failure": "no memory"},
    ]
    report = results.make_report(
        {"device": "A GPU", "dtype": "bfloat16", "layout": "channels-last"}, [], rows
    )
    common.save(tmp_path / "bf16-channels-last.json", report)
    assert common.load(tmp_path / "bf16-channels-last.json") == report
    tables = "".join(chart.tables(tmp_path))
    assert "| fast | 8.00× |\n| slow | 0.50× (part) |\n| geometric mean | 2.00× (part) |" in tables
    chart.draw([report], tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert "0.50× (part)" in drawn and chart.LOSS in drawn


@pytest.mark.host
def test_the_networks_chart_shows_a_loss_and_a_failed_network(script, tmp_path):
    chart, rows = script("chart"), [{"network": "slow", "faltung_ratio": 0.9}, {"network": "broken"}]
    report = {"machine": {"device": "A GPU"}, "geometric_mean": {"faltung": 0.9}, "networks": rows}
    chart.draw_networks(report, {}, tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert "0.90× (part)" in drawn and chart.LOSS in drawn and "channels_last" not in drawn
    assert "compiled" not in drawn
    chart.draw_networks(report, report | {"machine": {"device": "Another"}}, tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text(encoding="utf-8")
    assert "both sides compiled" in drawn and "on Another" in drawn
    unfinished = report | {"geometric_mean": {"faltung": 1.5}, "networks": rows[:1]}
    chart.draw_networks(report, unfinished, tmp_path / "chart.svg")
    assert "1.50× (part)" in (tmp_path / "chart.svg").read_text(encoding="utf-8")

import json
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from faltung import selection
from faltung.bench import noise, plots, results, shrinking
from faltung.bench.report import render
from faltung.cli.app import app
from faltung.cli.bench_tables import print_report
from faltung.workloads import load

pytestmark = pytest.mark.host
NASTY = "<script>x</script>[red]"
SETUP = {
    "device": "A GPU",
    "contest": "convolutions",
    "dtype": "bfloat16",
    "layout": "channels-last",
    "versions": {"PyTorch": "2"},
    "policy": {},
    "ceilings": {"flops": 1e14, "bandwidth": 1e12, "launch_us": 2},
}


def row(model, name, count, us, theirs):
    return {
        **{"model": model, "name": name, "count": count, "shape": "1x1x8", "layer_pass": "forward"},
        **{"us": us, "rivals": {"PyTorch": theirs}, "floor_us": 2.0, "flops": 10**8, "bytes": 10**6},
        **{"winner": "gemm", "workspace": 4096, "peak": None, "rival_peak": None},
    }


def bench(*arguments):
    selection.reset()
    return CliRunner().invoke(app, ["bench", "--device", "cpu", *map(str, arguments)])


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "layers.csv"
    path.write_text(
        f"model,name,count,batch,in_channels,out_channels,size,kernel\nm,{NASTY},2,64,4,4,9x9,3x3\n"
    )
    return path


def test_totals_are_weighted_and_the_mean_is_geometric():
    failed = {"model": "b", "name": "y", "count": 9, "layer_pass": "forward", "failure": "no memory"}
    rows = [row("a", "x", 3, 10, 100), row("a", "y", 1, 20, 100), row("b", "x", 1, 100, 50), failed]
    summary = results.summarise(rows, "PyTorch")
    assert summary["models"]["a"] == {"us": 50, "rival_us": 400, "floor_us": 8, "ratio": 8, "left_out": 0}
    assert summary["models"]["b"]["left_out"] == 1
    assert summary["geometric_mean"] == 2
    assert summary["slower"] == ["b x forward"]


@pytest.mark.parametrize(
    ("us", "theirs", "slower"), [(12.9, 10, False), (13.1, 10, True), (1049, 1000, False), (1051, 1000, True)]
)
def test_slower_means_beyond_both_margins(us, theirs, slower):
    assert results.is_slower(row("a", "x", 1, us, theirs), "PyTorch") is slower


def test_the_interval_is_mann_whitneys():
    """For ten samples a side, tables give a critical value of 16 at 99%. The approximation gives 15."""
    theirs, ours = [2.0**i for i in range(10)], [3.0**-i for i in range(10)]
    ratios = sorted(a / b for a in theirs for b in ours)
    assert noise.ratio_interval(theirs, ours) == (ratios[15], ratios[-16])
    assert noise.ratio_interval(theirs[:4], ours[:4]) == (1, pytest.approx(8 * 27))


def test_a_busy_machine_gets_no_confident_headline(capsys):
    def sampled(name, theirs, ours):
        interval = results.interval_of((min(theirs), theirs), (min(ours), ours))
        return row("m", name, 1, min(ours), min(theirs)) | {"intervals": {"PyTorch": interval}}

    clear = sampled("clear", [30, 31, 32, 33], [10, 11, 11, 12])
    assert not results.summarise([clear], "PyTorch")["within_noise"] and not results.doubts([clear])
    rows = [
        sampled("a", [1, 90, 200, 300], [15, 80, 210, 290]),
        sampled("b", [110, 120, 130, 400], [10, 100, 125, 500]),
    ]
    report = results.make_report(SETUP, [], [*rows, clear])
    assert report["summaries"]["PyTorch"]["within_noise"]
    assert ["seems busy" in report["notices"][0], "1 of 3 passes" in report["notices"][1]] == [True, True]
    print_report(report)
    text = capsys.readouterr().out
    assert "~0.07×" in text and "~11.00×" in text and " 3.00×" in text and ": within the noise" in text
    assert "1 of 3 passes, 1 of them within the noise" in text
    assert text.count("2.0 µs") == 2  # the floors that lie below their times
    assert "<b>Within the noise</b>" in render(report)


def test_a_journal_survives_a_killed_writer(tmp_path):
    path = tmp_path / "run.jsonl"
    results.Journal(path).add("a", {"us": 1})
    with path.open("a") as file:
        file.write('{"key": "b", "rec')
    results.Journal(path).add("c", {"us": 3})
    assert results.Journal(path).records == {"a": {"us": 1}, "c": {"us": 3}}


@pytest.mark.parametrize("workload", ["models", "hard"])
def test_shrinking_keeps_each_layers_kind(workload):
    layers = load(workload)
    small, notice = shrinking.shrunk(layers)
    assert "CPU" in notice and "smaller maps" in notice
    for before, after in zip(layers, small, strict=True):
        assert {name for name, value in vars(before).items() if value != vars(after)[name]} <= {
            "batch",
            "size",
        }
        assert after.batch <= 8 and after.flops <= before.flops
        assert after.kernel != (1024,) or after.output_size[0] >= 1024
    assert sum(layer.flops for layer in small) < 4 * shrinking.MODEL_WORK * len(
        {each.model for each in small}
    )


def test_the_page_is_self_contained_and_names_stay_text():
    rows = [row(NASTY, NASTY, 1, 10, 30), row("b", "x", 1, 100, 50) | {"wrong": NASTY}]
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(render(results.make_report(SETUP, [], rows)))
    assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in tags)
    assert {NASTY, "3.00×", "0.50×", "Roofline", "Time against workspace"} <= set(texts)
    assert [each["class"] for tag, each in tags if tag == "rect"] == ["win", "loss"] * 2
    assert sum(tag == "circle" for tag, _ in tags) == 2 * 2 * len(rows)


def test_a_pass_at_the_ceiling_lies_on_the_roof():
    plot = plots.roofline([row("a", "x", 1, 1.0, 10.0)], "PyTorch", flops=1e14, bandwidth=1e12)
    theirs, ours = plot.dots
    assert (ours.x, ours.y) == pytest.approx(plot.roof[1])
    assert theirs.y < ours.y
    assert all(0 <= value <= 1 for point in plot.roof for value in point)


def test_the_command_prints_reports_and_resumes(workload, tmp_path):
    files = ["--results", tmp_path / "run.jsonl"]
    ran = bench(workload, *files, "--report", tmp_path / "page.html")
    assert ran.exit_code == 0, ran.output
    assert "Running on the CPU at batch 8" in ran.stderr
    assert f"{NASTY} ×2" in ran.stdout and "Checked 3 results: 0 wrong" in ran.stdout
    assert "&lt;script&gt;" in (tmp_path / "page.html").read_text(encoding="utf-8")

    again = bench(workload, *files, "--json")
    assert "Resuming: 3 passes" in again.stderr
    report = json.loads(again.stdout)
    assert [each["layer_pass"] for each in report["rows"]] == ["forward", "dgrad", "wgrad"]
    total = report["summaries"]["PyTorch"]["models"]["m"]
    assert total["us"] == pytest.approx(2 * sum(each["us"] for each in report["rows"]))


def test_a_wrong_result_fails_the_command(workload, monkeypatch):
    call = selection.Plan.__call__
    monkeypatch.setattr(selection.Plan, "__call__", lambda *arguments: call(*arguments).neg_())
    ran = bench(workload, "--passes", "dgrad", "--batch", 1)
    assert ran.exit_code == 1
    assert "Checked 1 results: 1 wrong" in ran.stdout and "CPU at batch" not in ran.stderr


def test_a_run_with_no_result_fails_and_says_why(workload, tmp_path):
    ran = bench(workload, "--force", "cudnn", "--report", tmp_path / "page.html")
    assert ran.exit_code == 1
    assert "Not run: m" in ran.stdout and "cudnn" in ran.stdout
    assert "cudnn" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_pooling_needs_no_workload(tmp_path, monkeypatch):
    from faltung.bench import pooling

    monkeypatch.setattr(pooling, "cases_for", lambda device: [pooling.Case("avg", (1, 2, 8, 8), (2, 2, 0))])
    ran = bench("--pooling", "--report", tmp_path / "page.html")
    assert ran.exit_code == 0, ran.output
    assert "Checked 1 results: 0 wrong" in ran.stdout
    assert "avg 2x2 stride 2" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a workload"),
        (["resnet50", "--pooling"], "--pooling has its own cases"),
        (["resnet50", "--post-ops", "--dtype", "int8"], "floating-point --dtype"),
        (["resnet50", "--post-ops", "--passes", "wgrad"], "only the forward pass"),
        (["resnet50", "--report", "missing/page.html"], "missing/page.html: No such file"),
        (["resnet50", "--results", "layers.csv"], "layers.csv:1: this is not a file of benchmark results"),
        (["layers.csv", "--report", "layers.csv"], "would overwrite"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, words, workload, monkeypatch):
    monkeypatch.chdir(workload.parent)
    before = workload.read_text()
    ran = bench(*arguments)
    assert (ran.exit_code, words in ran.stderr) == (2, True), ran.output
    assert workload.read_text() == before

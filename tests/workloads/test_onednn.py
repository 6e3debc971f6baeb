import pytest
import torch
from torch import nn

from faltung.workloads import WorkloadError, load

pytestmark = pytest.mark.host

SHAPE = "mb2_ic8oc16_ih16oh8kh3sh2dh0ph1_iw16ow8kw3sw2dw0pw1"
DESCRIBED = "2x8x16x16 -> 16, kernel 3x3, stride 2x2, padding 1x1"


def line(
    kind="forward_training", bias="bia:f32::blocked:a::f0", start="onednn_verbose,v1,primitive,exec,cpu"
):
    return f"{start},convolution,jit:avx2,{kind},src:f32 {bias},,alg:convolution_direct,{SHAPE},0.02\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "job.log").write_text(text)
        return [(layer.count, layer.describe()) for layer in load(str(tmp_path / "job.log"))]

    return read


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_log_of_this_pytorch_gives_the_layers_that_ran(read, capfd):
    runs = [
        (nn.Conv2d(8, 16, 3, 2, 1), (2, 8, 16, 16)),
        (nn.ConvTranspose1d(8, 16, 3, 2, 1, 1), (2, 8, 16)),
        (nn.Conv3d(8, 16, 3, dilation=2, groups=2, bias=False), (2, 8, 9, 9, 9)),
    ]
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for layer, shape in runs * 2:
            layer(torch.ones(shape, requires_grad=True)).square().sum().backward()
    assert read(capfd.readouterr().out) == [
        (2, f"{DESCRIBED}, bias"),
        (2, "2x8x16 -> 16, kernel 3, stride 2, padding 1, transposed, output padding 1, bias"),
        (2, "2x8x9x9x9 -> 16, kernel 3x3x3, dilation 2x2x2, groups 2"),
    ]


@pytest.mark.parametrize(
    ("start", "bias", "no_bias"),
    [
        ("onednn_verbose,v1,1700000000123.456,primitive,exec,gpu:0", "bia:f32:a", "bia:undef::undef:::"),
        ("epoch 1: 50%|##  | onednn_verbose,primitive,exec,cpu", "bia_f32::blocked", "bia_undef::undef::"),
        ("dnnl_verbose,exec,cpu", "bia_f32::blocked:a:f0", "bia_undef::undef::f0"),
        ("mkldnn_verbose,exec", "fbia:x", "fbia:undef"),
    ],
)
def test_each_releases_form_reads(read, start, bias, no_bias):
    assert read(line(bias=bias, start=start)) == [(1, f"{DESCRIBED}, bias")]
    assert read(line(bias=no_bias, start=start)) == [(1, DESCRIBED)]


def test_only_calls_count_and_a_gradient_joins_its_layer(read):
    created = line(start="onednn_verbose,v1,primitive,create:cache_miss,cpu")
    assert read("loss 0.3\n" + created + line() * 2 + line("backward_data", "bia:undef") * 2) == [
        (2, f"{DESCRIBED}, bias")
    ]


def test_a_line_that_is_cut_short_is_never_read_as_another_layer(read, caplog):
    cut = line().partition("sw2")[0]
    assert read(line() + cut) == [(1, f"{DESCRIBED}, bias")]
    assert "job.log:2: leaving out the last line" in caplog.text
    for broken in (cut, line().partition("_iw")[0]):
        with pytest.raises(WorkloadError, match=r"job\.log:1: this convolution has no whole shape"):
            read(f"{broken}\n{line()}")


def test_a_log_without_convolutions_says_how_to_make_one(read):
    with pytest.raises(WorkloadError, match="ONEDNN_VERBOSE=1"):
        read("onednn_verbose,v1,info,oneDNN v3.12.0\n")


def test_a_batch_file_may_quote_a_log(read):
    assert read(f"# {line()}ic1oc2iw9kw3\n") == [(1, "2x1x9 -> 2, kernel 3")]

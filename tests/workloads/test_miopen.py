import pytest

from faltung.workloads import WorkloadError, load

pytestmark = pytest.mark.host

LOGGED = "7 MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver "
SHAPE = "-n 2 -c 4 -H 9 -W 8 -k 6"


@pytest.fixture
def read(tmp_path):
    def read(*lines):
        (tmp_path / "job.log").write_text("\r\n".join(lines))
        return load(str(tmp_path / "job.log"))

    return read


@pytest.mark.parametrize(
    ("line", "described"),
    [
        ("MIOpenDriver conv", "100x3x32x32 -> 32, kernel 3x3"),
        (
            f"{LOGGED}convfp16 {SHAPE} -y 3 -x 1 -p 2 -q 0 -u 1 -v 2 -l 2 -j 1 -g 2 -b 1 -! 0 -S -1",
            "2x4x9x8 -> 6, kernel 3x1, stride 1x2, padding 2x0, dilation 2x1, groups 2, bias",
        ),
        (
            f"convbfp16 {SHAPE} --batchsize 5 -_ 3 -! 7 -@ 1 -# 2 -$ 1 \\\n --in_layout NDHWC # remark",
            "5x4x7x9x8 -> 6, kernel 1x3x3, stride 2x1x1, padding 1x0x0",
        ),
        (f"conv {SHAPE} -z same -u 2 -v 2", "2x4x9x8 -> 6, kernel 3x3, stride 2x2, padding 1x0"),
        (f"conv {SHAPE} -z valid -p 1", "2x4x9x8 -> 6, kernel 3x3"),
        (f"conv {SHAPE} -z same -l 2", "2x4x9x8 -> 6, kernel 3x3, dilation 2x1"),
        (
            f"MIOpenDriver.exe convint8 {SHAPE} -m trans -g 2 -u 2 -Y 1",
            "2x4x9x8 -> 6, kernel 3x3, stride 2x1, groups 2, transposed, output padding 1x0",
        ),
        (f"{LOGGED}conv {SHAPE} -m trans -g 2", "2x4x9x8 -> 12, kernel 3x3, groups 2, transposed"),
    ],
)
def test_commands_among_other_lines(read, line, described):
    layers = read("epoch 1: conv layers warm", "# conv -n 1", line, LOGGED + "bnorm -n 8 -c 64")
    assert [layer.describe() for layer in layers] == [described]


@pytest.mark.parametrize(
    "flags",
    ["-t", "-t -V", "-t1", "-F", "-F all", "--iter=3", "--gpu-ref", "-A 1", "-S -1", "2>&1 | tee log"],
)
def test_a_flag_that_does_not_touch_the_layer_cannot_stop_the_log(read, flags):
    lines = [f"conv {SHAPE} {flags}"] + [f"conv {flags} {SHAPE}"] * flags.startswith("-")
    assert [(each.describe(), each.count) for each in read(*lines)] == [
        ("2x4x9x8 -> 6, kernel 3x3", len(lines))
    ]


def test_unknown_flags_get_one_warning(read, caplog):
    read("conv -K 8 -t 1", "conv -K 16 -A")
    (message,) = caplog.messages
    assert message.endswith("ignoring unknown flags: '-A -K'")


def test_a_command_may_go_on_for_megabytes(read):
    """Joining the lines one by one would take many minutes."""
    (layer,) = read("conv -n 7 \\", *[" " * 40 + "\\"] * 400_000, "-c 5")
    assert layer.input_shape[:2] == (7, 5)


def test_a_layer_counts_once_for_its_three_passes_and_searches_do_not_count(read):
    step = [f"{LOGGED}conv {SHAPE} -F {bit}" for bit in (1, 2, 4)]
    search = LOGGED.replace("LogCmd", "LogCmdFind") + f"conv {SHAPE} -F 1"
    old = [f"miopenConvolution{way}: ./bin/MIOpenDriver conv -n 7" for way in ("Forward", "BackwardData")]
    assert [(layer.batch, layer.count) for layer in read(search, *step, *step, *old)] == [(2, 2), (7, 1)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n", "-n has no value"),
        ("-n -c 3", "expected a flag.*'3'"),
        ("--batchsize=3", "expected a flag"),
        ("-n8", "expected a flag"),
        ("-n two", "--batchsize.* must be a whole number"),
        ("-m deconv", "--mode must be conv or trans"),
        ("-_ 4", "--spatial_dim must be 2 or 3"),
        ("-u 0 -z same", "stride must be at least 1"),
    ],
)
def test_a_bad_command_gets_its_line(read, flags, message):
    with pytest.raises(WorkloadError, match=rf"job\.log:2: .*{message}"):
        read("start", f"{LOGGED}conv {flags}")

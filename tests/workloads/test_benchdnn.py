from pathlib import Path

import pytest

from faltung.workloads import WorkloadError, load

pytestmark = pytest.mark.host

SMALL = "ic2oc2iw8kw3"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("descriptor", "described", "output"),
    [
        ("mb5ic3ih20oc6oh10kh7sh2ph3", "5x3x20x20 -> 6, kernel 7x7, stride 2x2, padding 3:2x3:2", (10, 10)),
        ("ic4ih9oc4oh9kh5", "2x4x9x9 -> 4, kernel 5x5, padding 2x2", (9, 9)),
        ("g2_ic8oc4_iw11kw2_", "2x8x11 -> 4, kernel 2, groups 2", (10,)),
        ("ic1oc1_id6kd3dd1pd2", "2x1x6x6x6 -> 1, kernel 3x3x3, padding 2x2x2, dilation 2x2x2", (6, 6, 6)),
        ("ic1oc1ih4kh1iw6ow3kw3sw2", "2x1x4x6 -> 1, kernel 1x3, stride 1x2, padding 0x0:1", (4, 3)),
        ("ic1oc1iw12ow5kw3", "2x1x12 -> 1, kernel 3, padding -2:-3", (5,)),
        ("ic1oc1iw2kw3sw2", "2x1x2 -> 1, kernel 3, stride 2, padding 0:1", (1,)),  # -1 / 2 is 0
        ("ic9ic1oc1iw4kw1_id0sd1", "2x1x4 -> 1, kernel 1", (4,)),
    ],
)
def test_descriptors(descriptor, described, output):
    (layer,) = load(descriptor)
    assert (layer.describe(), layer.output_size) == (described, output)


@pytest.mark.parametrize(
    ("axis", "padding", "output_padding", "output"),
    [
        ("iw6kw4sw2pw1", (1, 1), 0, 12),
        ("iw6ow12kw5sw2pw2", (2, 2), 1, 12),
        ("iw6ow14kw3sw2pw1", (1, -2), 0, 14),
        ("iw6ow10kw3sw2", (1, 2), 0, 10),
    ],
)
def test_transposed_descriptors(axis, padding, output_padding, output):
    (layer,) = load("g2ic4oc6" + axis, deconv=True)
    assert layer.weight_shape[:2] == (4, 3)
    assert (layer.padding, layer.output_padding, layer.output_size) == (
        (padding,),
        (output_padding,),
        (output,),
    )


def test_the_name_holds_the_count():
    (layer,) = load(SMALL + '_n"net:block/ic7*12"')
    assert (layer.name, layer.count, layer.in_channels) == ("net:block/ic7", 12, 2)


def test_options_persist_and_included_files_share_them(caplog):
    Path("inputs").mkdir()
    Path("inputs/inner").write_text(f"{SMALL}nb --deconv")
    Path("inputs/outer").write_bytes(
        f"\ufeff# remark\r\n--dt=f32,bf16 mb3{SMALL}na # {SMALL}\r\n--mb=4,\\\r\n  5 --dir=FWD_B\r\n"
        f"--batch=inner --reset {SMALL}nc --pool ic2iw8kw3 --conv --batch=inner".encode()
    )
    assert [(each.name, each.batch, each.bias, each.transposed) for each in load("inputs/outer")] == [
        ("a", 3, False, False),
        ("b", 4, True, False),
        ("b", 5, True, False),
        ("c", 2, False, True),
        ("b", 2, False, False),
    ]
    assert "skipped 1" in caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ic1oc1ih8kh3kw5", "iw is missing"),
        ("ic1oc1id8kd3iw8kw3", "needs the axes"),
        ("ic1oc1", "needs the axes"),
        ("ic1oc1iw8kw3pw-1", "can't read 'pw-1'"),
        ("ic1__oc1iw8kw3", "can't read '_oc1"),
        ("ic1oc1iw8kw3sw0", "sw is missing or 0"),
        ("ic1oc1iw2kw5", "the output is empty"),
        ("g2ic3oc4iw8kw3", "must divide"),
        ("ic4iw8kw3sw2", "pooling descriptors are not workloads"),
        ("--mb=few", "--mb must be a whole number"),
        ("--batch=absent", "can't find the batch file 'absent'"),
        ("--batch=./outer", "includes itself"),
    ],
)
def test_a_bad_line_in_an_included_file_is_placed_there(line, message):
    Path("outer").write_text("--batch=inner")
    Path("inner").write_text(f"{SMALL}\n\n{line}\n")
    with pytest.raises(WorkloadError, match=f"^inner:3: .*{message}"):
        load("outer")


def test_includes_that_double_at_each_level_are_refused():
    for level in range(40):
        Path(f"level{level}").write_text(f"--batch=level{level + 1} " * 2)
    Path("level40").write_text("")
    with pytest.raises(WorkloadError, match="at most 2000 files"):
        load("level0")

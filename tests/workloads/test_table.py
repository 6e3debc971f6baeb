import csv
import io
import zipfile
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faltung.workloads import Layer, WorkloadError, load, to_csv
from faltung.workloads.table import read_csv
from faltung.workloads.text import TEXT_LIMIT

pytestmark = pytest.mark.host

HEADER = "name,in_channels,out_channels,size,kernel,stride,padding\n"
CLEAN = HEADER + "stem,3,2048,32x16,7x5,2,3:2x1\n"
NAME_LAST = "in_channels,out_channels,size,kernel,name\n"
STEM = Layer(
    "net", "stem", 1, 1, 3, 2048, (32, 16), (7, 5), (2, 2), ((3, 2), (1, 1)), (1, 1), 1, False, (0, 0), False
)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        (tmp_path / "net.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load("net.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("in_channels,out_channels", " In Channels ,OUT-CHANNELS").replace(
            "kernel", "kernel_size"
        ),
        CLEAN.replace("32x16", "32 × 16").replace("7x5", "7X5"),
        CLEAN.replace("7x5", '"(7, 5)"'),
        CLEAN.replace("stem,", '"stem" , '),
        CLEAN.replace("\n", "\n\n,,,,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        'Our "best layers, 2026\n\n' + CLEAN,
        HEADER + "# a remark\n" + CLEAN,
        CLEAN.replace("2048", "2048.0"),
        CLEAN.replace("2048", '"2,048"'),
        CLEAN.replace("2048", "2.048E+03"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, text):
    assert read(text) == [STEM]


def test_columns_left_out_or_empty_take_defaults(read):
    expected = Layer("net", "layer1", 1, 1, 4, 8, (9,), (3,), (1,), ((0, 0),), (1,), 1, False, (0,), False)
    assert read("kernel,size,out_channels,in_channels,stride\n3,9,8,4,\n") == [expected]


@pytest.mark.parametrize(("transposed", "padding", "output"), [("no", (2, 3), 8), ("TRUE", (2, 3), 32)])
def test_same_padding(read, transposed, padding, output):
    (layer,) = read(
        f"in_channels,out_channels,size,kernel,stride,padding,transposed\n3,4,16,7,2,same,{transposed}"
    )
    assert (layer.padding, layer.output_size) == ((padding,), (output,))


def test_an_unknown_column_is_named_in_a_warning(read, caplog):
    assert read(CLEAN.replace("padding\n", "padding,remark\n").replace("x1\n", "x1,slow\n")) == [STEM]
    assert "'remark'" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "net.csv: it is empty"),
        (HEADER, "net.csv: it has no convolutions"),
        ("a,b\n1,2\n", "net.csv:1: expected a CSV table"),
        (
            "title\n" + CLEAN.replace("stride", "strides"),
            "net.csv:2: unknown column 'strides'; did you mean stride",
        ),
        (CLEAN.replace("stride", "size"), "net.csv:1: the column size is there twice"),
        ("name,size,kernel\na,3,3\n", "net.csv:1: the header lacks in_channels, out_channels"),
        (CLEAN + "\nb,3,many,8,3,1,0\n", "net.csv:4: out_channels must be a whole number.*'many'"),
        (CLEAN + '"two\nlines",3,4,8,3,1,0\nb,3,2.5,8,3,1,0\n', "net.csv:5: out_channels must be a whole"),
        (NAME_LAST + '3,8,8x8,3,"b\n4,8,8x8,3,c\n', "net.csv:2: .*closing quote"),
        (NAME_LAST + '3,8,8x8,3,"b\n4,8,8x8,3,"c"\n', "net.csv:2: .*closing quote"),
        (NAME_LAST + '3,8,8x8,3,a\n3,8,8x8,3,"b', "net.csv:3: .*closing quote"),
        (CLEAN + '# see,"below\nb,3,4,8,3,1,0\n', "net.csv:3: .*closing quote"),
        (
            HEADER.replace("padding", "transposed") + f"b,1,1,2,3,{2**32},1\n",
            "net.csv:2: stride 4294967296 is too large",
        ),
        (HEADER + "b,3,1.000,8,3,1,0\n", "net.csv:2: .* could be 1 or 1000"),
        (HEADER + 'b,3,4,"224,224",3,1,0\n', "net.csv:2: size must be whole numbers joined by x"),
        (HEADER + "b,3,4,8,3,1\n", "net.csv:2: this row has 6 cells, but the header has 7"),
        (HEADER + "b,3,4,8,8,3,1,0\n", "net.csv:2: this row has 8 cells"),
        (HEADER + "b,3,4,,3,1,0\n", "net.csv:2: no value for size"),
        (HEADER + "b,3,4,8,3x3,1,0\n", "net.csv:2: kernel has 2 axes, but size 8 has 1"),
        (HEADER + "b,3,4,2x2x2x2,1,1,0\n", "net.csv:2: size must have 1 to 3 axes"),
        (HEADER + "b,3,4,8,3,0,same\n", "net.csv:2: stride must be at least 1"),
        (HEADER + "b,3,4,8,3,1,1:2:3\n", "net.csv:2: padding must be like"),
        (HEADER + "b,3,4,2,3,1,0\n", "net.csv:2: the output is empty"),
        (HEADER.replace("stride", "groups") + "b,3,4,8,3,2,0\n", r"net.csv:2: groups \(2\) must divide"),
        (HEADER.replace("stride", "output_padding") + "b,3,4,8,3,1,0\n", "net.csv:2: .* not transposed"),
        (HEADER.replace("stride", "bias") + "b,3,4,8,3,2,0\n", "net.csv:2: bias must be 0 or 1"),
        pytest.param(HEADER + "b" * 200_000 + ",3,4,8,3,1,0\n", "net.csv:2: field larger", id="long cell"),
        (CLEAN.replace("stem", "é").encode("cp1252"), "net.csv:2: this is not UTF-8"),
        (CLEAN.encode("utf-16"), "net.csv:1: this is not UTF-8"),
    ],
)
def test_bad_input_gets_file_line_and_cause(read, text, message):
    with pytest.raises(WorkloadError, match=message):
        read(text)


def test_a_file_of_another_kind_gets_the_formats_that_are_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("weights", bytes(range(256)))
    with pytest.raises(WorkloadError, match=r"ONNX.*CSV.*benchdnn.*MIOpenDriver.*package\.module:factory"):
        load(str(tmp_path / "model.pt2"))


def test_a_file_past_the_limit_is_refused(read):
    with pytest.raises(WorkloadError, match=r"at most 32 MiB.*ONNX"):
        read(bytes(TEXT_LIMIT + 1))


@given(
    st.text("=+-@'\"#,; \t\r\n\x1b\u202ea×", min_size=1).filter(str.strip),
    st.integers(-3, 3),
    st.integers(-3, 3),
)
def test_written_tables_hold_no_formula_or_control_character_and_read_back(name, before, after):
    layers = [replace(STEM, model=name, name=name, padding=((before, after), (after, before)))]
    text = to_csv(layers)
    assert text.replace("\n", "").isprintable()
    assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(io.StringIO(text)) for cell in row)
    assert read_csv(text, "text", "other") == layers


def test_built_in_workloads(read, tmp_path):
    models = load("models")
    names = list(dict.fromkeys(layer.model for layer in models))
    assert len(names) == 10
    assert [layer for name in names for layer in load(name)] == models == load("models.csv")
    assert sum(layer.count for layer in load("resnet50")) == 53
    assert len(load("hard.csv")) == 6

    (tmp_path / "models").mkdir()
    (tmp_path / "hard.csv").write_text(CLEAN)
    assert load("models") == models
    assert load("hard.csv") == [replace(STEM, model="hard")]
    with pytest.raises(WorkloadError, match="did you mean resnet50"):
        load("resnet5")

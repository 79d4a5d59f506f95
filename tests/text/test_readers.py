"""The same documents from every format and spelling, or a message that names the place."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.messages import UserError
from megatron.text import formats, records
from megatron.text.readers import ReadOptions, read_records

TEXTS = ['"Café," she said; twice.', "two\nlines, 中文\u2028", " padded\t|"]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return text.getvalue()


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [record.text("text") for record in read_records([str(path)], ReadOptions(**options))]


CLEAN = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "UPPER.JSONL": JSONL.replace('"text"', '"Text"'),
    "no-extension": JSONL,
    "gaps.jsonl": "\n" + JSONL.replace("}\n", "}\n \n\ufeff").removesuffix("\ufeff"),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "array.json": json.dumps(ROWS, indent=2),
    "comma.json": json.dumps(ROWS)[:-1] + ",]",
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "a.csv": table(),
    "semicolons.csv": table(";", ("ID", "Text ")),
    "hint.csv": "sep=|\n" + table("|"),
    "title.csv": "Export of Monday,\n\n" + table() + ",\nid,text\n",
    "a.tsv": table("\t"),
}


@pytest.mark.parametrize("name", CLEAN)
def test_formats_encodings_and_compressions(name, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 7)
    text = CLEAN[name]
    for content in (text, text.replace("\n", "\r\n"), *(text.encode(c) for c in ("utf-8-sig", "utf-16", "utf-32"))):
        assert read(tmp_path / name, content) == TEXTS
    assert read(tmp_path / name, text.encode("gb18030"), encoding="gb18030") == TEXTS
    for suffix, library in ((".gz", gzip), (".BZ2", bz2), (".xz", lzma)):
        assert read(tmp_path / f"{name}{suffix}", library.compress(text.encode())) == TEXTS


def test_zstandard(tmp_path):
    zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    frame = zstd.compress(JSONL.encode())
    assert read(tmp_path / "a.jsonl.zst", frame + frame) == TEXTS * 2
    skippable = b"\x50\x2a\x4d\x18" + (4).to_bytes(4, "little") + b"size"  # pzstd begins with one
    assert read(tmp_path / "a.jsonl.zst", skippable + frame) == TEXTS
    for damaged in (frame[:-5], frame[:4] + b"\xff" * 20):
        with pytest.raises(UserError, match=r"a\.jsonl\.zst cannot be read"):
            read(tmp_path / "a.jsonl.zst", damaged)


def test_text_that_begins_like_bzip2_is_text(tmp_path):
    assert read(tmp_path / "a.txt", "BZh is how bzip2 begins.") == ["BZh is how bzip2 begins."]


def test_parquet_and_arrow(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    from pyarrow import ipc, parquet

    rows = arrow.Table.from_pylist([{"id": row["id"], "TEXT": row["text"]} for row in ROWS])
    parquet.write_table(rows, tmp_path / "a.parquet", row_group_size=2)
    for name, open_writer in (("file.arrow", ipc.new_file), ("stream.arrow", ipc.new_stream)):
        with open_writer(tmp_path / name, rows.schema) as writer:
            writer.write_table(rows)
    assert read(tmp_path) == read(tmp_path, other_fields=False) == TEXTS * 3
    last = list(read_records([str(tmp_path / "a.parquet")]))[-1]
    assert (last.fields["id"], last.line) == (2, 3)
    whole = (tmp_path / "a.parquet").read_bytes()
    assert read(tmp_path / "packed", gzip.compress(whole)) == TEXTS
    with pytest.raises(UserError, match=r"cut\.parquet cannot be read"):
        read(tmp_path / "cut.parquet", whole[:-9])


def test_hugging_face_dataset(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False, raising=False)
    (tmp_path / "train.jsonl").write_text(JSONL)
    (tmp_path / "test.jsonl").write_text('{"id": 9, "text": "held out"}\n')
    assert read(f"hf:{tmp_path}") == TEXTS
    assert read(f"hf:{tmp_path}::test") == ["held out"]
    with pytest.raises(UserError, match="absent"):
        read(f"hf:{tmp_path}::absent")


def test_text_splits(tmp_path):
    text = "one\r\n two\r\n \r\n\r\nthree\r\n"
    assert read(tmp_path / "a.txt", text) == ["one\n two\n \n\nthree\n"]
    assert read(tmp_path / "a.txt", text_split="line") == ["one", " two", "three"]
    assert read(tmp_path / "a.txt", text_split="blank-line") == ["one\n two", "three"]
    assert read(tmp_path / "a.txt.gz", gzip.compress(b"a\nb\n")) == ["a\nb\n"]
    assert read(tmp_path / "a.gz", gzip.compress(b"a\nb\n")) == ["a\n", "b\n"]


def test_lists_padded_cells_and_literal_quotes(tmp_path):
    assert read(tmp_path / "a.jsonl", '{"text": ["a", "b"]}\n{"text": null}') == ["a\n\nb", ""]
    assert read(tmp_path / "a.csv", 'id, text\n0,"a"\n1, "a, b"\n2, c\n') == ["a", "a, b", "c"]
    assert read(tmp_path / "a.tsv", 'id\ttext\n1\t"No," he said.\n2\t"Yes"\n') == ['"No," he said.', '"Yes"']
    assert read(tmp_path / "a.tsv", 'text\nA "no".\n"Yes"\n"Go.\nNow."\n') == ['A "no".', '"Yes"', '"Go.', 'Now."']


@pytest.mark.parametrize(("delimiter", "before"), [("\t", 0), ("\t", 20_000), ("|", 0)])
def test_a_quotation_over_two_rows_is_not_taken_for_one_cell(delimiter, before, tmp_path):
    content = ("id\ttext\n" + "0\tYes.\n" * before + '1\t"I shall go.\n2\tDo not wait."\n').replace("\t", delimiter)
    with pytest.raises(UserError, match=rf"(?s)lines {before + 2} to {before + 3}: .*--quoting none.*--quoting csv"):
        read(tmp_path / "a.tsv", content)
    assert read(tmp_path / "a.tsv", quoting="none")[before:] == ['"I shall go.', 'Do not wait."']
    assert read(tmp_path / "a.tsv", quoting="csv")[before:] == [f"I shall go.\n2{delimiter}Do not wait."]


def test_folders_globs_lists_and_standard_input(tmp_path, monkeypatch, capsys):
    (tmp_path / "deep").mkdir()
    for name in ("b.txt", "a,1.txt", "deep/c.txt", "README.md", "photo.png", ".hidden.txt"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["a,1.txt", "b.txt", "deep/c.txt"]
    assert "README.md" in capsys.readouterr().err
    assert read(tmp_path / "a,1.txt") == ["a,1.txt"]
    assert read(f"{tmp_path}/**/c.*, {tmp_path}/b.txt") == ["deep/c.txt", "b.txt"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(JSONL.encode()))))
    assert read("-") == TEXTS
    with pytest.raises(UserError, match="does not exist"):
        read(tmp_path / "*.csv")


REFUSED = {
    "broken.jsonl": (JSONL * 2 + '{"text": "cut\n' + JSONL, "line 7: this is not valid JSON"),
    "broken.json": ('[\n{"text": "a"},\n{"text": b}\n]', "line 3: this is not valid JSON"),
    "cut.json": ('[\n{"text": "a"}', "ends inside the array"),
    "deep.jsonl": ('{"text":' + "[" * 100_000, "line 1: the JSON is nested too deeply"),
    "number.jsonl": ('{"text": "a"}\n{"text": 5}', "line 2: the field 'text' holds 5"),
    "surrogate.jsonl": ('{"text": "\\ud800"}', "line 1: .* not valid Unicode"),
    "other.jsonl": ('{"body": "a"}', "(?s)no field 'text', only 'body'.*--jsonl-keys"),
    "pair.jsonl": ('{"Question": "a", "answer": "b"}', "--prompt-field Question --response-field answer"),
    "twice.jsonl": ('{"Text": "a", "TEXT": "b"}', "could each be 'text'"),
    "gbk.jsonl": ('{"text": "a"}\n{"text": "中文"}'.encode("gbk"), "(?s)line 2: .*--encoding"),
    "latin.txt": ("a\nb\ncafé\n".encode("cp1252"), "(?s)line 3: .*--encoding"),
    "wide.txt": ("no mark".encode("utf-16-le"), "--encoding utf-16-le"),
    "json.txt": (JSONL, "--format json"),
    "commas.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: the row has 3 cells"),
    "quote.csv": ('id,text\n1,"a\n2,b\n', "line 2: the quotes"),
    "value.csv": ("kind,body\nimage,a\ntext,b\ntext,c\n", "no field 'text', only 'kind', 'body'"),
    "twice.csv": ("text,text\na,b\n", "two columns"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot be read"),
    "a.xlsx": (b"PK\x03\x04", "archive"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_malformed_input_gives_clear_errors(name, tmp_path):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message) as caught:
        read(tmp_path / name, content)
    assert name in str(caught.value)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_the_limit_on_a_record(name, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100_000)
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 1000)
    layout = {"a.txt": "%s", "a.jsonl": '"%s"', "a.json": '["%s"]', "a.csv": "text\n%s"}[name]
    assert read(tmp_path / name, layout % ("x" * 90_000)) == ["x" * 90_000]
    with pytest.raises(UserError, match="longer than the limit"):
        read(tmp_path / name, layout % ("x" * 500_000))


values = st.recursive(st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=4)


@settings(max_examples=60)
@given(
    st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), max_size=4), st.integers(1, 30), st.booleans()
)
def test_an_array_is_read_the_same_wherever_the_buffer_ends(rows, size, indented):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "CHUNK_CHARACTERS", size)
        stream = io.StringIO(json.dumps(rows, indent=2 if indented else None))
        assert [record.fields for record in formats.read_json_values(stream, "a.json")] == rows


def test_damaged_files_raise_only_clear_errors(tmp_path):
    draw, refused = random.Random(0), 0
    for _ in range(900):
        name = draw.choice(list(CLEAN))
        content = bytearray(draw.choice([bytes, bytes, gzip.compress, bz2.compress])(CLEAN[name].encode()))
        at = draw.randrange(len(content))
        content[at : at + draw.choice([0, 1, 5, 500])] = draw.choice([b"", b'"', b"\n", b"\0", b",", draw.randbytes(2)])
        try:
            read(tmp_path / name, bytes(content))
        except UserError as error:
            assert name in str(error)
            refused += 1
    assert refused > 300

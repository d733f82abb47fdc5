import pyarrow
import pyarrow.parquet
import pytest

from kdcache import KdcacheError
from kdcache.inputs.scan import scan
from kdcache.inputs.text.kind import TEXT
from kdcache.reading import Reading

ROWS = [('"Fine" she said; well, café', "yes"), ("dull, and long", "no")]
QUOTED = '"""Fine"" she said; well, café"'


def read(path, labels="class", **reading):
    source = TEXT.open(path, labels, Reading(**reading))
    samples = scan(source)
    names = [*samples.classes, None]
    return [
        (source.read(k).decode(), names[x])
        for k, x in zip(samples.keys, samples.labels, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f'text,label\n{QUOTED},yes\n"dull, and long",no\n'),
        ("a.CSV", f"\ufeffID;Label;Sentence\r\n1;yes;{QUOTED}\r\n\r\n2;no;dull, and long\r\n"),
        ("a.csv", f'{QUOTED},yes\n"dull, and long",no'),
        ("a.tsv", f"yes\t{ROWS[0][0]}\r\nno\tdull, and long\r\n"),
        ("a.tsv", f"review\tlabel\n{QUOTED}\tyes\ndull, and long\tno"),
        ("a.csv", f'text,label,split\n{QUOTED},yes,train\nx y,no,test\n"dull, and long",no,train'),
        (
            "a.jsonl",
            '{"text": "\\"Fine\\" she said; well, caf\\u00e9", "label": "yes"}\n'
            '{"label": "no", "text": "dull, and long"}',
        ),
    ],
)
def test_every_way_of_saving_gives_the_same_texts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == ROWS


def test_parquet_shards_beside_a_validation_file(tmp_path):
    for name, (text, label) in zip(
        ("train-0", "train-1", "validation-0"), [*ROWS, ("x", "no")], strict=True
    ):
        pyarrow.parquet.write_table(
            pyarrow.table({"text": [text], "label": [label]}), tmp_path / f"{name}.parquet"
        )
    assert read(tmp_path) == ROWS
    assert read(TEXT.open_held_out(tmp_path, "class", Reading())) == [("x", "no")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ncaf\xe9".encode("latin-1"), "line 2: the text is not UTF-8"),
        ("a.csv", b"text,label\nfine,yes\n ,no", "line 3 is empty"),
        ("a.csv", b"title,body,label\na b,c d,yes", "line 1: which column .* --text-column"),
        ("a.csv", b'text,label\n"open,yes\nnext,no', "line 3: unexpected end"),
        ("a.csv", b"a b,yes\nc, d e,no\nf g,no", "line 2: 3 cells"),
        ("a.txt", b"short\n" + b"a" * 100_001, "line 2 is over the limit of 100,000"),
        ("a.txt", b"a b\t1\nc d\t0", r"name it \.tsv"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 is empty"),
        ("a.zip", b"PK", "There is no text at"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_input_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KdcacheError, match=message):
        read(tmp_path / name)


def test_a_named_column_is_used_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("title,body,label\na b,c d,yes")
    assert read(tmp_path / "a.csv", text_column="body") == [("c d", "yes")]
    with pytest.raises(KdcacheError, match=r"--text-column.*'words'"):
        read(tmp_path / "a.csv", text_column="words")

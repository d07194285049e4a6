"""Files as people really save them."""

import csv
import io
import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lexframe_remote as lfr
from lexframe_remote.datasets import decoding
from lexframe_remote.datasets.prompt_files import read_corpus

PROMPTS = [" Café, “déjà”  vu; ", 'She said "no"']
SAMPLES = {
    "p.txt": "\n".join(PROMPTS) + "\n",
    "p.csv": 'id,prompt\n1," Café, “déjà”  vu; "\n2,"She said ""no"""\n',
    "p.tsv": f"id\tprompt\n1\t{PROMPTS[0]}\n2\t{PROMPTS[1]}\n",
    "p.json": json.dumps(PROMPTS, ensure_ascii=False, indent=1),
    "p.jsonl": "".join(
        json.dumps({"prompt": prompt}, ensure_ascii=False) + "\n" for prompt in PROMPTS
    ),
}
SAVINGS = {
    "plain": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def write_and_read(name, content, **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", lfr.LexFrameWarning)
            return lfr.read_prompts(folder / name, **options)

    return write_and_read


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", SAMPLES)
def test_every_saving_reads_as_the_clean_file(read, name, saving):
    assert [each.text for each in read(name, SAVINGS[saving](SAMPLES[name]))] == PROMPTS


@pytest.mark.parametrize(
    "content",
    [
        "id;prompt\n1;a, b\n",
        "sep=;\nid;prompt\n1;a, b\n",
        'id, PROMPT \n1, "a, b"\n',
        'My prompts, March\n\nid,Text\n1,"a, b"\n,\n',
        'Prompt\nid,prompt\n1,"a, b"\n',
        '"id","prompt",,\n"1","a, b",,\n',
    ],
)
def test_tables_in_other_habits(read, content):
    assert [(each.text, each.columns) for each in read("p.csv", content)] == [("a, b", {"id": "1"})]


def test_json_holds_strings_objects_ids_and_chats(read):
    chat = [{"role": "user", "content": "Hi"}]
    items = ["a", {"id": 3, "Text": "b"}, [5, 6], chat, {"messages": chat}]
    for name, content in [
        ("p.json", json.dumps(items)),
        ("p.jsonl", "\n".join(map(json.dumps, items))),
    ]:
        found = read(name, content)
        assert [item.text for item in found] == ["a", "b", [5, 6], chat, chat] and found[
            1
        ].columns == {"id": 3}
    assert [each.text for each in read("p.json", json.dumps(chat))] == [chat]
    assert read("no_extension", '{"q": "a"}\n', column="q")[0].text == "a"


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("p.csv", "id,prompt\n1,a, b\n", "line 2: 3 cells"),
        ("p.csv", "prompt\na, b\n", "line 2: 2 cells"),
        ("p.csv", 'id,prompt\n1,ok\n2,"open\n3,x\n', "line 3.*Close"),
        ("p.csv", "id,prompt\n1,\n", "line 2.*empty"),
        ("p.csv", "id,question\n1,a\n", "'question'.*--column"),
        ("p.csv", "text,prompt\na,b\n", "line 1: both"),
        ("p.csv", "prompt,prompt\na,b\n", "line 1"),
        ("p.csv", b"PK\x03\x04", "spreadsheet"),
        ("p.jsonl", '"a"\n{"prompt": }\n', "line 2: not valid JSON"),
        ("p.jsonl", '"a"\n{"prompt": null}\n', "line 2: null is no prompt"),
        ("p.json", '{"prompt": "a", "prompt": "b"}', "twice"),
        ("p.json", "[" * 100_000, "deeper than 64"),
        ("p.json", "[" * 70 + "]" * 70, "deeper than 64"),
        (
            "p.csv",
            "id,question,type\n1,Why?,text\n2,How?,text\n",
            "line 1.*'id', 'question', 'type'",
        ),
        ("p.csv", ",question,type\n1,Why?,text\n2,How?,text\n", "'question', 'type'"),
        ("p.tsv", 'prompt\tanswer\n"Well\ta\nPlain\tb\nSix feet 2"\tc\n', "line 2: a quote opens"),
        ("p.csv", "prompt\nStill,\nNo\n", "line 2: 2 cells"),
        ("p.json", '{"a": [{"text": "x"}], "b": [{"text": "y"}]}', "'a', 'b' are all lists"),
        ("p.parquet", b"PAR1\x15\x04", "Parquet"),
        ("p.xls", b"\xd0\xcf\x11\xe0\xa1", "xls spreadsheet"),
        ("p.txt", "\n \n", "no prompts"),
        ("p.txt", "é\n".encode() + b"\xe9\n", "line 2.*mix"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, name, content, cause):
    with pytest.raises(lfr.InputError, match=cause):
        read(name, content)


@pytest.mark.parametrize(
    "name, content, options, expected",
    [
        ("table", "row-id,prompt,answer\n1,Snow is,white\n", {}, ["Snow is"]),
        ("numbers", "1, " * 60, {}, ["1, " * 60]),
        ("p.json", '{"about": "", "tags": ["a"], "rows": [{"prompt": "x"}]}', {}, ["x"]),
        ("p.json", '{"a": [{"q": "x"}], "b": [{"q": "y"}]}', {"column": "b.q"}, ["y"]),
        ("p.txt", "„Fuß“ heißt".encode("cp1252"), {}, ["„Fuß“ heißt"]),
        ("p.txt", "Привет".encode("cp1251"), {"encoding": "cp1251"}, ["Привет"]),
        ("p.txt", "法国的首都".encode("gbk"), {"encoding": "gbk"}, ["法国的首都"]),
        ("p.jsonl", '\ufeff"a"\n\ufeff"b"\n', {}, ["a", "b"]),
    ],
)
def test_other_shapes(read, name, content, options, expected):
    assert [each.text for each in read(name, content, **options)] == expected


@pytest.mark.parametrize(
    "name, content, warning, count",
    [
        ("p.csv", "\ufeffprompt,id\na,1\n\ufeffprompt,id\nb,2\n", "line 3: the header", 2),
        ("table", "id,question\n1,Why?\n", "--input-format", 2),
        ("p.csv", 'prompt,id\n"Well,1\nSix feet 2",2\n', "line 2: a quote opens", 1),
        ("p.txt", "Привет, мир".encode("cp1251").decode("latin-1"), "--encoding", 1),
    ],
)
def test_a_doubtful_file_warns(tmp_path, name, content, warning, count):
    (tmp_path / name).write_text(content, encoding="latin-1" if name == "p.txt" else "utf-8")
    with pytest.warns(lfr.LexFrameWarning, match=warning):
        assert len(lfr.read_prompts(tmp_path / name)) == count


def test_a_corpus_table_and_prose_are_told_apart(tmp_path):
    (tmp_path / "a.csv").write_text('Unnamed: 0,text,user.id\n0,"One, two",x\n1,Three,y\n')
    (tmp_path / "a.raw").write_text("Text\nopens this prose, and more, too.\n")
    (tmp_path / "b.csv").write_text("id,review\n1,Good\n")
    assert read_corpus(tmp_path / "a.csv") == ["One, two", "Three"]
    assert read_corpus(tmp_path / "a.raw") == "Text\nopens this prose, and more, too.\n"
    with pytest.warns(lfr.LexFrameWarning, match=r"read as prose.*--column"):
        read_corpus(tmp_path / "b.csv")


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(decoding, "LARGEST_FILE", 5000)
    with pytest.raises(lfr.InputError, match="larger than 5 kB"):
        read("p.txt", "a\n" * 2501)


def test_a_corpus_is_one_stream_or_documents(tmp_path):
    (tmp_path / "a.raw").write_bytes("[1] one\r\n\r\ntwo".encode("utf-16"))
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n{"text": "two"}')
    assert read_corpus(tmp_path / "a.raw") == "[1] one\n\ntwo"
    assert read_corpus(tmp_path / "a.jsonl") == ["one", "two"]


AWKWARD = st.text(st.sampled_from(list(' ,;\t"\n\\ab=é中😀\u2028')), min_size=1).filter(str.strip)


@settings(max_examples=200)
@given(
    st.lists(AWKWARD, min_size=1, max_size=4),
    st.sampled_from([",", ";", "\t", "json", "jsonl"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_was_written_is_read(read, prompts, form, encoding):
    file = io.StringIO()
    if form.startswith("json"):
        documents = [prompts] if form == "json" else prompts
        file.writelines(json.dumps(document, ensure_ascii=False) + "\n" for document in documents)
    else:
        csv.writer(file, delimiter=form).writerows([("id", "prompt"), *enumerate(prompts)])
    name = f"p.{form if form.startswith('json') else 'csv'}"
    assert [each.text for each in read(name, file.getvalue().encode(encoding))] == prompts


@settings(max_examples=400)
@given(st.sampled_from(list(SAMPLES)), st.integers(0, 60), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_gives_prompts_or_our_error(read, name, at, removed, inserted):
    data = SAMPLES[name].encode()
    try:
        found = read(name, data[:at] + inserted + data[at + removed :])
    except lfr.InputError as error:
        assert name in str(error)
    else:
        assert found and all(item.text for item in found)

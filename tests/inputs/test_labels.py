import pytest

from strop import InputError
from strop.inputs.labels import Labels


@pytest.fixture
def read(tmp_path):
    def read(text, classes=3, name="labels.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return Labels.read(tmp_path / name).for_classes(classes)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "cat\ncafé, bar\n狗",
        "\ufeffcat\r\ncafé, bar\r\n狗\r\n\r\n",
        "cat\rcafé, bar\r狗\r",
        "\n cat \n\ncafé, bar\t\n\n狗\n",
        "# my classes\ncat\ncafé, bar\n狗\n",
        "background\ncat\ncafé, bar\n狗\n",
        "  0  cat\n  1  café, bar\n  2  狗\n",
        "2\t狗\n0\tcat\n1\tcafé, bar\n",
        'id,name\n0,cat\n1,"café, bar"\n2,狗\n',
        "{0: 'cat',\n 1: 'café, bar',\n 2: '狗'}",
        "names:\n  0: cat\n  1: café, bar\n  2: 狗\n",
        "nc: 3\nnames:\n- cat\n- 'café, bar'\n- 狗\n",
        "names: [cat, 'café, bar',\n  狗]\n",
        "['cat',\n 'café, bar',\n '狗',\n]",
        'cat, "café, bar", 狗\r\n',
        '\ufeff["cat",\r\n"café, bar", "狗"]',
        '{"1": "café, bar", "0": "cat", "2": "狗"}',
        '{"cat": 0, "café, bar": 1, "狗": 2}',
        '{"0": ["n01", "cat"], "1": ["n02", "café, bar"], "2": ["n03", "狗"]}',
        '{"model_type": "vit", "id2label": {"0": "cat", "1": "café, bar", "2": "狗"}}',
    ],
)
def test_usual_forms(read, text):
    assert read(text) == {0: "cat", 1: "café, bar", 2: "狗"}


@pytest.mark.parametrize(
    "lines",
    [
        ["1 star", "2 stars", "3 stars"],
        ["0 km", "10 km", "20 km"],
        list("0#1"),
        list("-[:"),
        ["[PAD]", "[UNK]", "a"],
        ["size: S", "size: M", "size: L"],
        ["a", "", "b"],
    ],
)
def test_labels_that_only_look_like_something_else(read, lines):
    assert read("\n".join(lines)) == dict(enumerate(lines))


@pytest.mark.parametrize(
    "text",
    [
        'index,mid,display_name\n0,/m/1,cat\n1,/m/2,"café, bar"\n2,/m/3,狗\n',
        "My classes;\r\n;\r\nName;Class\r\n狗;2\r\n;\r\ncat;0\r\ncafé, bar;1\r\n",
        'label\ncat\n"café, bar"\n狗\n',
        '0,cat\n1,"café, bar"\n2,狗\n',
    ],
)
def test_tables(read, text):
    assert read(text, name="labels.CSV") == {0: "cat", 1: "café, bar", 2: "狗"}


def test_indices_with_gaps_or_from_one(read):
    assert read("0 person\n2 car", 4) == {0: "person", 2: "car"}
    assert read("1 person\n2 car") == {1: "person", 2: "car"}


def test_imagenet_with_and_without_its_background_class(read):
    names = "\n".join(f"class{n}" for n in range(1000))
    assert read(names, 1001)[89] == read(f"background\n{names}", 1000)[88] == "class88"


@pytest.mark.parametrize("text", ["a\nb", "a\nb\nc\nd", "0 a\n1 b", "0 a\n1 b\n2 c\n3 d", ""])
def test_a_wrong_count_is_not_guessed_at(read, text):
    assert read(text) is None


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_what_windows_calls_unicode(read, encoding):
    assert read("cat\r\ncafé\r\n狗", encoding=encoding) == {0: "cat", 1: "café", 2: "狗"}


def test_a_code_page_is_not_guessed_at(read):
    with pytest.raises(InputError, match="not UTF-8"):
        read("cat\ncafé\ndog", encoding="cp1252")


@pytest.mark.parametrize("name", ["data.yaml", "labels.YML", "labels.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "0: zero  # checked\n1: no\n2: 'it''s #2'\n",
        '%YAML 1.1\n---\n- zero\n- no  # not false\n- "it\'s \\x232"\n...\n',
        "---\npath: ../data\ntrain: [a, b, c]\nnames:\n  1: no\n  0: zero\n  2: >-\n    it's\n    #2\nnc: 3\n",
        'imgsz: [640, 640, 3]\nmine: &mine [zero, no, "it\'s #2"]\nnames: *mine\n---\n',
        'names: {0: zero, 1: no, 2: "it\'s #2"}\ndownload: |\n  - x\n  0: y\n',
        '\ufeffzero: 0\r\nno: 1\r\n"it\'s #2": 2\r\n',
        'categories:\n- {id: 2, name: "it\'s #2"}\n- {id: 0, name: zero}\n- {id: 1, name: no}\n',
    ],
)
def test_yaml(read, text, name):
    assert read(text, name=name) == {0: "zero", 1: "no", 2: "it's #2"}
    assert read(text, 4, name) is None


def test_names_in_a_document_stay_as_they_are(read):
    assert read("[007, 1.10, null]", name="a.yaml") == {0: "007", 1: "1.10", 2: "null"}
    assert read('{"0": "{x}", "1": "a,", "2": "\'b\'"}', name="a.json") == {0: "{x}", 1: "a,", 2: "'b'"}
    assert read("# mine\nCLASSES = ('it\\'s',  # first\n 'b', \"c\")\n") == {0: "it's", 1: "b", 2: "c"}


def test_a_map_may_count_from_one_but_its_gaps_are_never_closed(read):
    assert read("{1: a, 2: b, 3: c}", name="a.yaml") == {0: "a", 1: "b", 2: "c"}
    assert read("{1: a, 2: b, 7: c}", name="a.yaml") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names:\n  0: a\n 1: b\n", "line 3"),
        ("path: here\nnc: 3\n", "no list under"),
        ("- a\n---\n- b\n", "2 documents"),
        ("- a: b\n", "itself a list or a map"),
        ("[" * 5000, "not a YAML list"),
    ],
    ids=range(5),
)
def test_yaml_without_labels(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, name="data.yaml")


def test_damaged_json(read):
    with pytest.raises(InputError, match=r"not a JSON list.*line 3"):
        read('["a",\n"b",\n"c"', name="labels.json")

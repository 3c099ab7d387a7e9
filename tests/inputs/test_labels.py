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
    "lines", [["1 star", "2 stars", "3 stars"], ["0 km", "10 km", "20 km"], list("0#1"), ["a", "", "b"]]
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


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_named_as_the_cause(read, encoding):
    with pytest.raises(InputError, match="not UTF-8"):
        read("cat\ncafé\ndog", encoding=encoding)


def test_damaged_json(read):
    with pytest.raises(InputError, match=r"not a JSON list.*line 3"):
        read('["a",\n"b",\n"c"', name="labels.json")

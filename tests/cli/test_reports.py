"""The HTML pages in a browser, and drawings in Graphviz."""

import html
import json
import os
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from strop.backends.cpu import roofline
from tests.aot import devices
from tests.formats.models import model, model_bytes

HOSTILE = [
    "</script><script>document.title='x'</script>",
    "\"'><img src=x onerror=alert(1)>",
    '"]; evil [label="\\N\\l',
    "&amp; &#60;b> {a|b} 数据 😀 \\",
    "<!-- </style></title>\n\x1b\u202e",
]
SHOWN = [*HOSTILE[:-1], r"<!-- </style></title>\n\x1b\u202e"]
TAGS = (
    "html head meta title style body script header section h1 h2 p a strong small span div details summary"
    " svg rect input table thead tbody tr th td button"
)

# Uses the page as a reader would, from a frame around it.
READER = """<iframe src="page.html" width="1280" height="900"></iframe><pre></pre><script>onload = () => {
  const page = frames[0].document, box = [...page.querySelectorAll(".table")].pop();
  const rows = () => [...box.querySelectorAll("tbody tr")].filter((row) => row.offsetHeight);
  const bars = [...page.querySelector("svg").querySelectorAll(".bar")].map((bar) => bar.getBoundingClientRect());
  const facts = { text: box.textContent, heights: bars.map((bar) => bar.height), width: page.body.scrollWidth };
  facts.loose = [...page.querySelectorAll("a")].filter((a) => !page.querySelector(a.getAttribute("href"))).length;
  [...box.querySelectorAll("button")].find((button) => /SNR|Time/.test(button.textContent)).click();
  facts.sorted = rows().map((row) => +row.querySelectorAll("[data-value]")[1].dataset.value.replace("inf", "999"));
  const filter = box.querySelector("input");
  if (filter) {
    filter.value = "LAYER99";
    filter.dispatchEvent(new Event("input"));
  }
  facts.shown = rows().length;
  document.querySelector("pre").textContent = JSON.stringify(facts);
}</script>"""


def chain(path, names, fault=None):
    """Each tensor and its node have one name."""
    steps = (f"t{n + 1} = {'Sin' if n == fault else 'Softmax' if n % 2 else 'Cos'}(t{n})" for n in range(len(names)))
    proto = model(f"(float[8] t0) => (float[8] t{len(names)}) {{ {' '.join(steps)} }}")
    for node, before, name in zip(proto.graph.node, ["t0", *names], names, strict=False):
        node.name, node.input[0], node.output[0] = name, before, name
    proto.graph.output[0].name = names[-1]
    onnx.save(proto, path)


@pytest.fixture
def write_page(shell, monkeypatch):
    monkeypatch.setattr(roofline, "_STREAMED", 1 << 20)
    monkeypatch.setattr(roofline, "_ROUNDS", 1000)

    def write_page(command):
        chain("a&b.onnx", HOSTILE)
        more = ["--seconds", 0] if command == "profile" else ["a&b.onnx", "--backend", "reference"]
        shell.text(command, "a&b.onnx", *more, "--html", "page.html")

    return write_page


def shown(command):
    """A profile has the names of nodes, which are quoted as in errors."""
    return SHOWN if command == "compare" else map(repr, HOSTILE)


def in_a_browser():
    devices.require("chromium")
    Path("reader.html").write_text(READER)
    dom = devices.shell(
        *("chromium", "--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={Path('profile').resolve()}"),
        *["--no-sandbox"] * (os.geteuid() == 0),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
        *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
        *("--dump-dom", Path("reader.html").resolve().as_uri()),
    )
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))


@pytest.mark.parametrize("command", ["compare", "profile"])
def test_a_page_stands_alone_and_names_stay_text(write_page, command):
    write_page(command)
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda name, attributes: tags.append((name, attributes)), text.append
    parser.feed(Path("page.html").read_text(encoding="utf-8"))
    assert {name for name, _ in tags} <= set(TAGS.split())
    assert [name for name, _ in tags].count("script") == 1
    for key, value in (pair for _, attributes in tags for pair in attributes):
        assert not key.startswith(("on", "src"))
        assert key != "href" or re.fullmatch(r"#\w+", value)
    assert [name for name in shown(command) if name not in "".join(text)] == []


@pytest.mark.slow
@pytest.mark.parametrize("command", ["compare", "profile"])
def test_a_browser_shows_the_names_and_the_charts(write_page, command):
    write_page(command)
    facts = in_a_browser()
    assert [name for name in shown(command) if name not in facts["text"]] == []
    assert max(facts["heights"]) > 50
    assert (facts["loose"], facts["sorted"]) == (0, sorted(facts["sorted"]))


@pytest.mark.slow
def test_a_thousand_layers_fit_sort_and_filter(shell):
    names = [f"layer{n}" for n in range(1000)]
    chain("a.onnx", names)
    chain("b.onnx", names, fault=999)
    shell.text("compare", "a.onnx", "b.onnx", "--backend", "reference", "--html", "page.html", status=3)
    facts = in_a_browser()
    assert (len(facts["heights"]), np.argmin(facts["heights"])) == (1000, 999)
    assert facts["width"] <= 1280
    assert facts["sorted"][0] < 0 < facts["sorted"][1]
    assert (facts["loose"], facts["shown"]) == (0, 11)


def drawn(shell, *arguments):
    devices.require("dot")
    Path("graph.dot").write_text(shell.text("inspect", *arguments, "--dot"), encoding="utf-8")
    groups = {"node": [], "edge": [], "cluster": []}
    for group in ElementTree.fromstring(devices.shell("dot", "-Tsvg", "graph.dot")).iterfind(".//{*}g"):
        groups.get(group.get("class"), []).append([text.text for text in group.iterfind("{*}text")])
    return groups


def test_graphviz_draws_names_as_text(shell):
    for name, text in zip(HOSTILE, SHOWN, strict=True):
        chain("net.onnx", [name])
        picture = drawn(shell, "net.onnx")
        assert (len(picture["node"]), len(picture["edge"])) == (3, 2)
        assert [text] in picture["node"]


def test_subgraphs_are_clusters(shell):
    text = """(float[2] x, bool c, int64 n) => (float[2] y) {
        y = Loop <body = body (int64 i, bool go, float[2] v) => (bool again, float[2] w) {
            again = Identity(go)
            w = If <then_branch = t () => (float[2] a) { a = Mul(v, k) },
                    else_branch = e () => (float[2] b) { b = Neg(v) }> (c)
        }> (n, c, x)
    }"""
    Path("net.onnx").write_bytes(model_bytes(text, k=np.float32([2, 0.5])))
    for stage in ("read", "compiled"):
        picture = drawn(shell, "net.onnx", "--graph", stage)
        assert sorted(picture["cluster"]) == [["body"], ["otherwise"], ["then"]]
        assert ("mul", "2 0.5") in [(lines[0], lines[-1]) for lines in picture["node"]]

import html
import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from plait import END, START, Chain, Graph, Workflow
from plait.draw import to_dot, to_mermaid, to_png, to_svg
from plait.errors import MissingExtraError, UsageError

MERMAID = Path(__file__).parents[2] / "node_modules/@mermaid-js/tiny/dist/mermaid.tiny.js"
SVG = "{http://www.w3.org/2000/svg}"

ODD = [
    'say "hi"',
    "end",
    "n1",
    "a --> b; c -> d",
    "[x](y) {z} |w|",
    "<b>bold</b><img src=x onerror=alert(1)>",
    "&amp; &#60; #quot; & #",
    "`**md**` _it_ __b__ ~~s~~",
    "1. one",
    "- item",
    "$$x^2$$",
    "fa:fa-car",
    "%%{init: {'theme': 'dark'}}%%",
    "back\\slash \\N \\G \\n \\",
    "direction LR",
    "style a:#fff;",
    "]]>",
    "www.example.com a@b.co",
    "Zürich 日本 🙂",
    "two\nlines",
    "\x1b[31mred\x00\u202e\ud800",
]
SPELT = {"two\nlines": r"two\nlines", "\x1b[31mred\x00\u202e\ud800": r"\u001b[31mred\u0000\u202e\ud800"}


def random_names(seed):
    chance = random.Random(seed)
    pieces = [*"\"'`\\<>&#;:%$*_~[](){}|-=!.,/@^", "a", "N", "1", "é", "amp", "br", "end", "a b"]
    return sorted({"".join(chance.choices(pieces, k=chance.randint(1, 8))) for _ in range(25)})


NAMES = pytest.mark.parametrize("names", [ODD, random_names(1), random_names(2)], ids=["odd", "random-1", "random-2"])


def declared(names, frame=None):
    """The edges of the `nested` graph, as source, label and target. Graphviz knows a frame by its START and END."""
    shown = [SPELT.get(name, name) for name in names]
    edges = [("START", "", "first"), (frame or "END", "", "END")]
    edges += [("first", f"to {name}", name) for name in shown] + [(name, "", frame or "START") for name in shown]
    return Counter(edges + [(a, "", b) for a, b in zip(["START", *shown], [*shown, "END"], strict=True)])


def read_svg(svg):
    """The edges in one of Graphviz's images, and the titles of its frames."""
    groups = {"graph": [], "cluster": [], "node": [], "edge": []}
    for group in ElementTree.fromstring(svg).iter(f"{SVG}g"):
        lines = [text.text.replace("\xa0", " ").strip() for text in group.findall(f"{SVG}text")]
        groups[group.get("class")].append((group.find(f"{SVG}title").text, lines))
    names = {id: lines[0] for id, lines in groups["node"]}
    edges = [(*title.split("->"), "\n".join(lines)) for title, lines in groups["edge"]]
    return Counter((names[a], label, names[b]) for a, b, label in edges), [lines[0] for _, lines in groups["cluster"]]


@pytest.fixture
def graphviz():
    def draw(dot):
        program = shutil.which("dot") or pytest.skip("needs: apt-get install graphviz")
        done = subprocess.run([program, "-Tsvg"], input=dot, capture_output=True, encoding="utf-8")
        assert (done.returncode, done.stderr) == (0, "")
        return read_svg(done.stdout)

    return draw


@pytest.fixture
def pygraphviz():
    pytest.importorskip("pygraphviz", reason='needs: pip install ".[draw]"')


PAGE = """<meta charset="utf-8"><div id="picture"></div><pre id="result"></pre><script src="%s"></script><script>
mermaid.render("m", %s).then(({svg}) => {
  picture.innerHTML = svg;
  const all = (selector) => [...picture.querySelectorAll(selector)];
  return {
    names: Object.fromEntries(all(".node").map((n) => [n.id.match(/-(n\\d+)-/)[1], n.querySelector("span").innerText])),
    frames: Object.fromEntries(all(".cluster").map((c) => [c.id.match(/n\\d+$/), c.querySelector("span").innerText])),
    edges: all("path[data-edge]").map(({dataset: {id}}) => [id, all(`.label[data-id=${id}] span`)[0]?.innerText ?? ""]),
    tags: [...new Set(all("foreignObject *").map((element) => element.localName))],
  };
}).catch(String).then((found) => (result.textContent = JSON.stringify(found)));
</script>"""


@pytest.fixture
def mermaid(tmp_path):
    """Mermaid itself parses and draws the text, in a real browser."""
    browser = shutil.which("chromium") or pytest.skip("needs: apt-get install chromium")
    if not MERMAID.exists():
        pytest.skip("needs: npm install --no-save --no-package-lock @mermaid-js/tiny@12")

    def draw(text):
        page = tmp_path / "page.html"
        page.write_text(PAGE % (MERMAID.as_uri(), json.dumps(text).replace("<", r"\u003c")))
        options = ["--headless", "--no-sandbox", "--virtual-time-budget=20000", f"--user-data-dir={tmp_path}"]
        options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
        dom = subprocess.run([browser, *options, page.as_uri()], capture_output=True, encoding="utf-8").stdout
        found = json.loads(html.unescape(re.search('<pre id="result">(.*?)</pre>', dom, re.DOTALL)[1]))
        assert isinstance(found, dict), found
        assert set(found["tags"]) <= {"div", "span", "p", "br"}
        names = {id: text.split("\n")[0] for id, text in found["names"].items()} | found["frames"]
        edges = [(*re.findall(r"n\d+", id), label) for id, label in found["edges"]]
        return Counter((names[a], label, names[b]) for a, b, label in edges), [*found["frames"].values()]

    return draw


@NAMES
def test_graphviz_draws_exactly_the_declared_edges_and_names(nested, graphviz, names):
    assert graphviz(to_dot(nested(names))) == (declared(names), [f"in {names[0]}"])


@NAMES
def test_mermaid_draws_exactly_the_declared_edges_and_names(nested, mermaid, names):
    assert mermaid(to_mermaid(nested(names))) == (declared(names, frame := f"in {names[0]}"), [frame])


@NAMES
def test_an_image_needs_no_program_and_no_network(nested, pygraphviz, names, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delattr("socket.socket")
    assert read_svg(to_svg(nested(names))) == (declared(names), [f"in {names[0]}"])


def test_an_image_can_be_a_png(nested, pygraphviz):
    assert to_png(nested(["a"])).startswith(b"\x89PNG")


def test_arrows_say_what_they_carry(graphviz):
    flow = Workflow[dict, dict]()
    for name in "ab":
        flow.add_passthrough(name)
    flow.add_edge(START, "a", fields={"x": "p.q", "y": "r"})
    flow.add_edge("a", "b", data=False)
    flow.add_edge(START, "b", take="s", via=sorted, into="z", control=False)
    flow.add_edge("b", END)
    assert set(graphviz(to_dot(flow.compile()))[0]) == {
        ("START", "x = .p.q\ny = .r", "a"),
        ("a", "order only", "b"),
        ("START", "z = sorted(.s)\ndata only", "b"),
        ("b", "", "END"),
    }


def test_a_nested_graph_can_loop_to_itself(graphviz, mermaid):
    graph = Graph[str, str]()
    graph.add_node("again", Chain[str, str]().then(str.strip))
    graph.add_edge(START, "again")
    graph.add_branch("again", bool, {True: "again", False: END})
    app = graph.compile()
    for edges, _ in (graphviz(to_dot(app)), mermaid(to_mermaid(app))):
        assert edges["END", "True", "START"] == 1 and edges.total() == 5


def test_depth_leaves_nested_graphs_shut(nested, graphviz):
    outer = Chain[str, str]().then(nested(["a"]), name="middle").compile()
    assert [graphviz(to_dot(outer, depth=depth))[1] for depth in (0, 1, 2)] == [[], ["middle"], ["middle", "in a"]]


def test_a_name_too_long_for_graphviz_is_cut(nested, graphviz):
    assert ("x" * 79 + "…", "", "END") in graphviz(to_dot(nested(["x" * 100_000])))[0]


def doubled(levels):
    app = Chain[str, str]().then(str.strip).compile()
    for _ in range(levels):
        app = Chain[str, str]().then(app, name="a").then(app, name="b").compile()
    return app


def test_what_cannot_be_drawn_is_refused_with_the_remedy():
    with pytest.raises(UsageError, match=r"call compile\(\) first"):
        to_mermaid(Graph())
    with pytest.raises(UsageError, match="pass a depth"):
        to_dot(doubled(40))
    with pytest.raises(UsageError, match="0 or more"):
        to_dot(doubled(1), depth=-1)


@pytest.fixture
def notebook():
    """What IPython sends to a notebook for the value of a cell."""
    formatters = pytest.importorskip("IPython.core.formatters", reason="needs: pip install ipython")
    return lambda value: formatters.DisplayFormatter().format(value)[0]


def test_a_notebook_gets_an_image_with_as_many_levels_as_can_be_read(nested, pygraphviz, notebook):
    assert read_svg(notebook(nested(ODD))["image/svg+xml"])[0] == declared(ODD)
    assert 50 < len(read_svg(notebook(doubled(40))["image/svg+xml"])[1]) <= 300


def test_without_the_extra_a_notebook_gets_mermaid(nested, monkeypatch, notebook):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    app = nested(["a"])
    assert notebook(app)["text/vnd.mermaid"] == to_mermaid(app)
    with pytest.raises(MissingExtraError, match=r"\[draw\]"):
        to_svg(app)

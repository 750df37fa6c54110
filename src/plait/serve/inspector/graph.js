// The picture of the graph. Dagre lays out each nested graph by itself, which then is one box of the graph around it.

import { put, svg } from "./dom.js";
import { Graph, layout } from "./vendor/dagre.js";

const ENDS = { __start__: "start", __end__: "end" };
const HEADER = 30;
const MOST_OPEN = 12;
const ruler = new OffscreenCanvas(1, 1).getContext("2d");

export const keyOf = (path) => JSON.stringify(path);

const clip = (text, most = 28) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function widthOf(text, font) {
  ruler.font = `${font} ${getComputedStyle(document.body).fontFamily}`;
  return Math.ceil(ruler.measureText(text).width);
}

export class Picture {
  #boxes = new Map();
  #toggled = new Map();
  #marks = new Map();
  #scale = null;

  /** `onChoose(path)` is called when a node is clicked. */
  constructor(holder, graph, onChoose) {
    Object.assign(this, { holder, graph, onChoose });
    this.#draw();
    new ResizeObserver(() => this.#resize()).observe(holder);
  }

  /** Show how far a run is. `marks` has `{ state, count }` under the key of each node that it has reached. */
  mark(marks) {
    this.#marks = marks;
    for (const [key, { box, counter, name }] of this.#boxes) {
      const { state = "idle", count = 0 } = marks.get(key) ?? {};
      counter.textContent = count > 1 ? `×${count.toLocaleString()}` : "";
      if (box.dataset.state === state) continue;
      box.dataset.state = state;
      box.ariaLabel = state === "idle" ? name : `${name}, ${state}`;
    }
  }

  /** Enlarge by a factor, or with none, fit the whole graph. */
  zoom(factor) {
    this.#scale = factor ? Math.min(3, Math.max(0.1, (this.#scale ?? this.#fitting()) * factor)) : null;
    this.#resize();
  }

  #fitting() {
    const { width, height } = this.holder.getBoundingClientRect();
    return Math.max(0.45, Math.min(1.15, (width - 24) / this.size.width, (height - 24) / this.size.height));
  }

  #resize() {
    const scale = this.#scale ?? this.#fitting();
    for (const side of ["width", "height"]) this.image.setAttribute(side, this.size[side] * scale);
  }

  #draw() {
    this.#boxes.clear();
    const { element, width, height } = this.#arrange(this.graph, []);
    const shape = { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" };
    const arrow = svg("marker", shape, svg("path", { d: "M0 0 8 4 0 8z" }));
    this.size = { width, height };
    put(this.holder, (this.image = svg("svg", { viewBox: `0 0 ${width} ${height}` }, arrow, element)));
    this.#resize();
    this.mark(this.#marks);
  }

  #arrange(graph, path) {
    const plan = new Graph({ multigraph: true });
    plan.setGraph({ rankdir: "LR", ranksep: 34, nodesep: 22, edgesep: 14, marginx: 12, marginy: 14 });
    const parts = new Map(graph.nodes.map((node) => [node.name, this.#node(node, [...path, node.name])]));
    for (const [name, end] of Object.entries(ENDS)) parts.set(name, terminal(end));
    // Dagre keeps nodes in plain objects, where a name such as "constructor" would not be safe.
    const ids = new Map([...parts.keys()].map((name, index) => [name, `n${index}`]));
    for (const [name, { width, height }] of parts) plan.setNode(ids.get(name), { width, height });
    for (const edge of linksOf(graph)) {
      const room = edge.label && { width: widthOf(edge.label, "11px"), height: 14, labelpos: "c" };
      plan.setEdge(ids.get(edge.source), ids.get(edge.target), { edge, ...room }, edge.style);
    }
    layout(plan);
    for (const [name, { element, width, height }] of parts) {
      const { x, y } = plan.node(ids.get(name));
      element.setAttribute("transform", `translate(${x - width / 2} ${y - height / 2})`);
    }
    const lines = plan.edges().map((id) => line(id.v === id.w ? loopUnder(plan.node(id.v), plan.edge(id)) : plan.edge(id)));
    const { width, height } = plan.graph();
    return { element: svg("g", {}, lines, [...parts.values()].map((part) => part.element)), width, height };
  }

  #node(node, path) {
    const key = keyOf(path);
    const isOpen = node.graph && (this.#toggled.get(key) ?? (path.length < 2 && node.graph.nodes.length <= MOST_OPEN));
    const inner = isOpen ? this.#arrange(node.graph, path) : null;
    const name = (node.graph ? (isOpen ? "▾ " : "▸ ") : "") + clip(node.name);
    const note = inner ? "" : noteOn(node);
    const width = Math.max(widthOf(name, "600 13px") + 38, widthOf(note, "11px") + 24, inner?.width ?? 76);
    const height = inner ? inner.height + HEADER - 6 : 46;
    const counter = svg("text", { class: "count", x: width - 2, y: -5 });
    const act = () => {
      if (!node.graph) return this.onChoose(path);
      this.#toggled.set(key, !isOpen);
      this.#draw();
      this.#boxes.get(key).box.focus();
    };
    const onkeydown = (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), act());
    const box = svg(
      "g",
      { class: inner ? "node open" : "node", role: "button", tabindex: 0, onclick: act, onkeydown },
      svg("title", {}, `${node.name}: ${node.input_type} → ${node.output_type}`),
      svg("rect", { width, height, rx: 9 }),
      svg("circle", { cx: 15, cy: 16, r: 3.5 }),
      svg("text", { class: "name", x: 25, y: 20.5 }, name),
      svg("text", { class: "note", x: 12, y: 36 }, note),
      counter,
    );
    this.#boxes.set(key, { box, counter, name: node.name });
    inner?.element.setAttribute("transform", `translate(${(width - inner.width) / 2} ${HEADER - 6})`);
    return { element: svg("g", {}, box, inner?.element), width, height };
  }
}

function noteOn(node) {
  const kind = node.kind === "function" ? clip(node.output_type, 18) : node.kind;
  const pauses = (node.interrupt_before && "pauses before") || (node.interrupt_after && "pauses after");
  return [node.private ? "private" : kind, node.gives_stream && "stream", pauses].filter(Boolean).join(" · ");
}

function terminal(name) {
  const dot = svg("circle", { class: `terminal ${name}`, cx: 7, cy: 7, r: 6 }, svg("title", {}, name));
  return { element: svg("g", {}, dot), width: 14, height: 14 };
}

/** One link of each style between two nodes, however many fields it carries. An arm is labelled with its choice. */
function linksOf(graph) {
  const links = new Map();
  for (const { source, target, conditional, control } of graph.edges) {
    const style = conditional ? "arm" : control ? "plain" : "data";
    const arms = conditional ? graph.branches.filter((each) => each.source === source).flatMap((each) => each.targets) : [];
    const label = clip(arms.flatMap(([choice, to]) => (to === target && choice !== to ? [choice] : [])).join(", "), 20);
    links.set(keyOf([source, target, style]), { source, target, style, label });
  }
  return links.values();
}

/** Dagre leaves room for a link from a node to itself, but its points do not meet the node. */
function loopUnder({ x, y, height }, { edge }) {
  const bottom = y + height / 2;
  const points = [[14, 0], [24, 24], [-24, 24], [-14, 0]].map(([right, down]) => ({ x: x + right, y: bottom + down }));
  return { points, edge, x, y: bottom + 34 };
}

/** A smooth line that dagre's points pull on. */
function line({ points, edge, x, y }) {
  let d = `M${points[0].x} ${points[0].y}`;
  for (let index = 1; index < points.length - 1; index++) {
    const [here, next] = [points[index], points[index + 1]];
    const to = index === points.length - 2 ? next : { x: (here.x + next.x) / 2, y: (here.y + next.y) / 2 };
    d += `Q${here.x} ${here.y} ${to.x} ${to.y}`;
  }
  const label = edge.label && svg("text", { class: "choice", x, y: y + 4 }, edge.label);
  return [svg("path", { class: `edge ${edge.style}`, d, "marker-end": "url(#arrow)" }), label || null];
}

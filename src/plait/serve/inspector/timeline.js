// The list of a run's steps. Only the rows in view exist, and their pages are fetched as they come into view.

import { h, perFrame, put, showPath, showSeconds } from "./dom.js";

const ROW = 30;
const PAGE = 100;

export class Timeline {
  #rows = h("div", { class: "rows" });
  #sheet = h("div", { class: "sheet" }, this.#rows);
  #draw = perFrame(() => this.#drawNow());
  #pages;

  /** `onChoose(number)` is called when a step is chosen, by mouse or by keyboard. */
  constructor(holder, onChoose) {
    Object.assign(this, { holder, onChoose });
    holder.append(this.#sheet);
    holder.addEventListener("scroll", this.#draw);
    holder.addEventListener("keydown", (event) => this.#onKey(event));
    // Rows are replaced as a run goes, so one may not last from a press to its release.
    holder.addEventListener("pointerdown", ({ target }) => this.choose(target.closest(".row")?.ariaPosInSet));
    new ResizeObserver(this.#draw).observe(holder);
    this.open(null);
  }

  /** Turn to another run. `load(start, count)` gives the steps after the first `start`. */
  open(load) {
    Object.assign(this, { load, count: 0, slowest: 0, chosen: 0 });
    this.#pages = new Map();
    this.grow(0, 0);
  }

  /** The run now has `count` steps. A reader at the end of the list stays there, if it `follows`. */
  grow(count, slowest, follows = false) {
    const { scrollTop, clientHeight } = this.holder;
    const isAtEnd = scrollTop + clientHeight >= (this.count - 1) * ROW;
    Object.assign(this, { count, slowest });
    this.#sheet.style.height = `${count * ROW}px`;
    if (follows && isAtEnd) this.holder.scrollTop = count * ROW;
    this.#draw();
  }

  choose(number) {
    if (!number || !this.count) return;
    this.chosen = Math.max(1, Math.min(this.count, number));
    const { scrollTop, clientHeight } = this.holder;
    this.holder.scrollTop = Math.min((this.chosen - 1) * ROW, Math.max(scrollTop, this.chosen * ROW - clientHeight));
    this.#draw();
    this.onChoose(this.chosen);
  }

  clear() {
    this.chosen = 0;
    this.#draw();
  }

  #onKey(event) {
    const page = Math.floor(this.holder.clientHeight / ROW);
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
    if (!(event.key in moves)) return;
    event.preventDefault();
    this.choose(Math.max(1, this.chosen + moves[event.key]));
  }

  /** A step, if it is at hand. A page is asked for again once the run has more steps for it. */
  #step(index) {
    const start = index - (index % PAGE);
    const page = this.#pages.get(start) ?? { steps: [], asked: 0 };
    if (index >= page.asked) {
      this.#pages.set(start, Object.assign(page, { asked: this.count }));
      const keep = (steps) => {
        if (steps.length > page.steps.length) page.steps = steps;
        this.#draw();
      };
      this.load(start, PAGE).then(keep, () => (page.asked = 0));
    }
    return page.steps[index - start];
  }

  #drawNow() {
    const first = Math.max(0, Math.floor(this.holder.scrollTop / ROW) - 5);
    const length = Math.min(this.count - first, Math.ceil(this.holder.clientHeight / ROW) + 10);
    this.#rows.style.translate = `0 ${first * ROW}px`;
    put(this.#rows, Array.from({ length }, (_, index) => this.#row(first + index + 1, this.#step(first + index))));
    this.holder.setAttribute("aria-activedescendant", this.chosen ? `step-${this.chosen}` : "");
  }

  #row(number, step) {
    const place = { "aria-posinset": number, "aria-setsize": this.count, "aria-selected": String(number === this.chosen) };
    const row = h("div", { id: `step-${number}`, class: "row", role: "option", ...place }, h("span", {}, number));
    if (!step) return row;
    const bar = h("i");
    bar.style.width = `${Math.max(2, (44 * step.seconds) / (this.slowest || 1))}px`;
    row.append(
      h("span", { class: "what" }, showPath(step.path), step.kind !== "node" && h("small", {}, ` ${step.kind} ${step.name}`)),
      h("span", { class: "quiet" }, step.preview ?? h("span", { class: "absent" }, "private")),
      h("span", {}, step.usage && (step.usage.input_tokens + step.usage.output_tokens).toLocaleString()),
      h("span", { class: "time" }, showSeconds(step.seconds), h("span", {}, bar)),
    );
    return row;
  }
}

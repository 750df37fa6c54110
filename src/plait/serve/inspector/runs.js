// The list of runs, newest first, a page at a time.

import { badge, h, shortId, showTime, update } from "./dom.js";

export const linkTo = (id) => `#${new URLSearchParams({ run: id })}`;

export class RunList {
  #runs = [];
  #more = false;
  #pages = 1;
  #current = null;

  /** `load(query)` gives `{ runs, more }`. */
  constructor(holder, filter, load) {
    Object.assign(this, { holder, filter, load });
    filter.addEventListener("change", () => this.#show(1));
  }

  async refresh() {
    const [status, runs] = [this.filter.value, []];
    let more = true;
    for (let page = 0; more && page < this.#pages; page++) {
      const found = await this.load({ ...(status && { status }), ...(page && { after: runs.at(-1).run_id }) });
      runs.push(...found.runs);
      more = found.more;
    }
    if (status !== this.filter.value) return;
    [this.#runs, this.#more] = [runs, more];
    this.#draw();
  }

  point(id) {
    this.#current = id;
    this.#draw();
  }

  #show(pages) {
    this.#pages = pages;
    this.refresh().catch(() => {}); // the next poll reports it
  }

  #draw() {
    const focused = this.holder.querySelector("a:focus")?.hash;
    update(this.holder, [this.#runs, this.#more, this.#current], () => [
      this.#runs.map((run) => this.#link(run)),
      !this.#runs.length && h("p", { class: "quiet" }, this.filter.value ? `None is ${this.filter.value}.` : "No runs yet."),
      this.#more && h("button", { class: "link", onclick: () => this.#show(this.#pages + 1) }, "Older runs"),
    ]);
    [...this.holder.querySelectorAll("a")].find((link) => link.hash === focused)?.focus({ preventScroll: true });
  }

  #link({ run_id: id, status, created, conversation }) {
    const note = [showTime(created), conversation && shortId(conversation)].filter(Boolean).join(" · ");
    const place = { href: linkTo(id), "aria-current": id === this.#current && "page" };
    return h("a", place, h("code", {}, shortId(id)), badge(status), h("small", {}, note));
  }
}

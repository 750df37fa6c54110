// What this page knows of a run that it drives, folded from the run's events.

import { keyOf } from "./graph.js";
import { absence, asText } from "./values.js";

const MOST_STREAMS = 20;

export class Live {
  /** The visits that have started and not ended, by number. */
  running = new Map();
  /** The latest streams, each with its node's `path` and its `text` so far. */
  streams = new Map();
  /** Steps and details in the server's own form. They stand in for the store's when there is none. */
  steps = [];
  details = { status: "running", created: new Date().toISOString(), interrupts: [], running: [], steps: 0, slowest: 0 };
  counts = new Map();
  isOpen = true;

  add(name, event) {
    if (name === "run" || name === "outcome") Object.assign(this.details, event);
    else if (name === "start") this.#start(event);
    else if (name === "chunk") this.#streamOf(event).text += asText(event.chunk);
    else if (name === "emitted") this.#streamOf(event).text += `${asText(event.value)}\n`;
    else if (name === "discarded") this.streams.delete(event.visit);
    else if (name === "end" || name === "answered") this.#end(event);
    else if (name === "error") this.#fail(event);
    else if (name === "result") this.details.output = event.output;
  }

  close() {
    this.isOpen = false;
    this.running.clear();
  }

  #start({ visit, path, input }) {
    this.running.set(visit, { path, input, began: performance.now() });
    if (!path.length) this.details.input = input;
  }

  #streamOf({ visit, path }) {
    if (!this.streams.has(visit)) this.streams.set(visit, { path, text: "" });
    if (this.streams.size > MOST_STREAMS) this.streams.delete(this.streams.keys().next().value);
    return this.streams.get(visit);
  }

  #end({ visit, path, output: given }) {
    const { input, began = performance.now() } = this.running.get(visit) ?? {};
    const output = absence(given) === "streamed" ? (this.streams.get(visit)?.text ?? given) : given;
    this.running.delete(visit);
    if (!path.length) this.details.output = output;
    if (!path.length || ["paused", "discarded"].includes(absence(output))) return;
    const [number, seconds] = [this.steps.length + 1, (performance.now() - began) / 1000];
    const preview = absence(output) === "private" ? null : asText(output).slice(0, 160);
    const usage = output?.usage?.input_tokens == null ? null : output.usage;
    this.steps.push({ number, path, kind: "node", seconds, preview, usage, input, output });
    this.counts.set(keyOf(path), { path, count: (this.counts.get(keyOf(path))?.count ?? 0) + 1, last: number });
    Object.assign(this.details, { steps: number, slowest: Math.max(seconds, this.details.slowest) });
  }

  #fail({ visit, path, error }) {
    this.running.delete(visit);
    if (path.length && error.type !== "CancelledError") this.culprit ??= path;
    if (!path.length) this.details.failure = { kind: error.type, message: error.message, path: this.culprit ?? [] };
  }
}

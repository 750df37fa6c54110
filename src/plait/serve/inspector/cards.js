// The cards beside the graph: what a run asks for, and what it and its steps hold.

import { parse } from "./api.js";
import { h, showPath, showSeconds, showTime } from "./dom.js";
import { schemaForm } from "./form.js";
import { showValue } from "./values.js";

const LIVE_TAIL = 4000;
const NOTHING = { type: "null" };

const card = (style, title, ...body) => h("section", { class: `card ${style}` }, h("h2", {}, title), body);

const part = (title, value) => [h("h3", {}, title), h("div", { class: "value" }, showValue(value))];

export function signInCard(submit) {
  const input = h("input", { type: "password", autocomplete: "off", required: true });
  const extra = h("label", {}, h("span", {}, "The server's token"), input);
  const form = schemaForm({ schema: NOTHING, action: "Sign in", extra, submit: () => submit(input.value.trim()) });
  return card("", "For the operator", form);
}

/** `openapi` has the schema of the input. With a store, the run may be part of a conversation. */
export function startCard(openapi, hasStore, submit) {
  const { $ref } = openapi.paths["/operator/runs"].post.requestBody.content["application/json"].schema;
  const schema = openapi.components.schemas[$ref.split("/").pop()].properties.input;
  const talk = h("input", { placeholder: "a name, to keep the state from run to run" });
  const extra = hasStore && h("label", {}, h("span", {}, "conversation", h("small", {}, " optional")), talk);
  const send = (input) => submit({ input, conversation: talk.value || undefined });
  return card("", "Input", schemaForm({ schema, root: openapi, label: "input", action: "Start", extra, submit: send }));
}

/** A form for each open question, and one to go on where no answer is needed. `resume(body)` sends them. */
export function askCards({ status, interrupts, failure, state }, resume, canResume) {
  const questions = interrupts.filter((each) => each.kind === "dynamic");
  const stops = interrupts.filter((each) => each.kind !== "dynamic");
  const cards = status === "running" ? [] : questions.map((question) => questionCard(question, resume));
  const form = canResume && resumeForm(state, resume);
  if (status === "failed") {
    const text = h("p", { class: "text" }, failure?.message || `${failure?.kind ?? "An error"}; the server's log has the rest.`);
    cards.unshift(card("failed", ["Failed", where(failure?.path)], text, form));
  } else if (status === "paused" && stops.length) {
    const say = ({ kind, path }) => (kind === "external" ? "On request" : `${kind === "before" ? "Before" : "After"} ${showPath(path)}`);
    cards.push(card("paused", "Paused", [...new Set(stops.map(say))].map((text) => h("p", {}, text)), form));
  } else if (canResume && ["queued", "cancelled", "crashed"].includes(status)) {
    cards.push(card("", { queued: "Ready to go on", cancelled: "Cancelled", crashed: "Its process has died" }[status], form));
  }
  return cards;
}

const where = (path) => path?.length > 0 && h("small", {}, showPath(path));

function questionCard({ id, path, info, expects, deadline, default: fallback }, resume) {
  const submit = (answer) => resume({ answers: { [id]: answer } });
  const form = schemaForm({ schema: expects, label: "answer", action: "Send", submit });
  const due = deadline && h("small", {}, `With no answer by ${showTime(deadline)}, it is ${JSON.stringify(fallback)}.`);
  return card("paused", ["Waiting for you", where(path)], h("div", { class: "question" }, showValue(info)), form, due);
}

function resumeForm(state, resume) {
  const input = h("textarea", { class: "code", rows: 2, placeholder: '{"field": "new value"}', "aria-label": "New fields" });
  const extra = state != null && h("details", {}, h("summary", {}, "Edit the state first"), input);
  const submit = () => resume(input.value.trim() ? { state: parse(input.value) } : {});
  return schemaForm({ schema: NOTHING, action: "Resume", extra, submit });
}

export function stepCard(step, { close, fork }) {
  const { usage } = step;
  const facts = [
    showSeconds(step.seconds),
    usage && `${usage.input_tokens.toLocaleString()} tokens in, ${usage.output_tokens.toLocaleString()} out`,
    step.finished && showTime(step.finished),
  ];
  const from = (source) => (source === "__start__" ? "Input" : `Input from ${source}`);
  return card(
    "chosen",
    [`Step ${step.number}`, where(step.path), h("button", { class: "link", onclick: close }, "Close")],
    h("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    step.input !== undefined && part("Input", step.input),
    Object.entries(step.inputs ?? {}).map(([source, value]) => part(from(source), value)),
    part("Output", step.output),
    step.state != null && part("State afterwards", step.state),
    fork && h("div", { class: "buttons" }, h("button", { onclick: fork }, "Fork from here")),
  );
}

export function liveCard(streams) {
  const tail = (text) => (text.length > LIVE_TAIL ? `…${text.slice(-LIVE_TAIL)}` : text);
  const show = ({ path, text }) => [h("h3", { class: "path" }, showPath(path)), h("div", { class: "value text" }, tail(text))];
  return streams.length > 0 && card("live", "Streaming", streams.map(show));
}

export function summaryCard({ status, input, output, state }) {
  return card(
    "",
    status === "done" ? "Result" : "Run",
    status === "done" && part("Output", output ?? null),
    part("Input", input ?? null),
    state != null && part("State", state),
  );
}

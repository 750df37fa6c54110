// Showing a JSON value: text as text, messages as a conversation, and the rest as a tree that opens on demand.

import { h } from "./dom.js";

const BATCH = 50;
const LONGEST = 4000;
const ABSENT = ["private", "pruned", "streamed", "paused", "discarded"];

const isBranch = (value) => value !== null && typeof value === "object" && !JSON.isRawJSON?.(value);

export const isMessage = (value) => typeof value?.role === "string" && Array.isArray(value.parts);

export const absence = (value) =>
  isBranch(value) && Object.keys(value).length === 1 && ABSENT.includes(value.absent) ? value.absent : null;

/** A value as plain text, for a line of the timeline or a chunk of a stream. */
export function asText(value) {
  if (isMessage(value)) return value.parts.filter((part) => typeof part === "string").join("");
  return typeof value === "string" ? value : JSON.stringify(value);
}

export function showValue(value, depth = 0) {
  if (absence(value)) return h("span", { class: "absent" }, value.absent);
  if (typeof value === "string") return showText(value);
  if (isMessage(value)) return showMessage(value, depth);
  if (!isBranch(value) || !Object.keys(value).length) return h("span", { class: "literal" }, JSON.stringify(value));
  const size = Object.keys(value).length;
  if (depth < 2) return showEntries(value, depth);
  const summary = `${size} ${Array.isArray(value) ? "item" : "field"}${size === 1 ? "" : "s"}`;
  const open = ({ target }) => target.childElementCount === 1 && target.append(showEntries(value, depth));
  return h("details", { ontoggle: open }, h("summary", {}, summary));
}

function showText(text) {
  if (!text) return h("span", { class: "literal" }, '""');
  const shown = h("span", { class: "text" }, text.slice(0, LONGEST));
  const rest = `Show all ${text.length.toLocaleString()} characters`;
  if (text.length > LONGEST) shown.append(more(rest, () => shown.replaceChildren(text)));
  return shown;
}

function showEntries(value, depth) {
  const entries = Object.entries(value);
  const isChat = Array.isArray(value) && value.every(isMessage);
  const list = h("div", { class: isChat ? "chat" : "entries" });
  const add = (start) => {
    for (const [key, item] of entries.slice(start, start + BATCH)) {
      const isBlock = isBranch(item) && !absence(item) && Object.keys(item).length > 0 && depth < 1;
      if (!isChat) list.append(h("span", { class: "key" }, key));
      list.append(h("div", { class: isBlock && !isChat ? "block" : null }, showValue(item, depth + 1)));
    }
    const left = entries.length - start - BATCH;
    if (left > 0) list.append(more(`${left.toLocaleString()} more`, () => add(start + BATCH)));
  };
  add(0);
  return list;
}

function showMessage(message, depth) {
  const showPart = (part) => {
    if (typeof part === "string") return showText(part);
    if (typeof part?.arguments === "string") return h("code", {}, `${part.name}(${part.arguments})`);
    if (typeof part?.text === "string") return h("i", { class: "quiet" }, showText(part.text));
    if (part?.media_type) return h("span", { class: "absent" }, `${part.media_type} ${part.name || part.url}`);
    return showValue(part, depth + 2);
  };
  const role = [message.role, message.name, message.is_error && "error"].filter(Boolean).join(" · ");
  return h("div", { class: "message" }, h("b", {}, role), message.parts.map(showPart));
}

function more(label, show) {
  const onclick = ({ target }) => {
    target.remove();
    show();
  };
  return h("button", { type: "button", class: "link", onclick }, label);
}

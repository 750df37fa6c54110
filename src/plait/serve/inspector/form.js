// Forms made from a JSON schema. Each control is `{ element, read }`, where `read()` gives its value.

import { parse } from "./api.js";
import { h, put } from "./dom.js";

const DEEPEST = 4;

/**
 * A form for one value. `root` is the document that `$ref`s point into. If `submit(value)` throws, its message is shown.
 * A plain yes or no is asked with two buttons, and any other answer is sent with the one that `action` names.
 */
export function schemaForm({ schema, root = schema, label, action, submit, extra }) {
  const fault = h("p", { class: "fault", role: "alert", hidden: true });
  const buttons = h("div", { class: "buttons" });
  const control = controlFor(schema ?? {}, { root, label, depth: 0, required: true, onKind: showButtons });

  function showButtons(kind) {
    const button = (text, value, style) => h("button", { class: style, value }, text);
    put(buttons, kind === "boolean" ? [button("Yes", "true", "primary"), button("No", "false")] : button(action, null, "primary"));
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (form.ariaBusy) return;
    [form.ariaBusy, fault.hidden] = ["true", true];
    try {
      await submit(event.submitter?.value ? parse(event.submitter.value) : control.read());
    } catch (error) {
      [fault.textContent, fault.hidden] = [error.message, false];
    }
    form.ariaBusy = null;
  }

  const form = h("form", { onsubmit }, control.element, extra, fault, buttons);
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || buttons.childElementCount > 1) return;
    if (event.ctrlKey || event.metaKey) form.requestSubmit();
  });
  return form;
}

function resolve(schema, root) {
  if (!schema.$ref?.startsWith("#")) return schema;
  const { $ref, ...own } = schema;
  return { ...$ref.split("/").slice(1).reduce((found, key) => found?.[key], root), ...own };
}

function controlFor(given, place) {
  const schema = resolve(given, place.root);
  const choices = (schema.anyOf ?? schema.oneOf)?.map((each) => resolve(each, place.root));
  if (choices && place.depth < DEEPEST) return union(schema, choices, place);
  const options = schema.enum ?? ("const" in schema ? [schema.const] : null);
  const kind = options ? "enum" : schema.type;
  place.onKind?.(kind);
  if (options) return select(schema, options, place);
  if (kind === "boolean") return place.depth ? select(schema, [true, false], place) : { element: null };
  if (kind === "null") return { element: null, read: () => null };
  if (kind === "string") return text(schema, place);
  if (kind === "integer" || kind === "number") return number(schema, place);
  return schema.properties && place.depth < DEEPEST ? fields(schema, place) : json(schema, place);
}

/** A control with its label. An optional one that is left empty gives `undefined`, so its field is not sent. */
function labelled(input, schema, { label, required }, convert) {
  const hint = schema.description && h("small", {}, schema.description.split("\n")[0]);
  const name = h("span", {}, label, !required && h("small", {}, " optional"));
  const read = () => (input.value === "" && !required ? undefined : convert(input.value));
  return { element: h("label", {}, name, input, hint), read };
}

function text(schema, place) {
  const input = h("textarea", { rows: place.depth ? 1 : 3, placeholder: schema.default ?? schema.format });
  return labelled(input, schema, place, String);
}

function number(schema, place) {
  const { minimum: min, maximum: max, default: placeholder } = schema;
  const step = schema.type === "integer" ? 1 : "any";
  const input = h("input", { type: "number", step, min, max, placeholder, required: place.required });
  return labelled(input, schema, place, (typed) => (/^-?[1-9]\d*$/.test(typed) ? parse(typed) : Number(typed)));
}

function select(schema, options, place) {
  const name = (option) => (typeof option === "boolean" ? (option ? "yes" : "no") : String(option));
  const blank = h("option", { value: "" }, schema.default == null ? "" : `${name(schema.default)} (default)`);
  const rest = options.map((option, value) => h("option", { value }, name(option)));
  const input = h("select", { required: place.required }, (options.length > 1 || !place.required) && blank, rest);
  return labelled(input, schema, place, (index) => options[index]);
}

function json(schema, place) {
  const placeholder = { array: "JSON, such as [ … ]", object: "JSON, such as { … }" }[schema.type] ?? 'JSON, such as "yes"';
  const input = h("textarea", { class: "code", rows: 2, spellcheck: "false", placeholder, required: place.required });
  return labelled(input, schema, place, (typed) => {
    try {
      return parse(typed);
    } catch (error) {
      throw new Error(`${place.label} is not JSON: ${error.message}`);
    }
  });
}

function fields(schema, place) {
  const controls = Object.entries(schema.properties).map(([label, field]) => {
    const required = place.required && Boolean(schema.required?.includes(label));
    return [label, controlFor(field, { root: place.root, label, depth: place.depth + 1, required })];
  });
  const read = () => {
    const given = controls.map(([name, control]) => [name, control.read()]).filter(([, value]) => value !== undefined);
    return given.length || place.required ? Object.fromEntries(given) : undefined;
  };
  const legend = place.depth > 0 && h("legend", {}, place.label);
  return { element: h("fieldset", {}, legend, controls.map(([, control]) => control.element)), read };
}

function union(schema, choices, place) {
  const offered = choices.filter((choice) => place.required || choice.type !== "null");
  const inner = (choice) => controlFor({ default: schema.default, description: schema.description, ...choice }, place);
  if (offered.length === 1) return inner(offered[0]);
  const names = { string: "text", boolean: "yes or no", null: "nothing", array: "a list" };
  const options = offered.map((each, value) => h("option", { value }, each.title ?? names[each.type] ?? each.type ?? "JSON"));
  const holder = h("div");
  let control;
  const choose = (index) => put(holder, (control = inner(offered[index])).element);
  const chooser = h("select", { onchange: () => choose(chooser.value) }, options);
  choose(0);
  const element = h("div", { class: "union" }, h("label", { class: "as" }, `${place.label} as`, chooser), holder);
  return { element, read: () => control.read() };
}

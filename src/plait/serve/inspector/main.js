// The inspector: which run is in view, what is known of it, and what the operator's actions do.

import { call, events, runPath, signIn } from "./api.js";
import { askCards, liveCard, signInCard, startCard, stepCard, summaryCard } from "./cards.js";
import { $, badge, h, perFrame, put, shortId, showPath, showTime, update } from "./dom.js";
import { keyOf, Picture } from "./graph.js";
import { Live } from "./live.js";
import { linkTo, RunList } from "./runs.js";
import { Timeline } from "./timeline.js";

const POLL_MS = 1000;
const EAGER_POLL_MS = 250;

/** The runs that this page has driven, by id. With no store, they are all that there is to show. */
const lives = new Map();
/** The run in view, with its `details` from the store. A new object for each run, so a late reply harms no other. */
let view = { id: null };
let graph, hasStore, openapi, picture, timeline, runList;

const detailsOf = ({ id, details }) => (hasStore ? details : lives.get(id)?.details);

function notify(error) {
  [$("notice").textContent, $("notice").hidden] = [error?.message ?? "", !error];
}

const reporting = (action) => (...given) => action(...given).catch(notify);

// Actions

/** Start or resume a run, and follow its events. Returns once the server has accepted it. */
async function drive(path, body) {
  const [stream, live] = [events(path, body), new Live()];
  live.add(...(await stream.next()).value);
  lives.set(live.details.run_id, live);
  location.hash = linkTo(live.details.run_id);
  follow(stream, live).catch(notify);
  await refresh();
}

async function follow(stream, live) {
  try {
    for await (const event of stream) {
      live.add(...event);
      draw();
    }
  } finally {
    await refresh().finally(() => live.close());
    draw();
  }
}

const resume = (body) => drive(`${runPath(view.id)}/resume`, { ...body, mode: "stream" });

const ask = reporting(async (verb) => {
  await call(`${runPath(view.id)}/${verb}`, {});
  await refresh();
});

const fork = reporting(async (step) => {
  location.hash = linkTo((await call(`${runPath(view.id)}/fork`, { step })).run_id);
});

const showStep = reporting(async (number) => {
  const { id } = view;
  const step = hasStore ? await call(`${runPath(id)}/steps/${number}`) : lives.get(id).steps[number - 1];
  if (id !== view.id || number !== timeline.chosen) return;
  const close = () => (put($("step")), timeline.clear(), $("timeline").focus());
  put($("step"), stepCard(step, { close, fork: hasStore && (() => fork(number)) }));
  $("step").scrollIntoView({ block: "nearest" });
});

// What is known

async function listRuns(query) {
  if (hasStore) return call(`operator/runs?${new URLSearchParams(query)}`);
  const runs = [...lives.values()].map((live) => live.details).reverse();
  return { runs: runs.filter((run) => !query.status || run.status === query.status), more: false };
}

async function refresh() {
  const asked = view;
  const turn = (asked.turn = (asked.turn ?? 0) + 1);
  const [details] = await Promise.all([hasStore && asked.id && call(runPath(asked.id)), runList.refresh()]);
  if (details && turn > (asked.known ?? 0)) Object.assign(asked, { details, known: turn });
  draw();
}

/** A long run takes the server a while to read, so the page rests for several times as long as it has waited. */
async function poll() {
  const began = performance.now();
  const clear = () => $("notice").dataset.lost && (notify(null), delete $("notice").dataset.lost);
  if (!document.hidden) await refresh().then(clear, (error) => (notify(error), ($("notice").dataset.lost = true)));
  const isMoving = view.details?.running.length && !lives.get(view.id)?.isOpen;
  setTimeout(poll, Math.max(isMoving ? EAGER_POLL_MS : POLL_MS, 5 * (performance.now() - began)));
}

const visitsOf = (details, live) => (hasStore ? details?.visits : live && [...live.counts.values()]) ?? [];

function marksOf(details, live) {
  const marks = new Map();
  const mark = (path, state) => {
    for (let length = state === "done" ? path.length : 1; length <= path.length; length++) {
      const key = keyOf(path.slice(0, length));
      marks.set(key, { ...marks.get(key), state });
    }
  };
  for (const { path, count } of visitsOf(details, live)) marks.set(keyOf(path), { state: "done", count });
  if (live?.isOpen) {
    for (const { path } of live.counts.values()) mark(path, "done");
    for (const { path } of live.running.values()) mark(path, "running");
  } else if (details) {
    for (const { path } of details.running) mark(path, "running");
    for (const { path } of details.interrupts) mark(path, "paused");
    if (details.status === "failed" && details.failure) mark(details.failure.path, "failed");
  }
  return marks;
}

// Drawing

const draw = perFrame(() => {
  const [details, live] = [detailsOf(view), lives.get(view.id)];
  picture.mark(marksOf(details, live));
  const streams = (live?.isOpen ? [...live.streams.values()] : (details?.running ?? [])).filter((each) => each.text).slice(-3);
  update($("live"), streams.map((each) => [each.path, each.text.length, each.text.slice(-80)]), () => liveCard(streams));
  drawHeader(details);
  if (!details) return;
  const { status, interrupts, failure, input, output, state } = details;
  timeline.grow(details.steps, details.slowest, status === "running" || live?.isOpen);
  update($("ask"), [view.id, status, interrupts, failure], () => askCards(details, resume, hasStore));
  if (view.drawn !== (view.drawn = hasStore ? details : `${status} ${input === undefined}`)) {
    update($("summary"), [view.id, status, input, output, state], () => summaryCard(details));
  }
  const ending = status === "failed" && failure;
  update($("ending"), ending, () => ending && h("p", {}, h("b", {}, showPath(failure.path)), failure.message || failure.kind));
});

function drawHeader(details) {
  const { status, created, conversation, steps } = details ?? {};
  const facts = details
    ? [showTime(created), `${steps.toLocaleString()} step${steps === 1 ? "" : "s"}`, conversation && `in ${shortId(conversation)}`]
    : [!view.id && `${graph.input_type} → ${graph.output_type}`];
  update($("title"), view.id, () => (view.id ? ["Run ", h("code", { title: view.id }, shortId(view.id))] : "New run"));
  update($("status"), status ?? null, () => status && badge(status));
  update($("facts"), facts, () => facts.filter(Boolean).join(" · "));
  update($("actions"), status ?? null, () => [
    hasStore && status === "running" && h("button", { onclick: () => ask("pause") }, "Pause"),
    hasStore && ["running", "paused", "queued"].includes(status) && h("button", { onclick: () => ask("cancel") }, "Cancel run"),
  ]);
}

/** Show the run that the address names, or else the form that starts one. */
function turnToAddress() {
  const named = new URLSearchParams(location.hash.slice(1)).get("run");
  const id = hasStore || lives.has(named) ? named : null;
  view = { id };
  document.body.classList.toggle("blank", !id);
  notify(null);
  put($("step"));
  for (const name of ["ask", "summary", "ending"]) update($(name), null, () => null);
  if (!id) update($("ask"), "start", () => startCard(openapi, hasStore, (body) => drive("operator/runs", body)));
  timeline.open(async (start, count) =>
    hasStore ? (await call(`${runPath(id)}/steps?start=${start}`)).steps : lives.get(id).steps.slice(start, start + count),
  );
  runList.point(id);
  draw();
  refresh().catch(notify);
}

function chooseLastStepOf(path) {
  timeline.choose(visitsOf(view.details, lives.get(view.id)).find((each) => keyOf(each.path) === keyOf(path))?.last);
}

async function open() {
  ({ graph, has_store: hasStore } = await call("operator/graph"));
  openapi = await call("openapi.json");
  [document.title, $("name").textContent] = [`${graph.name} · Plait`, graph.name];
  document.body.classList.add("ready");
  picture = new Picture($("graph"), graph, chooseLastStepOf);
  timeline = new Timeline($("timeline"), showStep);
  runList = new RunList($("runs"), $("filter"), listRuns);
  for (const [id, factor] of Object.entries({ smaller: 0.8, fit: null, larger: 1.25 })) {
    $(id).addEventListener("click", () => picture.zoom(factor));
  }
  addEventListener("hashchange", turnToAddress);
  turnToAddress();
  setTimeout(poll, POLL_MS);
}

open().catch((error) => {
  if (error.status !== 401 && error.status !== 403) return notify(error);
  put($("ask"), signInCard((token) => (signIn(token), open())));
});

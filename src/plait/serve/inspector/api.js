// Talking to the server. Paths are relative, so that the page works under any prefix.

export class Refused extends Error {
  constructor(status, fault) {
    super(fault.error ?? `the server answered ${status}`);
    this.status = status;
  }
}

/** Like `JSON.parse`, but a whole number keeps all its digits: an order's id must not be shown rounded. */
export function parse(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  const isHuge = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, context) => (isHuge(value) && context ? JSON.rawJSON(context.source) : value));
}

export const signIn = (token) => sessionStorage.setItem("plait-token", token);

export const runPath = (id) => `operator/runs/${encodeURIComponent(id)}`;

async function request(path, body) {
  const token = sessionStorage.getItem("plait-token");
  const response = await fetch(`../${path}`, {
    method: body ? "POST" : "GET",
    headers: { ...(body && { "content-type": "application/json" }), ...(token && { authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
  }).catch(() => {
    throw new Refused(0, { error: "The server cannot be reached." });
  });
  if (!response.ok) throw new Refused(response.status, await response.json().catch(() => ({})));
  return response;
}

/** GET, or POST if there is a body. */
export const call = async (path, body) => parse(await (await request(path, body)).text());

/** POST, and yield each server-sent event as `[name, data]`. */
export async function* events(path, body) {
  const reader = (await request(path, body)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const frames = (rest + piece.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      const [, name, data] = frame.match(/^event: (.*)\ndata: (.*)$/) ?? [];
      if (name === "refused") throw new Refused(parse(data).status, parse(data));
      if (name) yield [name, parse(data)];
    }
  }
}

// Talks to the server. The token comes from the link's fragment, which browsers never send.

import { redraw } from "./dom.js";
import { word } from "./words.js";

export const connection = { locked: false, offline: false, notice: "" };

export const keepToken = (token) => localStorage.setItem("token", token.trim());
export const pathOf = (id) => `sessions/${encodeURIComponent(id)}`;
export const linkTo = (id) => `#session=${encodeURIComponent(id)}`;

// A whole number past 2^53 would be rounded, and an approval would show another id than the call has.
export function parse(text) {
  const exact = (_, value, { source } = {}) => (/^-?\d{16,}$/.test(source) ? JSON.rawJSON(source) : value);
  return JSON.parse(text, /(?<![.\d])\d{16}/.test(text) ? exact : undefined);
}

async function request(path, options) {
  const token = (localStorage.getItem("token") ?? "").replace(/[^!-~]/g, "");
  const headers = { Authorization: `Bearer ${token}`, ...options.headers };
  let response, body;
  try {
    response = await fetch(`api/${path}`, { ...options, headers });
    body = parse(await response.text());
  } catch {
    throw new Error(response?.status === 413 ? word("tooLarge") : word("unsent")); // a proxy's errors are not JSON
  }
  connection.locked = response.status === 401;
  if (response.ok) return body;
  throw Object.assign(new Error(body.error?.message), { status: response.status });
}

export const get = (path, query = {}) => request(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(60_000) });
export const post = (path, body = {}, headers = {}) => request(path, { method: "POST", body: JSON.stringify(body), headers });

// Does what the user asked for. If that fails, it says why and returns nothing.
export async function attempt(work) {
  connection.notice = "";
  try {
    return await work();
  } catch (error) {
    connection.notice = error.status === 401 ? "" : error.message;
  } finally {
    redraw();
  }
}

// Calls `load` again and again, never twice at once. It returns the seconds until its next call,
// or nothing to stop. A hidden tab asks less often.
export class Poller {
  #load;
  #timer;
  #last = Promise.resolve();
  #stopped = false;

  constructor(load) {
    this.#load = load;
  }

  now() {
    return (this.#last = this.#last.then(() => this.#once()));
  }

  stop() {
    this.#stopped = true;
  }

  async #once() {
    clearTimeout(this.#timer);
    if (this.#stopped || connection.locked) return;
    const began = performance.now();
    let pause = 2;
    try {
      pause = await this.#load();
      connection.offline = false;
    } catch (error) {
      connection.offline = error.status === 401 ? false : error.status ? error.message : word("offline");
    }
    redraw();
    const spare = Math.min(3 * (performance.now() - began), 2000); // leaves a slow server time for its runs
    if (pause) this.#timer = setTimeout(() => this.now(), Math.max(pause * 1000, spare, document.hidden ? 10_000 : 0));
  }
}

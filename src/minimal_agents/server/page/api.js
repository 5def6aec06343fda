// Talks to the server. The token comes from the link's fragment, which browsers never send.

export class Refusal extends Error {}

export const keepToken = (token) => localStorage.setItem("token", token.trim());
export const pathOf = (id) => `sessions/${encodeURIComponent(id)}`;

async function request(path, options) {
  const token = (localStorage.getItem("token") ?? "").replace(/[^!-~]/g, "");
  const headers = { Authorization: `Bearer ${token}`, ...options.headers };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) return response;
  const { error } = await response.json();
  throw Object.assign(new Refusal(error.message), { status: response.status });
}

export const get = async (path) => (await request(path, {})).json();

export async function post(path, body = {}, headers = {}) {
  return (await request(path, { method: "POST", body: JSON.stringify(body), headers })).json();
}

// EventSource cannot send a token, so the stream is read by hand.
export async function* events(id, after, signal) {
  const headers = { "Last-Event-ID": after };
  const response = await request(`${pathOf(id)}/events?follow=true`, { headers, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice(6)));
  }
}

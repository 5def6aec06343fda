// Holds the open session's runs, and redraws from them. The server has the only lasting state.

import { Refusal, events, get, keepToken, pathOf, post } from "./api.js";
import { live, question, turns } from "./chat.js";
import { byId, make } from "./dom.js";
import { merge } from "./runs.js";
import { timeline } from "./timeline.js";
import { chinese, word } from "./words.js";

let open; // the session that is shown
let tab = "chat";
let draft = {}; // keeps its key until it is accepted, so that sending it again starts one run

const linkTo = (id) => `#session=${encodeURIComponent(id)}`;

function showNotice(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

async function attempt(work, unreachable = "unsent") {
  try {
    return await work();
  } catch (error) {
    if (error.name === "AbortError") return;
    byId("unlock").hidden = error.status !== 401;
    showNotice(error.status === 401 ? word("locked") : error instanceof Refusal ? error.message : word(unreachable));
  }
}

async function act(action, body) {
  showNotice("");
  const current = await attempt(() => post(`${pathOf(open.id)}/${action}`, body));
  refresh();
  return current;
}

const actions = {
  redraw: () => draw(),
  request: (number) => attempt(() => get(`${pathOf(open.id)}/requests/${number}`)),
  async fork(at) {
    const branch = await act("fork", { at });
    if (branch) location.hash = linkTo(branch.id);
  },
};

function keepScrolledToEnd(change) {
  const box = byId("scroller");
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
  change();
  if (atEnd && tab === "chat") box.scrollTop = box.scrollHeight;
}

function draw(whole = true) {
  for (const name of ["chat", "timeline"]) {
    byId(name).hidden = name !== tab;
    byId(`${name}-tab`).ariaSelected = name === tab;
  }
  keepScrolledToEnd(() => {
    byId("live").replaceChildren(...live(open.replies));
    if (whole && tab === "chat") byId("turns").replaceChildren(...turns([...open.runs.values()]));
    else if (whole) byId("timeline").replaceChildren(...timeline([...open.runs.values()], actions));
  });
}

function drawStatus({ status = "", pending = [], writable = true, text = "" }) {
  byId("status").textContent = word(status);
  byId("status").className = status;
  byId("stop").hidden = !["running", "waiting"].includes(status);
  byId("send").hidden = !byId("stop").hidden;
  byId("resume").hidden = !["failed", "cancelled"].includes(status);
  byId("composer").hidden = !writable;
  if (!writable) showNotice(word("foreign"));
  else if (status === "failed" && ![...open.runs.values()].at(-1)?.ended) showNotice(text);
  const asked = pending.map((one) => one.seq).join();
  if (asked === open.asked) return; // a half-typed reason stays
  open.asked = asked;
  keepScrolledToEnd(() => byId("pending").replaceChildren(...pending.map((one) => question(one, act))));
}

function entry(info) {
  const date = new Date(info.updated * 1000);
  const today = date.toDateString() === new Date().toDateString();
  const when = date.toLocaleString(undefined, today ? { timeStyle: "short" } : { dateStyle: "short" });
  const link = make("a", make("span", info.title), make("small", make(`span.${info.status}`, word(info.status)), ` · ${when}`));
  return Object.assign(link, { href: linkTo(info.id), ariaCurrent: info.id === open.id });
}

let refreshes = 0;
function refresh() {
  const mine = ++refreshes;
  return attempt(async () => {
    const [sessions, current] = await Promise.all([get("sessions"), open.id ? get(pathOf(open.id)) : {}]);
    if (mine !== refreshes) return;
    if (byId("notice").textContent === word("offline")) showNotice("");
    byId("sessions").replaceChildren(...sessions.map(entry));
    drawStatus(current);
  }, "offline");
}

function trackReplies(session, item) {
  if (item.type.startsWith("run_")) session.replies.clear();
  if (["model_answered", "model_failed", "retrying"].includes(item.type)) session.replies.delete(item.step);
  if (!item.type.endsWith("_delta")) return;
  if (!session.replies.has(item.step)) session.replies.set(item.step, { text: "", reasoning: "" });
  session.replies.get(item.step)[item.type.replace("_delta", "")] += item.text;
}

async function fetchChanges(session) {
  const changes = await get(`${pathOf(session.id)}/runs?since=${session.seq}`);
  merge(session.runs, changes);
  session.seq = changes.seq;
}

// The stream carries the text of replies in progress, and tells when there are changes to fetch.
async function follow(session) {
  const { signal } = session.leaving;
  while (!signal.aborted) {
    await attempt(async () => {
      const known = session.seq;
      await fetchChanges(session);
      if (signal.aborted) return;
      session.replies.clear(); // the server sends a reply in progress from its start
      if (session.seq !== known) (draw(), refresh());
      for await (const batch of events(session.id, session.seq, signal)) {
        if (batch.some((item) => item.seq > session.seq)) await fetchChanges(session);
        if (signal.aborted) return;
        batch.forEach((item) => trackReplies(session, item));
        if (batch.length) draw(batch.some((item) => item.seq));
        if (batch.some((item) => item.type.startsWith("run_"))) refresh();
      }
    }, "offline");
    await new Promise((wake) => setTimeout(wake, 1000));
  }
}

function navigate() {
  const given = new URLSearchParams(location.hash.slice(1));
  const id = given.get("session");
  if (given.has("token")) {
    keepToken(given.get("token"));
    history.replaceState(null, "", id ? linkTo(id) : "#");
  }
  open?.leaving.abort();
  open = { id, seq: 0, runs: new Map(), replies: new Map(), leaving: new AbortController() };
  [tab, byId("unlock").hidden] = ["chat", true];
  showNotice("");
  draw();
  drawStatus({});
  refresh();
  if (id) follow(open);
}

async function send() {
  const text = byId("message").value.trim();
  if (!text || byId("send").hidden) return;
  if (draft.text !== text || draft.id !== open.id) {
    draft = { text, id: open.id, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  }
  showNotice("");
  const path = open.id ? `${pathOf(open.id)}/input` : "sessions";
  const current = await attempt(() => post(path, { text }, { "Idempotency-Key": draft.key }));
  if (!current) return;
  [draft, byId("message").value] = [{}, ""];
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  location.hash = linkTo(current.id);
}

document.documentElement.lang = chinese ? "zh" : "en";
for (const part of document.querySelectorAll("[data-word]")) part.textContent = word(part.dataset.word);
for (const part of document.querySelectorAll("[data-hint]")) part.placeholder = part.ariaLabel = word(part.dataset.hint);
for (const name of ["chat", "timeline"]) byId(`${name}-tab`).onclick = () => ((tab = name), draw());
byId("new").onclick = () => ((location.hash = ""), byId("message").focus());
byId("stop").onclick = () => act("cancel");
byId("resume").onclick = () => act("resume");
byId("composer").onsubmit = (event) => (event.preventDefault(), send());
byId("unlock").onsubmit = (event) => (event.preventDefault(), keepToken(byId("token").value), navigate());
byId("message").onkeydown = (event) => {
  const composing = event.isComposing || event.keyCode === 229; // Enter also ends Chinese input
  if (event.key === "Enter" && !event.shiftKey && !composing) (event.preventDefault(), send());
};
addEventListener("hashchange", navigate);
setInterval(() => document.hidden || refresh(), 3000);
navigate();

// Holds the open session's log, and redraws from it. The server has the only lasting state.

import { Refusal, events, get, keepToken, pathOf, post } from "./api.js";
import { live, question, turns } from "./chat.js";
import { byId, make } from "./dom.js";
import { runsOf } from "./runs.js";
import { timeline } from "./timeline.js";
import { chinese, word } from "./words.js";

let open; // the session that is shown
let tab = "chat";
let draft = {}; // keeps its key until it is accepted, so that sending it again starts one run

const linkTo = (id) => `#session=${encodeURIComponent(id)}`;

function tell(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

async function attempt(work, unreachable = "unsent") {
  try {
    return await work();
  } catch (error) {
    if (error.name === "AbortError") return;
    byId("unlock").hidden = error.status !== 401;
    tell(error.status === 401 ? word("locked") : error instanceof Refusal ? error.message : word(unreachable));
  }
}

async function act(action, body) {
  tell("");
  const standing = await attempt(() => post(`${pathOf(open.id)}/${action}`, body));
  refresh();
  return standing;
}

const actions = {
  redraw: () => draw(),
  request: (number) => attempt(() => get(`${pathOf(open.id)}/requests/${number}`)),
  async fork(at) {
    const branch = await act("fork", { at });
    if (branch) location.hash = linkTo(branch.id);
  },
};

function keepingTheEnd(change) {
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
  keepingTheEnd(() => {
    byId("live").replaceChildren(...live(open.replies));
    if (whole && tab === "chat") byId("turns").replaceChildren(...turns(runsOf(open.log)));
    else if (whole) byId("timeline").replaceChildren(...timeline(runsOf(open.log), actions));
  });
}

function drawStanding({ status = "", pending = [], writable = true, text = "" }) {
  byId("status").textContent = word(status);
  byId("status").className = status;
  byId("stop").hidden = !["running", "waiting"].includes(status);
  byId("send").hidden = !byId("stop").hidden;
  byId("resume").hidden = !["failed", "cancelled"].includes(status);
  byId("composer").hidden = !writable;
  if (!writable) tell(word("foreign"));
  else if (status === "failed" && open.log.at(-1)?.type !== "run_ended") tell(text);
  const asked = pending.map((one) => one.seq).join();
  if (asked === open.asked) return; // a half-typed reason stays
  open.asked = asked;
  keepingTheEnd(() => byId("pending").replaceChildren(...pending.map((one) => question(one, act))));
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
    const [sessions, standing] = await Promise.all([get("sessions"), open.id ? get(pathOf(open.id)) : {}]);
    if (mine !== refreshes) return;
    if (byId("notice").textContent === word("offline")) tell("");
    byId("sessions").replaceChildren(...sessions.map(entry));
    drawStanding(standing);
  }, "offline");
}

function take(session, item) {
  if (item.seq) session.log.push(item);
  if (item.type.startsWith("run_")) session.replies.clear();
  if (["model_answered", "model_failed", "retrying"].includes(item.type)) session.replies.delete(item.step);
  if (!item.type.endsWith("_delta")) return;
  if (!session.replies.has(item.step)) session.replies.set(item.step, { text: "", reasoning: "" });
  session.replies.get(item.step)[item.type.replace("_delta", "")] += item.text;
}

async function follow(session) {
  const { signal } = session.leaving;
  while (!signal.aborted) {
    await attempt(async () => {
      session.replies.clear(); // the server sends a reply under way from its start
      for await (const batch of events(session.id, session.log.at(-1)?.seq ?? 0, signal)) {
        if (signal.aborted) return;
        batch.forEach((item) => take(session, item));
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
  open = { id, log: [], replies: new Map(), leaving: new AbortController() };
  [tab, byId("unlock").hidden] = ["chat", true];
  tell("");
  draw();
  drawStanding({});
  refresh();
  if (id) follow(open);
}

async function send() {
  const text = byId("message").value.trim();
  if (!text || byId("send").hidden) return;
  if (draft.text !== text || draft.id !== open.id) {
    draft = { text, id: open.id, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  }
  tell("");
  const path = open.id ? `${pathOf(open.id)}/input` : "sessions";
  const standing = await attempt(() => post(path, { text }, { "Idempotency-Key": draft.key }));
  if (!standing) return;
  [draft, byId("message").value] = [{}, ""];
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  location.hash = linkTo(standing.id);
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

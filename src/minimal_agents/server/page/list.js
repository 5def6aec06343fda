// The list of sessions, with its search, filter and paging.

import { Poller, attempt, get, linkTo } from "./api.js";
import { byId, h, memo, redraw } from "./dom.js";
import { arrowKeys, button, icon, iconButton, moment } from "./parts.js";
import { word } from "./words.js";

export const list = { agent: "", asking: 0, schedules: 0, sessions: [], next: null, loaded: false, drawer: false };
let filter = { search: "", asking: false };
let typing;
const entries = memo();

// The server searches for a limited time, and says where it stopped.
async function page(before) {
  const mine = filter;
  let reply;
  do reply = await get("page/sessions", { ...mine, before: JSON.stringify(reply?.next ?? before) });
  while (mine === filter && reply.next && !reply.sessions.length);
  return mine === filter && reply;
}

// Only the first page is read again. The later pages that are shown stay as they were.
export const listPoller = new Poller(async () => {
  const reply = !(filter.search && list.loaded) && (await page(null));
  if (!reply) return 3;
  const isLater = (info) => reply.next && info.updated <= reply.next[0] && !reply.sessions.some(({ id }) => id === info.id);
  const later = list.loaded && list.paged ? list.sessions.filter(isLater) : [];
  Object.assign(list, reply, { loaded: true, sessions: [...reply.sessions, ...later] }, later.length && { next: list.next });
  return 3;
});

async function showMore() {
  const reply = await attempt(() => page(list.next));
  if (!reply) return;
  const added = reply.sessions.filter((info) => !list.sessions.some(({ id }) => id === info.id));
  Object.assign(list, { sessions: [...list.sessions, ...added], next: reply.next, paged: true });
  redraw();
  if (added.length) byId("sessions").querySelectorAll("a")[list.sessions.length - added.length].focus();
}

function setFilter(change, pause = 0) {
  filter = { ...filter, ...change };
  Object.assign(list, { loaded: false, paged: false, next: null });
  clearTimeout(typing);
  typing = setTimeout(() => listPoller.now(), pause);
  redraw();
}

export function showDrawer(shown) {
  list.drawer = shown;
  redraw();
  byId(shown ? "close-drawer" : "menu").focus();
}

export function statusLabel(status, asks) {
  const name = asks ? "asking" : status;
  return h(`span.state.${name}`, word(name));
}

export const titleOf = (input = "") => input.slice(0, 200).replace(/\[Attached file: (?:attachments\/)?([^\]\n]*).*/s, "$1").trim() || word("picture");

function entry(info, isOpen, takesTab) {
  const facts = [
    (info.asks || info.status !== "done") && statusLabel(info.status, info.asks),
    info.parent && h("span.forked", icon("fork"), word("forkMark")),
    h("time", moment(info.updated)),
  ];
  const props = { key: info.id, href: linkTo(info.id), "aria-current": isOpen && "page", tabindex: takesTab ? 0 : -1 };
  const onclick = () => isOpen && list.drawer && showDrawer(false);
  return h("a", { ...props, onclick }, h("span.title", titleOf(info.title)), info.match && h("small.match", info.match), h("small", facts));
}

export function sidebar(open, startNew) {
  const shown = list.sessions.filter(({ id }) => !(open.missing && id === open.id));
  const tabStop = shown.find(({ id }) => id === open.id) ?? shown[0];
  const choice = (asking, ...label) => button(".choice", label, () => setFilter({ asking }), { "aria-pressed": `${filter.asking === asking}` });
  const search = {
    type: "search",
    placeholder: word("search"),
    "aria-label": word("search"),
    oninput: (event) => setFilter({ search: event.target.value.trim() }, 200),
  };
  const none = !list.loaded ? "loading" : filter.search ? "noMatch" : filter.asking ? "noneAsking" : "noSessions";
  return h(
    `nav.sidebar.${list.drawer ? "shown" : ""}`,
    { "aria-label": word("sessions") },
    h(
      "header",
      h("b", list.agent || "minimal-agents"),
      button("#new", [icon("plus"), word("newSession")], startNew),
      iconButton("#close-drawer", "close", word("close"), () => showDrawer(false)),
    ),
    h("label.find", icon("search"), h("input#search", search)),
    h("div.choices", choice(false, word("all")), choice(true, word("waitingForMe"), list.asking > 0 && h("span.count", `${list.asking}`))),
    h(
      "div#sessions",
      { onkeydown: arrowKeys("a"), "aria-busy": `${!list.loaded}` },
      shown.map((info) => {
        const facts = [info.id === open.id, info === tabStop];
        return entries(info, facts, () => entry(info, ...facts));
      }),
      !shown.length && h("p.none", word(none)),
      list.next && button("#more.plain", word("more"), showMore),
    ),
    list.schedules > 0 && h("a#to-schedules", { href: "#schedules", onclick: () => list.drawer && showDrawer(false) }, icon("clock"), h("span", word("schedules")), h("small", `${list.schedules}`)),
  );
}

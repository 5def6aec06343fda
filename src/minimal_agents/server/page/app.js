// Lays the page out, and follows the link in the address bar. Only drafts last outside the server.

import { connection, keepToken, linkTo } from "./api.js";
import { cards, holdingMovedCards } from "./cards.js";
import { backgroundWork, chat, pinnedTodoList, progress, queue } from "./chat.js";
import { attach, composer, hasTouchKeyboard, showDraft } from "./composer.js";
import { byId, h, redraw, render } from "./dom.js";
import { list, listPoller, showDrawer, sidebar, statusLabel, titleOf } from "./list.js";
import { arrowKeys, button, iconButton } from "./parts.js";
import { schedulePoller, schedules } from "./schedules.js";
import { Session } from "./session.js";
import { closePanel, panel, timeline } from "./timeline.js";
import { chinese, word } from "./words.js";

const narrow = matchMedia("(max-width: 50rem)");
let open; // the session that is shown
let scheduling; // the poller of the schedules, while they are shown in place of a session
let tab;
let views; // by tab: what it last showed, and where it was scrolled to
let listedStatus; // the open session's, when the list was last read for it
let arrival; // the card that the link names, until the session has been read

function showTab(name) {
  views[tab].top = byId("scroller").scrollTop;
  tab = name;
  redraw();
  byId("scroller").scrollTop = views[tab].top ?? byId(tab).lastElementChild?.offsetTop ?? 0;
}

function showCard(seq) {
  const card = byId(`seq-${seq}`) ?? document.querySelector(".card.question");
  card?.scrollIntoView({ block: "nearest" });
  card?.focus({ preventScroll: true });
}

function startNew() {
  if (open.id || scheduling) location.hash = "";
  else if (list.drawer) showDrawer(false);
  byId("message")?.focus();
}

function header() {
  const { status, pending } = open.status;
  const tabButton = (name) => button(`#${name}-tab`, word(name), () => showTab(name), { role: "tab", "aria-selected": `${name === tab}` });
  const isShown = open.seq > 0 && !open.missing;
  return h(
    "header",
    iconButton("#menu", "menu", word("sessions"), () => showDrawer(true), { "data-asking": list.asking > 0 }),
    h(
      "div.heading",
      h("h1", scheduling ? word("schedules") : isShown && titleOf([...open.runs.values()][0]?.started.input)),
      h("span#status", { role: "status", onclick: () => showCard() }, isShown && statusLabel(status, pending.length)),
    ),
    isShown && h("div.choices", { role: "tablist", onkeydown: arrowKeys("button", "ArrowLeft", "ArrowRight") }, tabButton("chat"), tabButton("timeline")),
  );
}

function conversation() {
  const { status, text, writable } = open.status;
  views[tab].content = (tab === "chat" ? chat : timeline)(open);
  const resume = () => (byId("message").focus(), open.act("resume"));
  return [
    Object.keys(views).map((name) => h(`section#${name}`, { role: "tabpanel", "aria-label": word(name), hidden: name !== tab }, views[name].content)),
    h(
      "section.tail",
      progress(open),
      status === "failed" && !open.lastRun?.ended && h("p.error", text),
      writable && ["failed", "cancelled", "interrupted"].includes(status) && button("#resume", word("resume"), resume),
    ),
    cards(open),
    h("section.later", backgroundWork(open), queue(open)),
  ];
}

function unlockForm() {
  function onsubmit(event) {
    event.preventDefault();
    keepToken(byId("token").value);
    navigate();
  }
  const token = h("input#token", { type: "password", autocomplete: "off", autofocus: true, placeholder: word("token"), "aria-label": word("token") });
  return h("form#unlock", { onsubmit }, h("h2", "minimal-agents"), h("p", word("locked")), h("div", token, h("button.primary", word("unlock"))));
}

function layout() {
  if (connection.locked) return [unlockForm()];
  const notice = connection.notice || connection.offline || (!open.status.writable && word("foreign"));
  const gone = h("div.empty", { role: "alert" }, h("h2", word(open.seq ? "deleted" : "unknown")), h("p", open.id), button(".primary", word("startNew"), startNew));
  const main = h(
    "main",
    { inert: list.drawer && narrow.matches },
    header(),
    h(
      "div.panes",
      h(
        "div.pane",
        h("div#scroller", scheduling ? schedules() : open.missing ? gone : conversation()),
        !open.missing && pinnedTodoList(open),
        notice && h("p#notice", { role: "alert" }, notice),
        !open.missing && !scheduling && open.status.writable && composer(open),
      ),
      tab === "timeline" && !open.missing && panel(open),
    ),
  );
  return [sidebar(open, startNew), list.drawer && h("div.shade", { onclick: () => showDrawer(false) }), main].filter(Boolean);
}

// The chat follows its end, unless the reader has scrolled away from it.
function draw() {
  const [box, message] = [byId("scroller"), byId("message")];
  const atEnd = open.wantsEnd || (box && box.scrollHeight - box.scrollTop - box.clientHeight < 40);
  const [height, heightBefore] = [() => `${byId("scroller")?.scrollHeight} ${byId("scroller")?.clientHeight}`, `${box?.scrollHeight} ${box?.clientHeight}`];
  holdingMovedCards(() => {
    render(document.body, layout());
    if (byId("message") !== message) showDraft(open);
    if (atEnd && open.id && tab === "chat" && (open.wantsEnd || height() !== heightBefore)) byId("scroller")?.scrollTo(0, byId("scroller").scrollHeight);
    open.wantsEnd = false;
    if (arrival && open.seq) (showCard(arrival.seq), (arrival = null));
  });
  if (open.seq && listedStatus !== (listedStatus = open.status.status)) listPoller.now();
  document.title = `${list.asking ? `(${list.asking}) ` : ""}${list.agent || "minimal-agents"}`;
}

function navigate() {
  const given = new URLSearchParams(location.hash.slice(1));
  const id = given.get("session") ?? "";
  if (given.has("token")) {
    keepToken(given.get("token"));
    history.replaceState(null, "", id ? linkTo(id) : "#");
  }
  open?.poller.stop();
  scheduling?.stop();
  open = new Session(id);
  scheduling = given.has("schedules") ? schedulePoller() : null;
  [tab, views, arrival] = ["chat", { chat: {}, timeline: {} }, { seq: given.get("seq") }];
  Object.assign(connection, { locked: false, notice: "" });
  list.drawer = false;
  redraw();
  showDraft(open);
  if (!hasTouchKeyboard) byId("message")?.focus();
  refresh();
}

function refresh() {
  if (open.id) open.poller.now();
  scheduling?.now();
  listPoller.now();
}

function onKey(event) {
  if (event.key === "Escape" && list.drawer) showDrawer(false);
  else if (event.key === "Escape" && open.chosen && tab === "timeline") closePanel(open);
  else if (event.key === "k" && (event.ctrlKey || event.metaKey) && !connection.locked) {
    event.preventDefault();
    if (narrow.matches) showDrawer(true);
    byId("search").select();
  }
}

function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attach(open, event.dataTransfer.files);
}

document.documentElement.lang = chinese ? "zh-Hans" : "en";
addEventListener("redraw", draw);
addEventListener("hashchange", navigate);
addEventListener("keydown", onKey);
addEventListener("dragover", onDrag);
addEventListener("drop", onDrag);
addEventListener("visibilitychange", () => document.hidden || refresh());
narrow.onchange = redraw;
navigate();

// The conversation: messages, tool calls, the reply in progress and what the run is waiting for.

import { attempt, get, linkTo } from "./api.js";
import { h, memo, redraw } from "./dom.js";
import { argumentLine, argumentList, asText, button, code, copyButton, duration, icon, json, pictures, preciseDuration } from "./parts.js";
import { statusLabel } from "./list.js";
import { prose } from "./prose.js";
import { argumentsOf, depthOf, isAgentsOwn, replyOf, resultOf, tokensOf } from "./session.js";
import { translated, word } from "./words.js";

const SILENT_SECONDS = 5; // of a reply that has begun, before the page says so
const INNER_CALLS = 8; // of one script or sub-agent, before the earlier ones are left to the timeline
const [runs, steps] = [memo(), memo()];

const ATTACHED = /^\[Attached file: (.+)\]$(?:\n([^]*?)\n\[End of \1\]$)?/gm; // as the server words it

function message(key, text, images, label) {
  const file = ([, name, content]) => (content ? h("details.file", h("summary.chip", icon("file"), h("span", name)), code(content)) : h("span.chip", icon("file"), h("span", name)));
  const words = text.replace(ATTACHED, "").trim();
  return h("div.sent", { key }, pictures(images), [...text.matchAll(ATTACHED)].map(file), words && h("div.user", words), label && h("small", label));
}

// A message from the user, or one from background work, which is folded away.
function input({ seq, input: first, text = first, images, notice, is_script: isScript }, label) {
  if (isScript) return code(text, word("script"));
  return notice ? news(seq, text) : message(seq, text, images, label);
}

function news(key, text) {
  const job = text.match(/^[^\n(]*?(Job \d+ \(.*?)( The job tool gives its output\.)?$/)?.[1];
  if (job) return h("p.aside.job", { key }, icon("clock"), translated(job));
  return h("details.thought.notice", { key }, h("summary", icon("next"), word("notice")), h("p", text));
}

const thought = (key, text) => text && h("details.thought", { key }, h("summary", icon("next"), word("thinking")), h("p", asText(text)));

// A tool's result. If it was cut for the model, the whole of it is fetched on demand.
export function result(session, step) {
  const { text, data, images, text_only: textOnly } = resultOf(step);
  const { artifact } = step.outcome;
  async function showWhole() {
    step.whole = (await attempt(() => get("page/result", { id: session.id, artifact })))?.text;
    session.wholeResults += 1;
    redraw();
  }
  return [
    (step.whole ?? text) && code(step.whole ?? text),
    artifact && !step.whole && button(".whole", word("showWhole"), showWhole),
    data && !textOnly && h("details.data", h("summary", icon("next"), word("data")), json(data)),
    pictures(images),
  ];
}

export function answerWord({ result: given, approved, arguments: changed }) {
  return given ? "resolved" : !approved ? "denied" : changed ? "edited" : "approved";
}

// An agent may have a tool of its own with this name, so the arguments must fit too.
const isTodo = (step, run) =>
  step.opened.tool === "todo" && resultOf(step)?.status === "success" && step.opened.arguments?.items?.every?.((item) => item?.text && item.status) && isAgentsOwn(step, run);

// The latest to-do list of a run.
function todoList(run, spec, props) {
  const items = run?.ordered.findLast((step) => isTodo(step, run))?.opened.arguments.items;
  if (!items?.length) return null;
  const marks = { done: "check", in_progress: "next" };
  const line = ({ text, status }) => h("li", { "data-status": status }, icon(marks[status] ?? "circle"), h("span", `${text}`), h("span.unseen", word(`${status}`)));
  const count = word("todo", items.filter((item) => item.status === "done").length, items.length);
  const current = items.find((item) => item.status === "in_progress");
  return h(spec, props, h("summary", icon("next"), h("b", count), current && h("span.name", `${current.text}`)), h("ul", items.map(line)));
}

// While a run goes on, its list stays in view above the box for a message.
export const pinnedTodoList = (session) => session.isBusy && todoList(session.lastRun, "details#todo.todo", {});

function call(session, step, run) {
  const [given, outcome] = [argumentsOf(step), resultOf(step)];
  const isRunning = step.started && !run.ended && !(step.question && !step.answer);
  const background = step.started?.background;
  const mark = background ? "clock" : outcome ? (step.failed ? "close" : "check") : isRunning ? "busy" : "circle";
  const summary = h(
    "summary",
    icon(mark),
    h("b", step.opened.tool),
    h("span.arguments", argumentLine(given)),
    step.answer ? h("span.tag", word(answerWord(step.answer))) : step.started?.approved_in && h("span.tag", word("approved")),
    background && h("a.tag", { href: linkTo(background) }, word("inBackground")),
    outcome && step.started && h("small", preciseDuration(step.outcome.time - step.started.time)),
  );
  const props = { key: step.key, style: { "--depth": Math.ceil(depthOf(step.key) / 2) } };
  return h(`details.call.${step.failed ? "error" : (outcome?.status ?? "open")}`, props, summary, h("div", argumentList(Object.entries(given)), outcome && result(session, step)));
}

function stepOf(session, step, run) {
  const { key, opened, answer } = step;
  if (step.outcome?.type === "checked") {
    const { verdict, name, message: why } = step.outcome;
    return verdict === "retry" && h("p.aside", { key }, icon("alert"), word("sentBack", name, why));
  }
  if (key.includes(":") && opened.type !== "human_asked") return null; // the timeline has the steps of a check
  if (opened.type === "scope_opened") {
    const routine = ["thinking", "arguments"].includes(opened.name); // `routed` opens these for nearly every message
    return !routine && !depthOf(key) && h("p.aside", { key }, opened.name);
  }
  if (opened.type === "human_asked") {
    const chosen = opened.tool === "ask_user" && /^[1-9]\d*$/.test(answer?.text) && opened.arguments.options?.[answer.text - 1];
    return answer && opened.kind === "question" && [h("div.said", { key }, h("p.asked", opened.question)), message(key, chosen || answer.text || word(answerWord(answer)))];
  }
  if (opened.type === "wait_started") {
    return step.outcome && h("p.aside", { key }, icon("clock"), step.outcome.key ? word("gotSignal", opened.signal) : word("waited", duration(step.outcome.time - opened.time)));
  }
  if (opened.type === "tool_proposed") {
    if (isTodo(step, run) || (opened.tool === "ask_user" && run.steps.get(`${key}.1`)?.question)) return null; // these are shown in their own ways
    const isThought = resultOf(step)?.status === "success" && ["Thought", "Finish"].includes(opened.tool); // how `react` thinks and answers
    return isThought ? thought(key, opened.arguments?.reasoning) : call(session, step, run);
  }
  // The last reply in a scope is a plan, the result of a plan's step, or the answer, which comes below.
  if (!replyOf(step) || (depthOf(key) && !(replyOf(step).tool_calls && isAgentsOwn(step, run)))) return null;
  const { content, reasoning } = replyOf(step);
  const isAnswer = step.outcome.needs_check || content?.trim() === run.ended?.text?.trim();
  return [thought(key, reasoning), content && !isAnswer && h("div.said", { key }, prose(session.prose.get(step.outcome.seq)))];
}

function ending(session, { ended, usage }) {
  if (!ended || ended.status === "waiting") return null;
  const answered = ["done", "limit", "refused"].includes(ended.status);
  const text = answered ? ended.text : ended.partial;
  const facts = [word(ended.status), tokensOf(usage) && word("tokens", tokensOf(usage).toLocaleString())];
  return [
    text && h(`div.said.${answered ? "answer" : "partial"}`, { key: "end" }, prose(session.prose.get(ended.seq))),
    ended.status === "cancelled" && ended.text !== "The run was cancelled." && h("p.aside", ended.text),
    ended.status === "failed" && h("p.error", ended.text),
    h("footer", text && copyButton(text), h("small", facts.filter(Boolean).join(" · "))),
  ];
}

// Of a long row of calls inside another, those that went well and are not among the last.
function leftOut(run) {
  const inner = run.ordered.filter((step) => step.opened.type === "tool_proposed" && !step.key.includes(":") && !isAgentsOwn(step, run));
  const rows = [...Map.groupBy(inner, ({ key }) => key.split(".", 2).join(".")).values()].filter((row) => row.length > INNER_CALLS);
  const earlier = rows.map((row) => row.slice(0, -3).filter((step) => resultOf(step)?.status === "success" && !step.failed));
  return new Map(earlier.flatMap((row) => row.map((step, at) => [step, at === 0 && h("p.aside.folded", word("earlierCalls", row.length))])));
}

function turn(session, run) {
  const folded = leftOut(run);
  const shown = (step) => folded.get(step) ?? steps(step, [run.ended?.seq, step.whole], () => stepOf(session, step, run));
  const steers = (isHere) => run.steers.filter(isHere).map((one) => input(one, word("steered")));
  const { call: madeFor } = run.started;
  return h(
    "article",
    { key: run.started.time },
    madeFor ? h("p.origin", icon("clock"), h("a", { href: linkTo(madeFor.session) }, word("callOf", madeFor.session))) : input(run.started),
    thought("run", run.thinking),
    run.ordered.map((step) => [steers((one) => one.step === step.key), shown(step)]),
    steers((one) => !run.steps.has(one.step)),
    run.ended && run.ended.status !== "waiting" && todoList(run, "details.todo", { open: true }),
    ending(session, run),
  );
}

// The model calls and the tool calls that are under way, without those that only hold others.
function underWay(session) {
  const run = session.isRunning && !session.lastRun?.ended && session.lastRun;
  const isOpen = (step) => !step.outcome && (step.opened.type === "model_asked" || step.started);
  const open = run ? run.ordered.filter(isOpen) : [];
  return open.filter((step, at) => !open[at + 1]?.key.startsWith(`${step.key}.`));
}

function live(session, { key }) {
  const { reasoning, text = [], is_answer: isAnswer } = session.replies[key] ?? {};
  const thinking = reasoning && h("p.reasoning", { key }, h("span", reasoning.slice(-2000)));
  return text.length ? h(`div.said.${isAnswer ? "" : "inner"}`, { key }, prose(text)) : thinking;
}

function activity(session, step) {
  const { now } = session;
  const line = (text, since) => h("p.doing", icon("busy"), h("span", text), h("time", duration(now - since)));
  if (!step) return line(word("working"), session.lastRun?.last_time ?? now);
  if (step.started) {
    const output = session.output[step.started.idempotency_key];
    return [output && h("pre.output-so-far", output), line(word("runningTool", step.opened.tool), step.events.findLast((e) => e.type === "tool_started").time)];
  }
  const { text = [], reasoning, retries = [], heard } = session.replies[step.key] ?? {};
  const doing = text.length ? "writing" : reasoning ? "reasoning" : "awaiting";
  const silence = doing !== "awaiting" && now - heard > SILENT_SECONDS ? ` ${word("silent", duration(now - heard))}` : "";
  const retry = ({ reason, time }, at) =>
    h("p.retry", icon("alert"), h("span", time > now ? word("retryIn", at + 1, reason, duration(Math.ceil(time - now))) : word("retried", at + 1, reason)));
  return [retries.map(retry), line(word(doing, step.opened.model) + silence, step.events.findLast((e) => e.type === "model_asked").time)];
}

// These two are shown under the timeline too.
export function progress(session) {
  const open = underWay(session);
  return h("div#activity", session.isRunning && (open.length ? open.map((step) => activity(session, step)) : activity(session)));
}

export function backgroundWork(session) {
  const line = ({ id, title, status, asks }) => h("a.card.background", { key: id, href: linkTo(id) }, icon("clock"), h("span.name", title), statusLabel(status, asks), icon("next"));
  return [session.background.map(line), session.jobs.map((job) => h("p.aside.job", icon("circle"), translated(job)))];
}

export function queue(session) {
  const label = (kind) => session.isBusy && word(kind === "steer" ? "willSteer" : "willQueue");
  const line = ({ key, kind, text }) => (["steer", "queue"].includes(kind) ? message(key, text || word("picture"), [], label(kind)) : news(key, text));
  return h("div#queued", session.queued.map(line));
}

export function chat(session) {
  if (!session.id) return h("div.empty", h("h2", word("empty")), h("p", word("emptyHint")));
  return [
    session.parent && h("p.origin", icon("fork"), h("a", { href: linkTo(session.parent) }, word("forkedFrom", session.parent))),
    h("div#turns", [...session.runs.values()].map((run) => runs(run, [session.wholeResults], () => turn(session, run)))),
    h("div#live", underWay(session).map((step) => live(session, step))),
  ];
}

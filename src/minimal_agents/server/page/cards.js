// What a run waits for: approvals, questions, calls with an unknown outcome, signals and timers.

import { parse } from "./api.js";
import { byId, h, redraw } from "./dom.js";
import { argumentList, asText, button, duration, icon, moment, visible } from "./parts.js";
import { translated, word } from "./words.js";

const STEADY_MS = 600; // longer than the gap in a double click
const holds = new WeakMap();

function hold(row) {
  const disable = (value) => row.querySelectorAll("button").forEach((one) => (one.ariaDisabled = value));
  disable("true");
  clearTimeout(holds.get(row));
  holds.set(row, setTimeout(disable, STEADY_MS, null));
}

// A card that `change` brings in or moves takes no click for a moment: it was aimed at another.
export function holdingMovedCards(change) {
  const rows = () => [...document.querySelectorAll("#pending .actions")];
  const place = (row) => Math.round(row.getBoundingClientRect().top);
  const before = new Map(rows().map((row) => [row, place(row)]));
  change();
  for (const row of rows()) if (!(Math.abs(before.get(row) - place(row)) <= 1)) hold(row);
}

function formOf(session, { seq }) {
  if (!session.forms.has(seq)) session.forms.set(seq, { text: "", edits: null, problem: "" });
  return session.forms.get(seq);
}

// A JSON object or list that a person has typed, or else the text as it is.
function asData(text) {
  try {
    return /^[{[]/.test(text) ? parse(text) : text;
  } catch {
    return text;
  }
}

async function submit(session, form, action, body) {
  if (form.answering) return;
  form.answering = true;
  byId("pending").focus({ preventScroll: true }); // the card is about to go, and Tab goes on from here
  await session.act(action, body);
  form.answering = false;
}

function field(form, label, onEnter) {
  const oninput = (event) => ((form.text = event.target.value), (form.problem = ""), redraw());
  const onkeydown = (event) => event.key === "Enter" && !event.isComposing && event.keyCode !== 229 && form.text.trim() && onEnter?.();
  return h("input.words", { placeholder: label, "aria-label": label, value: form.text, oninput, onkeydown });
}

// Text that is valid JSON stands for that value, and any other for itself.
function valueOf(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

function preview(text) {
  const isDiff = /^@@ /m.test(text);
  const kind = (line) => (!isDiff ? "" : /^(@@|--- |\+\+\+ )/.test(line) ? "place" : ({ "+": "added", "-": "removed" }[line[0]] ?? ""));
  const lines = visible(text).replace(/\n$/, "").split("\n");
  const length = lines.length > 12 && h("small.length", word("lines", lines.length.toLocaleString())); // some may be scrolled out of sight
  return [h("pre.preview", lines.map((line) => h(`span.line.${kind(line)}`, `${line}\n`))), length];
}

// The preview, and the arguments that it does not hold.
function details({ tool, preview: text = "", arguments: given = {} }) {
  const lines = (value) => asText(value).split("\n");
  const isCommand = tool === "run_command" && text.startsWith(`$ ${given.command}\n`); // and then what it may reach
  const warnings = isCommand ? lines(text).slice(lines(given.command).length) : [];
  const inDiff = new Set(lines(text).map((line) => line.slice(1)));
  const isShown = (value) => typeof value === "string" && value.length > 2 && (text.includes(value) || lines(value).every((line) => !line || inDiff.has(line)));
  return [
    text && preview(isCommand ? `$ ${given.command}` : text),
    warnings.map((line) => h("p.warning", translated(line))),
    argumentList(Object.entries(given).filter(([, value]) => !isShown(value))),
  ];
}

function editor(given, form) {
  return Object.entries(given).map(([name, value]) => {
    function oninput({ target }) {
      form.edits[name] = target.value;
      if (target.value === asText(value).replace(/\r\n?/g, "\n")) delete form.edits[name]; // as a text area has it
      form.problem = "";
      redraw();
    }
    return h("label.argument", h("span", visible(name)), h("textarea", { rows: 1, spellcheck: "false", oninput }, form.edits[name] ?? asText(value)));
  });
}

// An argument that was text stays text, with the line endings that it had. Any other is JSON.
function changedArguments(given, edits) {
  const read = (name, text) => {
    if (typeof given[name] === "string") return given[name].includes("\r\n") ? text.replaceAll("\n", "\r\n") : text;
    try {
      return parse(text);
    } catch {
      throw new Error(word("notJson", name));
    }
  };
  return Object.fromEntries(Object.entries(edits ?? {}).map(([name, text]) => [name, read(name, text)]));
}

function approval(asked, form, answer) {
  const given = asked.arguments ?? {};
  function approve() {
    try {
      answer("approve", { text: form.text, arguments: changedArguments(given, form.edits) });
    } catch (error) {
      form.problem = error.message;
      redraw();
    }
  }
  function edit({ currentTarget }) {
    form.edits = form.edits ? null : Object.create(null);
    form.problem = "";
    redraw();
    currentTarget.closest(".card").querySelector("textarea")?.focus();
  }
  const [, bracketed, bare] = asked.question.match(/^Run \S+\? (?:\((.*)\)|(.*))$/s) ?? [];
  const why = bracketed ?? bare; // without one, this is a tool's own question, and its call is under way
  return {
    mark: "alert",
    title: why ? word("mayRun", asked.tool) : translated(asked.question),
    why,
    body: form.edits ? editor(given, form) : (form.details ??= details(asked)),
    actions: [
      field(form, word("reason")),
      why && Object.keys(given).length > 0 && button(".edit.plain", word(form.edits ? "undoEdit" : "edit"), edit),
      button(".deny", word("deny"), () => answer("deny", { text: form.text })),
      button(".approve.primary", word(Object.keys(form.edits ?? {}).length ? "approveEdited" : "approve"), approve),
    ],
  };
}

// One question for a script's calls. All are listed, under the ranges and sums of their numbers.
function script(asked, form, answer) {
  const { calls } = asked;
  const pairs = (given = {}) => Object.entries(given).map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(", ");
  const item = (call) => h("li", h("b", call.tool), " ", call.preview ? details(call) : visible(pairs(call.arguments)));
  const counts = [...Map.groupBy(calls, (call) => call.tool)].map(([tool, some]) => `${some.length} × ${tool}`);
  const remarks = asked.preview.split("\n").filter((line) => /^(\.\.\. and \d+ more of \S+ Of all|It may ask again after)/.test(line));
  form.details ??= h("ol.listed", calls.map(item));
  return {
    mark: "alert",
    title: word("mayScript", calls.length),
    why: [counts.join(", "), ...new Set(calls.map((call) => call.rule && translated(call.rule)))].filter(Boolean).join(" · "),
    body: [form.details, remarks.map((line) => h("p.remark", visible(translated(line.replace(/^\.\.\. and \d+ more of (\S+)\./, "$1:")))))],
    actions: [
      field(form, word("reason")),
      button(".deny", word("deny"), () => answer("deny", { text: form.text })),
      button(".approve.primary", word("approveAll", calls.length), () => answer("approve", { text: form.text })),
    ],
  };
}

function unknownOutcome(asked, form, answer) {
  return {
    mark: "alert",
    title: word("didItHappen", asked.tool),
    why: asked.question.match(/outcome unknown\. (.*)\. Check whether/s)?.[1] ?? asked.question,
    body: [(form.details ??= details(asked)), h("p", word("checkFirst"))],
    actions: [
      field(form, word("itsResult")),
      button(".deny", word("skip"), () => answer("deny", { text: form.text })),
      button(".approve", word("runAgain"), () => answer("approve", { text: form.text })),
      button(".resolve.primary", word("itHappened"), () => answer("resolve", { result: asData(form.text.trim()) || word("confirmed") })),
    ],
  };
}

function question(asked, form, answer) {
  const say = (action) => () => answer(action, { text: form.text });
  if (asked.tool === "ask_user") {
    const option = (text, at) => button(".option", text, () => answer("approve", { text: `${at + 1}` }));
    const options = h("div.options", asked.arguments.options?.map(option));
    const reply = button(".approve.primary", word("answer"), say("approve"), { disabled: !form.text.trim() });
    return { mark: "ask", title: asked.question, actions: [options, field(form, word("ownWords"), say("approve")), button(".deny", word("noAnswer"), say("deny")), reply] };
  }
  return {
    mark: "ask",
    title: asked.question,
    body: asked.preview && preview(asked.preview),
    actions: [
      field(form, word("words")), // Enter does nothing: the agent's code may take an approval for consent
      button(".deny", word(form.text.trim() ? "noWithReply" : "deny"), say("deny")),
      button(".approve.primary", word(form.text.trim() ? "yesWithReply" : "approve"), say("approve")),
    ],
  };
}

function wait(session, { signal, until }, form) {
  const send = () => submit(session, form, "signal", { name: signal, value: form.text.trim() ? valueOf(form.text) : null });
  if (!signal) return { mark: "clock", title: word("sleeping", moment(until)) };
  return { mark: "clock", title: word("awaitsSignal", signal), actions: [field(form, word("signalValue")), button(".signal", word("sendSignal"), send)] };
}

function card(session, spec, event, { mark, title, why, body, actions }) {
  const { problem } = formOf(session, event);
  return h(
    `div#seq-${event.seq}.card.${spec}`,
    { role: "group", "aria-label": title, tabindex: -1 },
    h("header", icon(mark), h("b", visible(title)), event.until && h("time", word("timeLeft", duration(Math.ceil(event.until - session.now))))),
    why && h("p.why", visible(translated(why))),
    body,
    problem && h("p.error", { role: "alert" }, problem),
    actions && session.status.writable && h("div.actions", actions),
  );
}

export function cards(session) {
  const { pending, waits } = session.status;
  const asking = pending.map((asked) => {
    const answer = (action, body) => submit(session, formOf(session, asked), action, { seq: asked.seq, ...body });
    const build = asked.calls ? script : ({ approval, unknown_outcome: unknownOutcome }[asked.kind] ?? question);
    return card(session, "question", asked, build(asked, formOf(session, asked), answer));
  });
  const waiting = waits.map((one) => card(session, "wait", one, wait(session, one, formOf(session, one))));
  return h("section#pending", { tabindex: -1 }, asking, waiting);
}

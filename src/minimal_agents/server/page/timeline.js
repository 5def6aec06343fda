// Each run's steps as bars, its tokens as a chart, and one step in full in a panel beside them.

import { attempt, get, linkTo, pathOf } from "./api.js";
import { answerWord, result } from "./chat.js";
import { byId, h, memo, redraw } from "./dom.js";
import { titleOf } from "./list.js";
import { argumentLine, arrowKeys, button, code, icon, iconButton, json, preciseDuration } from "./parts.js";
import { argumentsOf, depthOf, replyOf, resultOf, tokensOf } from "./session.js";
import { translated, word } from "./words.js";

// A lone text of several lines, such as a script, reads better without JSON's escapes.
function asText(given) {
  const [only, ...more] = Object.values(given);
  return !more.length && typeof only === "string" && only.includes("\n") ? code(only) : json(given);
}

const [runs, rows, panels] = [memo(), memo(), memo()];

// `session.chosen` has the key and the opening time of the step in the panel, and its request.
const isChosen = ({ chosen }, step) => chosen?.key === step.key && chosen.time === step.opened.time;

function labelOf(step) {
  const { opened, decision, verdict: judged, answer } = step;
  const kind = { model_asked: "model", tool_proposed: "tool" }[opened.type] ?? "scope";
  const failed = step.failed || step.outcome?.type === "model_failed";
  const waited = opened.type === "wait_started" && (opened.signal ? word("awaitsSignal", opened.signal) : word("timer"));
  const name = kind === "tool" ? `${opened.tool}(${argumentLine(argumentsOf(step))})` : waited || (opened.model ?? opened.name ?? opened.question ?? opened.reason);
  const verdict = judged && (judged.action === "deny" ? "denied" : judged.action);
  const tags = [decision, verdict, step.outcome?.verdict, answer && answerWord(answer), step.started?.approved_in && "approved"];
  return [failed ? "failed" : kind, name, tags.filter(Boolean).map((tag) => h("span.tag", word(tag)))];
}

async function choose(session, step) {
  const mine = (session.chosen = { time: step.opened.time, key: step.key });
  redraw();
  byId(`step-${step.key}`).scrollIntoView({ block: "nearest" });
  if (step.request) mine.request = await attempt(() => get(`${pathOf(session.id)}/requests/${step.request}`));
  redraw();
}

export function closePanel(session) {
  const { key } = session.chosen;
  session.chosen = null;
  redraw();
  byId(`step-${key}`)?.focus();
}

function inFull(session, step) {
  const part = (title, ...body) => body.at(-1) && h("section", { key: title }, h("h4", word(title)), body);
  const { request } = session.chosen;
  async function fork() {
    const branch = await session.act("fork", { at: step.last_seq });
    if (branch) location.hash = linkTo(branch.id);
  }
  return h(
    "aside.detail",
    { key: step.key, "aria-label": word("step", step.key) },
    h(
      "header",
      h("b", word("step", step.key)),
      button(".fork", [icon("fork"), word("fork")], fork),
      iconButton("", "close", word("close"), () => closePanel(session)),
    ),
    h(
      "div.parts",
      part("request", h("p.note", word("requestNote")), request && json(request)),
      part("reply", replyOf(step) && json(replyOf(step))),
      part("failure", step.outcome?.type === "model_failed" && h("p.error", step.outcome.message)),
      part("arguments", step.opened.type === "tool_proposed" && asText(argumentsOf(step))),
      part("verdict", step.verdict && h("p", `${word(step.verdict.action)}: ${translated(step.verdict.rule)}`)),
      part("verdict", step.outcome?.type === "checked" && h("p", [word(step.outcome.verdict), step.outcome.message].filter(Boolean).join(": "))),
      part("result", resultOf(step) && result(session, step)),
      h("details.events", h("summary", icon("next"), word("events")), json(step.events)),
    ),
  );
}

export function panel(session) {
  const step = session.chosen && session.runs.get(session.chosen.key.split(".")[0])?.steps.get(session.chosen.key);
  return step && isChosen(session, step) && panels(step, [session.chosen.request, step.whole], () => inFull(session, step));
}

// A bar's place is given in seconds, so that a row stays as it is while its run grows longer.
function row(session, step, run, takesTab) {
  const [kind, name, tags] = labelOf(step);
  const began = (step.started ?? step.opened).time; // waiting for approval is not the tool's time
  const style = { "--from": began - run.started.time, "--length": step.last_time - began, "--depth": depthOf(step.key) };
  const parts = [
    h("span.label", h("span.key", step.key), h("span.name", name), tags),
    h("span.track", h(`span.bar.${kind}`)),
    h("span.took", step.outcome || kind === "scope" ? preciseDuration(step.last_time - began) : "…"),
  ];
  const props = { id: `step-${step.key}`, key: step.key, style, tabindex: takesTab ? 0 : -1, "aria-expanded": `${isChosen(session, step)}` };
  return button(`.step.${kind}`, parts, () => (isChosen(session, step) ? closePanel(session) : choose(session, step)), props);
}

function chart(session, steps) {
  const total = (step) => tokensOf(replyOf(step)?.usage);
  const calls = steps.filter(total);
  const most = Math.max(...calls.map(total));
  const columns = calls.map((step) => {
    const { input_tokens: input = 0, output_tokens: output = 0, cached_tokens: cached = 0 } = replyOf(step).usage;
    const pieces = Object.entries({ output, input: input - cached, cached }).map(([name, count]) => h(`span.${name}`, { style: { height: `${(75 * count) / most}%` } }));
    const figure = calls.length <= 12 && h("small", total(step).toLocaleString());
    const title = `${step.key}: ${input} ${word("input")}, ${output} ${word("output")}`;
    return button(".column", [figure, pieces], () => choose(session, step), { key: step.key, title, tabindex: -1 });
  });
  const legend = ["cached", "input", "output"].map((name) => h("span", h(`i.${name}`), word(name)));
  return calls.length > 0 && h("figure", h("div.chart", columns), h("figcaption", h("span", word("chart")), legend));
}

function runOf(session, run) {
  const seconds = run.last_time - run.started.time;
  const facts = [word(run.ended?.status ?? "running"), preciseDuration(seconds), word("tokens", tokensOf(run.usage).toLocaleString())];
  const tabStop = run.ordered.find((step) => isChosen(session, step)) ?? run.ordered[0];
  return h(
    "article",
    { key: run.started.time, style: { "--whole": Math.max(seconds, 0.001) }, onkeydown: arrowKeys(".step") },
    h("header", h("h3", titleOf(run.started.input)), h("small", facts.join(" · "))),
    run.ordered.map((step) => rows(step, [isChosen(session, step), step === tabStop], () => row(session, step, run, step === tabStop))),
    chart(session, run.ordered),
  );
}

export const timeline = (session) => [...session.runs.values()].map((run) => runs(run, [session.chosen], () => runOf(session, run)));

// Each run's steps as bars, its tokens as a chart, and one step in full.

import { button, callLine, json, make, seconds } from "./dom.js";
import { depthOf, replyOf, resultOf, tokensOf } from "./runs.js";
import { word } from "./words.js";

let chosen = null; // { time, key } of the step that is shown in full, and its request once fetched

const inOrder = (a, b) => a.key.localeCompare(b.key, "en", { numeric: true });
const isChosen = (step) => chosen?.time === step.opened.time && chosen.key === step.key;

function labelOf(step) {
  const { opened, decision, verdict: judged, answer } = step;
  const kind = { model_asked: "model", tool_proposed: "tool" }[opened.type] ?? "scope";
  const failed = resultOf(step)?.status === "error" || step.outcome?.type === "model_failed";
  const name = kind === "tool" ? callLine(opened) : (opened.model ?? opened.name ?? opened.question ?? opened.reason);
  const verdict = judged && (judged.action === "deny" ? "denied" : judged.action);
  const tags = [decision, verdict, answer && (answer.result ? "resolved" : answer.approved ? "approved" : "denied")];
  return [failed ? "failed" : kind, name, tags.filter(Boolean).map((tag) => make("span.tag", word(tag)))];
}

function inFull(step, actions) {
  const part = (title, body) => body && [make("h4", word(title)), body];
  const judged = step.verdict;
  return make(
    "div.detail",
    button("fork", word("fork"), () => actions.fork(step.last_seq)),
    part("request", chosen.request && json(chosen.request)),
    part("reply", replyOf(step) && json(replyOf(step))),
    part("arguments", step.opened.type === "tool_proposed" && json(step.opened.arguments ?? {})),
    part("verdict", judged && make("p", `${judged.action}: ${judged.rule}`)),
    part("result", resultOf(step) && make("pre", resultOf(step).text)),
    make("details", make("summary", word("events")), json(step.events)),
  );
}

async function choose(step, actions) {
  const mine = (chosen = isChosen(step) ? null : { time: step.opened.time, key: step.key });
  if (mine && step.request) mine.request = await actions.request(step.request);
  actions.redraw();
}

function row(step, run, actions) {
  const [kind, name, tags] = labelOf(step);
  const whole = Math.max(run.last_time - run.started.time, 0.001);
  // Waiting for approval is not the tool's time. A sub-agent starts again after each wait within it.
  const began = (step.started ?? step.opened).time;
  const bar = make(`span.bar.${kind}`);
  bar.style.left = `${(99 * (began - run.started.time)) / whole}%`;
  bar.style.width = `${(99 * (step.last_time - began)) / whole}%`;
  const label = make("span.label", make("span.key", step.key), make("span.name", name), tags);
  label.style.paddingLeft = `${depthOf(step.key)}rem`;
  const parts = [label, make("span.track", bar), make("span.took", seconds(step.last_time - began))];
  const line = button(`step.${kind}`, parts, () => choose(step, actions));
  line.ariaExpanded = isChosen(step);
  return [line, isChosen(step) && inFull(step, actions)];
}

function chart(steps, actions) {
  const total = (step) => tokensOf(replyOf(step)?.usage);
  const calls = steps.filter(total);
  const most = Math.max(...calls.map(total));
  const columns = calls.map((step) => {
    const { input_tokens: input = 0, output_tokens: output = 0, cached_tokens: cached = 0 } = replyOf(step).usage;
    const pieces = Object.entries({ output, input: input - cached, cached }).map(([name, count]) => {
      const piece = make(`span.${name}`);
      piece.style.height = `${(80 * count) / most}%`;
      return piece;
    });
    const figure = calls.length <= 16 && make("small", total(step).toLocaleString());
    const column = button("column", [figure, pieces], () => choose(step, actions));
    column.title = `${step.key}: ${input} ${word("input")}, ${output} ${word("output")}`;
    return column;
  });
  const legend = ["cached", "input", "output"].map((name) => [make(`i.${name}`), word(name)]);
  return calls.length > 0 && make("figure", make("div.chart", columns), make("figcaption", word("chart"), legend));
}

export function timeline(runs, actions) {
  return runs.map((run) => {
    const steps = [...run.steps.values()].sort(inOrder);
    const tokens = `${tokensOf(run.usage).toLocaleString()} ${word("tokens")}`;
    const facts = [word(run.ended?.status ?? "running"), seconds(run.last_time - run.started.time), tokens];
    const heading = make("header", make("h3", run.started.input), make("small", facts.join(" · ")));
    return make("article", heading, steps.map((step) => row(step, run, actions)), chart(steps, actions));
  });
}

// Each run's steps as bars, its tokens as a chart, and one step in full.

import { button, callLine, json, make, seconds } from "./dom.js";
import { depthOf, tokensOf, usageOf } from "./runs.js";
import { word } from "./words.js";

let chosen = null; // { time, key } of the step that is shown in full, and its request once fetched

const inOrder = (a, b) => a.key.localeCompare(b.key, "en", { numeric: true });
const isChosen = (step) => chosen?.time === step.opened.time && chosen.key === step.key;

function labelOf({ opened, decided, tool_judged: judged, human_answered: answer, ...step }) {
  const kind = { model_asked: "model", tool_proposed: "tool" }[opened.type] ?? "scope";
  const failed = step.tool_finished?.response.status === "error" || (step.model_failed && !step.model_answered);
  const name = kind === "tool" ? callLine(opened) : (opened.model ?? opened.name ?? opened.question ?? opened.reason);
  const verdict = judged && (judged.action === "deny" ? "denied" : judged.action);
  const tags = [decided?.decision, verdict, answer && (answer.approved ? "approved" : "denied")];
  return [failed ? "failed" : kind, name, tags.filter(Boolean).map((tag) => make("span.tag", word(tag)))];
}

function inFull(step, actions) {
  const part = (title, body) => body && [make("h4", word(title)), body];
  const judged = step.tool_judged;
  return make(
    "div.detail",
    button("fork", word("fork"), () => actions.fork(step.last.seq)),
    part("request", chosen.request && json(chosen.request)),
    part("reply", step.model_answered && json(step.model_answered.response)),
    part("arguments", step.tool_proposed && json(step.opened.arguments ?? {})),
    part("verdict", judged && make("p", `${judged.action}: ${judged.rule}`)),
    part("result", step.tool_finished && make("pre", step.tool_finished.response.text)),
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
  const whole = Math.max(run.last.time - run.started.time, 0.001);
  // Waiting for approval is not the tool's time. A sub-agent starts again after each wait within it.
  const began = (step.events.find((event) => event.type === "tool_started") ?? step.opened).time;
  const bar = make(`span.bar.${kind}`);
  bar.style.left = `${(99 * (began - run.started.time)) / whole}%`;
  bar.style.width = `${(99 * (step.last.time - began)) / whole}%`;
  const label = make("span.label", make("span.key", step.key), make("span.name", name), tags);
  label.style.paddingLeft = `${depthOf(step.key)}rem`;
  const parts = [label, make("span.track", bar), make("span.took", seconds(step.last.time - began))];
  const line = button(`step.${kind}`, parts, () => choose(step, actions));
  line.ariaExpanded = isChosen(step);
  return [line, isChosen(step) && inFull(step, actions)];
}

function chart(steps, actions) {
  const total = (step) => (usageOf(step).input_tokens ?? 0) + (usageOf(step).output_tokens ?? 0);
  const calls = steps.filter(total);
  const most = Math.max(...calls.map(total));
  const columns = calls.map((step) => {
    const { input_tokens: input = 0, output_tokens: output = 0, cached_tokens: cached = 0 } = usageOf(step);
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
    const tokens = `${tokensOf(run).toLocaleString()} ${word("tokens")}`;
    const facts = [word(run.ended?.status ?? "running"), seconds(run.last.time - run.started.time), tokens];
    const heading = make("header", make("h3", run.started.input), make("small", facts.join(" · ")));
    return make("article", heading, steps.map((step) => row(step, run, actions)), chart(steps, actions));
  });
}

// The conversation, the reply in progress, and questions for the user.

import { button, callLine, make, visible } from "./dom.js";
import { prose } from "./prose.js";
import { depthOf, replyOf, resultOf, tokensOf } from "./runs.js";
import { word } from "./words.js";

const expanded = new Set();

function collapsible(spec, key, summary, body) {
  const details = make(`details.${spec}`, make("summary", summary), body);
  details.open = expanded.has(key);
  details.ontoggle = () => expanded[details.open ? "add" : "delete"](key);
  return details;
}

const thought = (event, text) => text && collapsible("thought", event.time, word("thinking"), make("p", text));

function stepOf(step, ended) {
  if (step.opened.type === "scope_opened") {
    const routine = ["thinking", "arguments"].includes(step.opened.name); // `routed` opens these for nearly every message
    return !routine && !depthOf(step.key) && make("p.aside", step.opened.name);
  }
  if (step.opened.type === "tool_proposed") {
    const result = resultOf(step);
    if (result?.status === "success" && ["Thought", "Finish"].includes(step.opened.tool)) {
      return thought(step.opened, step.opened.arguments?.reasoning); // how `react` thinks and answers
    }
    const body = result && make("pre", result.text);
    const line = collapsible(`call.${result?.status ?? "open"}`, step.opened.time + step.key, callLine(step.opened), body);
    line.style.marginLeft = `${Math.ceil(depthOf(step.key) / 2)}rem`;
    return line;
  }
  if (!replyOf(step) || depthOf(step.key)) return null;
  const { content, reasoning } = replyOf(step);
  const isAnswer = content?.trim() === ended?.text?.trim();
  return [thought(step.outcome, reasoning), content && !isAnswer && make("div.said", prose(content))];
}

export function turns(runs) {
  if (!runs.length) return [make("p.empty", word("empty"))];
  return runs.map((run) => {
    const { status, text = "" } = run.ended ?? {};
    const answered = status === "done" || status === "limit";
    return make(
      "article",
      make("div.user", run.started.input),
      thought(run.started, run.thinking),
      [...run.steps.values()].map((step) => stepOf(step, run.ended)),
      answered && make("div.said.answer", prose(text)),
      status === "failed" && make("p.error", text),
      status && status !== "waiting" && make("small", `${word(status)} · ${tokensOf(run.usage).toLocaleString()} ${word("tokens")}`),
    );
  });
}

export function live(replies) {
  return [...replies].map(([key, { reasoning, text }]) =>
    make("article", reasoning && make("p.aside", reasoning), depthOf(key) ? make("p.aside", text) : make("div.said", prose(text))),
  );
}

export function question(asked, answer) {
  const detail = visible(asked.preview ?? (asked.tool ? callLine(asked) : ""));
  const colour = (line) => (detail.includes("\n@@") && { "+": "added", "-": "removed" }[line[0]]) || "";
  const words = make("input");
  words.placeholder = words.ariaLabel = word(asked.kind === "question" ? "words" : "reason");
  const reply = (action) => () => answer(action, { seq: asked.seq, text: words.value });
  return make(
    "div.question",
    make("p", visible(asked.question)),
    detail && make("pre", detail.replace(/\n$/, "").split("\n").map((line) => make(`span.${colour(line)}`, `${line}\n`))),
    make("div", words, button("deny", word("deny"), reply("deny")), button("primary.approve", word("approve"), reply("approve"))),
  );
}

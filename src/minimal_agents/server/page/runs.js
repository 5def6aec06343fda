// Folds a log into runs, and each run into its steps.

const OPENERS = ["model_asked", "tool_proposed", "scope_opened", "human_asked", "recorded", "limit_reached"];

export function runsOf(log) {
  let standing = [];
  const requests = new Map();
  for (const event of log) {
    if (event.type === "model_asked") requests.set(event.seq, requests.size + 1);
    if (event.type === "rewound") standing = standing.filter((earlier) => earlier.seq <= event.to);
    else standing.push(event);
  }
  const runs = [];
  for (const event of standing) {
    if (event.type === "run_started") runs.push({ started: event, steps: new Map(), notes: {} });
    const run = runs.at(-1);
    if (!run) continue;
    run.last = event;
    if (event.type === "run_ended") run.ended = event;
    if (event.type === "run_resumed") run.ended = null;
    if (event.type === "noted") run.notes[event.key] = event.value;
    if (OPENERS.includes(event.type) && !run.steps.has(event.step)) {
      run.steps.set(event.step, { key: event.step, opened: event, events: [] });
    }
    const step = run.steps.get(event.step);
    if (step) {
      step[event.type] = event;
      step.events.push(event);
      step.request = requests.get(event.seq) ?? step.request;
    }
    for (let key = event.step ?? ""; key.includes("."); key = key.replace(/\.\d+$/, "")) {
      if (run.steps.has(key)) run.steps.get(key).last = event;
    }
  }
  return runs;
}

export const depthOf = (key) => key.split(".").length - 2;
export const usageOf = (step) => step.model_answered?.response.usage ?? {};

export function tokensOf(run) {
  const all = [...run.steps.values()].map(usageOf);
  return all.reduce((sum, usage) => sum + (usage.input_tokens ?? 0) + (usage.output_tokens ?? 0), 0);
}

// Runs and steps, as the server's `runs` route sends them.

// Maps keep their order, so a changed run or step stays in its place and a new one goes last.
export function merge(runs, changes) {
  if (changes.complete) runs.clear();
  for (const run of changes.runs) {
    const steps = runs.get(run.key)?.steps ?? new Map();
    for (const step of run.steps) steps.set(step.key, step);
    runs.set(run.key, { ...run, steps });
  }
}

export const depthOf = (key) => key.split(".").length - 2;
export const replyOf = (step) => (step.outcome?.type === "model_answered" ? step.outcome.response : null);
export const resultOf = (step) => (step.outcome?.type === "tool_finished" ? step.outcome.response : null);
export const tokensOf = (usage) => (usage?.input_tokens ?? 0) + (usage?.output_tokens ?? 0);

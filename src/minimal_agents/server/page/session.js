// The open session: its runs and steps as the server's view has them, kept up to date.

import { Poller, attempt, get, pathOf, post } from "./api.js";

export class Session {
  seq = 0;
  runs = new Map(); // by key. Maps keep their order, so a changed run or step stays in its place
  prose = new Map(); // what the model wrote, parsed, by the seq of its event
  replies = {}; // those in progress, by step
  queued = []; // the messages and notices in its inbox
  output = {}; // the last lines of each running command, by its idempotency key
  jobs = [];
  background = []; // its calls that go on in sessions of their own
  status = { status: "", pending: [], waits: [], writable: true };
  parent = "";
  missing = false;
  wholeResults = 0; // how many have been fetched
  forms = new Map(); // what is typed into each card, by the seq of its question or wait
  #news = {}; // what last changed, and when
  #clockLead = 0; // of the server's clock over this one

  constructor(id) {
    this.id = id;
    this.poller = new Poller(() => this.#load());
  }

  get now() {
    return Date.now() / 1000 + this.#clockLead;
  }

  get lastRun() {
    return [...this.runs.values()].at(-1);
  }

  get isRunning() {
    return this.status.status === "running";
  }

  get isBusy() {
    return this.isRunning || ["waiting", "interrupted"].includes(this.status.status);
  }

  // A new message withdraws the question about a model's call that has not started.
  get canSteer() {
    const steps = this.status.pending.map((asked) => this.lastRun?.steps.get(asked.step));
    return this.isRunning || steps.some((step) => step?.opened.slot != null && !step.started && isAgentsOwn(step, this.lastRun));
  }

  async act(action, body) {
    const reply = await attempt(() => post(`${pathOf(this.id)}/${action}`, body));
    await this.poller.now();
    return reply;
  }

  async #load() {
    let reply;
    try {
      reply = await get("page/session", { id: this.id, since: this.seq });
    } catch (error) {
      if (![400, 404].includes(error.status)) throw error;
      this.missing = true;
      return this.poller.stop();
    }
    const { status, parent, queued, output, jobs, background, replies, changes, failed, prose, now } = reply;
    const news = JSON.stringify([changes.seq, queued, output, Object.values(replies).map((one) => one.heard)]);
    if (news !== this.#news.text) this.#news = { text: news, time: performance.now() };
    Object.assign(this, { status, parent, queued, output, jobs, background, replies, seq: changes.seq });
    this.#clockLead = now - Date.now() / 1000;
    if (changes.complete) (this.runs.clear(), this.prose.clear());
    for (const [seq, tree] of Object.entries(prose)) this.prose.set(+seq, tree);
    for (const step of changes.runs.flatMap((run) => run.steps)) step.failed = failed.includes(step.outcome?.seq);
    for (const run of changes.runs) this.#merge(run, this.runs.get(run.key));
    const isMoving = this.isRunning || (!this.isBusy && queued.some(({ kind }) => kind !== "notice"));
    return !isMoving ? 1 : performance.now() - this.#news.time < 2000 ? 0.12 : 0.5;
  }

  // The pictures of a message come only the first time, so the messages that are known stay.
  #merge(run, old = { steps: new Map(), steers: [], started: run.started }) {
    for (const step of run.steps) old.steps.set(step.key, step);
    const steers = [...old.steers, ...run.steers.slice(old.steers.length)];
    this.runs.set(run.key, { ...run, started: old.started, steps: old.steps, steers, ordered: nested(old.steps) });
  }
}

// Puts each step after the one that holds it, and steps side by side in the order of their opening.
function nested(steps) {
  const inside = Map.groupBy(steps.values(), ({ key }) => key.slice(0, key.lastIndexOf(".")));
  const withInner = (step) => [step, ...(inside.get(step.key) ?? []).flatMap(withInner)];
  return [...inside].flatMap(([outer, some]) => (steps.has(outer) ? [] : some.flatMap(withInner)));
}

export const depthOf = (key) => key.split(".").length - 2;
const around = (step, run) => step.key.split(".").slice(2).map((_, at) => run.steps.get(step.key.split(".", at + 2).join(".")));

// Whether a step is outside every tool call and check.
export const isAgentsOwn = (step, run) => !step.key.includes(":") && around(step, run).every((outer) => outer?.opened.type === "scope_opened");

export const replyOf = (step) => (step.outcome?.type === "model_answered" ? step.outcome.response : null);
export const resultOf = (step) => (step.outcome?.type === "tool_finished" ? step.outcome.response : null);
export const tokensOf = (usage) => (usage?.input_tokens ?? 0) + (usage?.output_tokens ?? 0);

// A call's arguments, with an approver's changes.
export const argumentsOf = (step) => ({ ...step.opened.arguments, ...(step.answer?.approved && step.answer.arguments) });

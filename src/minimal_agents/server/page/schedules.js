// The store's schedules, each with its next time and its last outcome.

import { Poller, get, linkTo } from "./api.js";
import { h } from "./dom.js";
import { statusLabel } from "./list.js";
import { icon, moment } from "./parts.js";
import { word } from "./words.js";

let found = null;

export const schedulePoller = () => new Poller(async () => ((found = await get("page/schedules")), 3));

function schedule({ name, task, cron, time_zone: zone, next, last, missed_since: missedSince, has_worker: hasWorker }) {
  const fact = (label, ...value) => [h("dt", word(label)), h("dd", value)];
  return h(
    "div.card.schedule",
    { key: name },
    h("header", icon("clock"), h("b", name), h("small", `${cron} · ${zone}`)),
    h("p.task", task),
    h(
      "dl",
      fact("nextTime", next ? moment(next) : word("never")),
      last && fact("lastTime", h("a", { href: linkTo(last.session) }, moment(last.time)), " ", statusLabel(last.status === "deleted" ? "gone" : last.status), last.text && h("p.name", last.text)),
    ),
    missedSince && h("p.warning", word("missedSince", moment(missedSince))),
    !hasWorker && h("p.warning", word("noWorker")),
  );
}

export const schedules = () => h("section#schedules", found?.map(schedule), found && h("p.none", word("scheduleHint")));

// Small pieces that several views use.

import { h } from "./dom.js";
import { word } from "./words.js";

const ICONS = {
  menu: "M4 7h16M4 12h16M4 17h16",
  plus: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  check: "M5 12.5l4.5 4.5L19 7.5",
  search: "M17 11a6 6 0 1 1-12 0 6 6 0 0 1 12 0M15.5 15.5L20 20",
  attach: "M19 11.5l-7 7a4.5 4.5 0 0 1-6.4-6.4l7.5-7.5a3 3 0 0 1 4.3 4.3l-7.5 7.4a1.5 1.5 0 0 1-2.1-2.1L14.5 7.5",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  fork: "M7 4v16M17 4v4c0 4-10 3-10 8",
  clock: "M20 12a8 8 0 1 1-16 0 8 8 0 0 1 16 0M12 8v4l3 2",
  alert: "M12 4l9 16H3zM12 10v4M12 17v.1",
  ask: "M4 5h16v11H10l-4 4v-4H4z",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  circle: "M18 12a6 6 0 1 1-12 0 6 6 0 0 1 12 0",
  busy: "M19 12a7 7 0 1 1-7-7",
  stop: "M7 7h10v10H7z",
  next: "M10 7l5 5-5 5",
};

export const icon = (name) => h(`svg.icon.${name}`, { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: ICONS[name] }));

// The second click of a double click does nothing, since another button may be there by then.
export function button(spec, label, act, props = {}) {
  const onclick = (event) => event.detail > 1 || event.currentTarget.ariaDisabled === "true" || act(event);
  return h(`button${spec}`, { type: "button", onclick, ...props }, label);
}

export const iconButton = (spec, name, label, act, props) =>
  button(`${spec}.plain.square`, icon(name), act, { "aria-label": label, title: label, ...props });

export const copyButton = (text) =>
  iconButton(".copy", "copy", word("copy"), async ({ currentTarget: pressed }) => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else { // a page that is served over plain HTTP to another machine has no such object
      const put = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
      addEventListener("copy", put, { once: true });
      document.execCommand("copy");
    }
    pressed.dataset.said = word("copied");
    setTimeout(() => delete pressed.dataset.said, 1500);
  });

export const code = (text, label) => h("div.code", label && h("small", label), copyButton(text), h("pre", text));
export const json = (value) => code(JSON.stringify(value, null, 2));

// Only a picture that the log itself holds is shown. One that has an address is never fetched.
export const pictures = (images = []) =>
  images.length > 0 &&
  h("div.pictures", images.map(({ url }) => (url.startsWith("data:image/") ? h("img", { src: url, alt: word("picture") }) : h("small", url))));

// Direction overrides and characters without width could make a command read as another.
const HIDDEN = /(?![\t\n]|\r\n|\u200d\p{Extended_Pictographic})[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu; // a joiner is part of some emoji
export const visible = (text) =>
  text.replace(HIDDEN, (c) => {
    const digits = c.codePointAt(0).toString(16).padStart(4, "0");
    return c.length > 1 ? `\\u{${digits}}` : `\\u${digits}`;
  });

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export function argumentLine(given = {}) {
  const pairs = Object.entries(given);
  const line = pairs.length === 1 && typeof pairs[0][1] === "string" ? pairs[0][1] : pairs.map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(", ");
  return visible(line.slice(0, 300));
}

export const argumentList = (pairs) =>
  pairs.length > 0 && h("dl", pairs.map(([name, value]) => [h("dt", visible(name)), h("dd", visible(asText(value)))]));

export function duration(seconds) {
  const units = [[86400, "days"], [3600, "hours"], [60, "minutes"], [1, "seconds"]];
  const first = units.findIndex(([size]) => seconds >= size || size === 1);
  const counts = units.map(([size, name], at) => [Math.floor((Math.max(seconds, 0) % (units[at - 1]?.[0] ?? Infinity)) / size), name]);
  return counts.slice(first, first + 2).filter(([count], at) => count || !at).map(([count, name]) => word(name, count)).join(" ");
}

export const preciseDuration = (seconds) =>
  seconds < 1 ? `${Math.round(seconds * 1000)} ms` : seconds < 60 ? word("seconds", seconds.toFixed(1)) : duration(seconds);

export function moment(time) {
  const date = new Date(time * 1000);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  const year = date.getFullYear() === new Date().getFullYear() ? {} : { year: "numeric" };
  return date.toLocaleString(navigator.language, { ...year, ...day, hour: "numeric", minute: "2-digit" });
}

// A long list takes one press of Tab. The arrow keys, Home and End move within it.
export const arrowKeys = (selector, back = "ArrowUp", forward = "ArrowDown") => (event) => {
  const items = [...event.currentTarget.querySelectorAll(selector)];
  const at = items.indexOf(event.target);
  const next = at >= 0 && items[{ [back]: at - 1, [forward]: at + 1, Home: 0, End: items.length - 1 }[event.key]];
  if (next) (event.preventDefault(), next.focus());
};

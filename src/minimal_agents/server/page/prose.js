// Builds Markdown's elements from the tree that the server parsed it into.

import { h } from "./dom.js";
import { code } from "./parts.js";

const PLAIN = new Set("p h1 h2 h3 h4 h5 h6 ul li blockquote em strong s code br hr thead tbody tr".split(" "));

export const prose = (tree = []) => tree.map(element);

// A link's words can name another site than it leads to, and a phone shows no tooltip.
function hostOf(href, [words, ...more]) {
  const host = URL.canParse(href) && new URL(href).host;
  const isPlain = !more.length && words === href && href.split("/")[2] === host;
  return !isPlain && (host || href);
}

function element(node) {
  if (typeof node === "string") return node;
  const [tag, { href, title, start, align, language }, ...children] = node;
  if (tag === "pre") return code(children[0], language);
  const inside = prose(children);
  if (tag === "a") return h("a", { href, title: href, "data-host": hostOf(href, children), target: "_blank", rel: "noopener noreferrer" }, inside);
  if (tag === "ol") {
    // The answer "11737." is a list too. Without room, its first digits would be cut off.
    const digits = String((start ?? 1) + children.length - 1).length;
    return h("ol", { start, style: { "padding-left": `${digits + 2}ch` } }, inside);
  }
  if (tag === "table") return h("div.table", h("table", inside));
  if (tag === "th" || tag === "td") return h(`${tag}.${align ?? ""}`, inside);
  return PLAIN.has(tag) ? h(tag, inside) : h("span", { title }, inside);
}

// Builds elements. Strings only ever become text nodes, so nothing that a model writes is markup.

export const byId = (id) => document.getElementById(id);

export function make(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const button = (spec, label, onclick) =>
  Object.assign(make(`button.${spec}`, label), { type: "button", onclick });

export const json = (value) => make("pre", JSON.stringify(value, null, 2));

export const seconds = (n) => (n < 1 ? `${Math.round(n * 1000)} ms` : `${n.toFixed(1)} s`);

// A direction override could make a command read as another.
export const visible = (text) =>
  text.replace(/[\u202a-\u202e\u2066-\u2069]/g, (c) => `\\u${c.charCodeAt(0).toString(16)}`);

export function callLine({ tool, arguments: given = {} }) {
  const pairs = Object.entries(given).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return visible(`${tool}(${pairs.join(", ")})`);
}

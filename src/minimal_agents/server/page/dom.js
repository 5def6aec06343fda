// Describes elements, and changes the document to match. Strings only ever become text nodes, so
// nothing that a model writes is markup. An element that stays keeps its focus, scroll position,
// selection and typed text.

class Description {
  constructor(spec, props, children) {
    const [name, ...classes] = spec.split(".");
    const [tag, id] = name.split("#");
    Object.assign(this, { name, tag, children, kind: `${name}.${classes[0] ?? ""}` });
    this.props = { id, class: classes.filter(Boolean).join(" ") || undefined, ...props };
  }
}

// h("tag#id.class.class", { key, attribute, onevent, style }, ...children). The props are optional.
export function h(spec, ...rest) {
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  return new Description(spec, props, rest.flat(Infinity).filter(Boolean));
}

const drawn = new WeakMap(); // for each node, its identity among its siblings and its description

export function render(parent, children) {
  const old = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.identity ?? node, node]));
  const counts = new Map();
  const nodes = children.map((child) => {
    const kind = child instanceof Description ? `${child.kind} ${child.props.key ?? ""}` : "text";
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    const identity = `${kind} ${counts.get(kind)}`;
    const node = old.get(identity) ?? create(child);
    old.delete(identity);
    const before = drawn.get(node)?.child;
    if (before !== child) update(node, before, child);
    drawn.set(node, { identity, child });
    return node;
  });
  for (const node of old.values()) node.remove();
  let place = parent.firstChild;
  for (const node of nodes) node === place ? (place = place.nextSibling) : parent.insertBefore(node, place);
}

function create(child) {
  if (!(child instanceof Description)) return document.createTextNode("");
  const isDrawing = child.tag === "svg" || child.tag === "path";
  return isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", child.tag) : document.createElement(child.tag);
}

function update(node, before, child) {
  if (!(child instanceof Description)) return void (node.data = child);
  for (const name of Object.keys({ ...before?.props, ...child.props })) {
    const value = child.props[name];
    if (name === "key" || value === before?.props[name]) continue;
    if (name.startsWith("on")) node[name] = value && ((event) => void value(event)); // a `false` would cancel the event
    else if (name === "style") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  render(node, child.children);
}

// Returns a function that builds an object's description again only if `facts` have changed.
export function memo() {
  const kept = new WeakMap();
  return (object, facts, build) => {
    if (!kept.get(object)?.facts.every((fact, at) => fact === facts[at])) kept.set(object, { facts, made: build() });
    return kept.get(object).made;
  };
}

export const redraw = () => dispatchEvent(new Event("redraw"));
export const byId = (id) => document.getElementById(id);

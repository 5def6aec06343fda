// The common part of Markdown. Links and pictures stay text, so they fetch nothing.

import { make } from "./dom.js";

const TABLE = /^(\|.*\n\|[-:| ]+(?:\n\|.*)*)$/m;

export function prose(text) {
  return text.split(/^ *```.*\n?/m).map((part, index) => {
    if (index % 2) return make("pre", part.replace(/\n$/, ""));
    return part.split(TABLE).map((block, at) => (at % 2 ? table(block) : paragraph(block.trim())));
  });
}

const paragraph = (text) => text && make("p", inline(text.replace(/^( *)[-*] /gm, "$1• ")));

function table(block) {
  const [head, , ...rows] = block.split("\n").map((line) => line.replace(/^\||\| *$/g, "").split(/(?<!\\)\|/));
  const row = (cells, tag) => make("tr", cells.map((cell) => make(tag, inline(cell.trim()))));
  return make("table", row(head, "th"), rows.map((cells) => row(cells, "td")));
}

function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*|^#{1,6} .+)/m).map((piece, at) => {
    if (at % 2 === 0) return piece;
    return piece[0] === "`" ? make("code", piece.slice(1, -1)) : make("b", piece.replace(/^#+ |\*\*/g, ""));
  });
}

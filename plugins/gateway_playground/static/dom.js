// Strings become text nodes. Nothing on this page is ever parsed as HTML.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export const linesOf = (text) => text.split("\n").filter((line) => line.trim());

export const byId = (id) => document.getElementById(id);

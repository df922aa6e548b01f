// Whatever a plugin adds to a reply, and the page has no view of its own for.
import { element } from "./dom.js";

export class Extras {
  node = element("div", "extras");
  #shown = new Map();

  /** As in a whole reply, a list goes on from the last chunk's, and so does a text that `grows`. */
  add(members, known, { grows = false } = {}) {
    for (const [name, given] of Object.entries(members ?? {})) {
      if (known.includes(name) || given === null) continue;
      if (!this.#shown.has(name)) this.#shown.set(name, { text: this.#newView(name) });
      const shown = this.#shown.get(name);
      const goesOn = Array.isArray(given) || (grows && typeof given === "string");
      shown.value = goesOn && shown.value?.concat ? shown.value.concat(given) : given;
      // Once a frame, since a long list may grow with every token.
      shown.drawing ||= requestAnimationFrame(() => {
        shown.drawing = 0;
        const line = JSON.stringify(shown.value);
        shown.text.textContent = line.length < 80 || typeof shown.value[0] === "number" ? line : JSON.stringify(shown.value, null, 2);
      });
    }
  }

  #newView(name) {
    const text = element("pre");
    this.node.append(Object.assign(element("details", "", element("summary", "", name), text), { open: true }));
    return text;
  }
}

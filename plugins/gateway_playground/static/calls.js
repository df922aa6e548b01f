// A reply's tool calls, a box for the result of each, and both as messages.
import { element } from "./dom.js";

const NO_RESULT = "No result was given.";

export class Calls {
  node = element("div", "calls");
  #calls = [];
  #boxes = [];

  add({ index, id, function: { name = "", arguments: text = "" } }) {
    const call = (this.#calls[index] ??= { id, type: "function", function: { name, arguments: "" } });
    call.function.arguments += text;
  }

  /** Once the calls are whole. One that was cut short has no answer, and is never sent. */
  offerAnswers(onAnswer) {
    if (!this.#calls.length) return;
    for (const { function: call } of this.#calls) {
      const box = Object.assign(element("textarea"), { rows: 1, placeholder: NO_RESULT });
      this.#boxes.push(box);
      this.node.append(element("label", "", `Result of ${call.name}`, box));
    }
    this.node.append(Object.assign(element("button", "", "Send results"), { onclick: onAnswer }));
  }

  /** The assistant's message with this text, and the results. */
  messages(text) {
    if (!this.#boxes.length) return text ? [{ role: "assistant", content: text }] : [];
    const results = this.#calls.map(({ id }, at) => ({ role: "tool", tool_call_id: id, content: this.#boxes[at].value || NO_RESULT }));
    return [{ role: "assistant", content: text, tool_calls: this.#calls }, ...results];
  }
}

// One question for /v1/decisions, and its answer as a bar for each option.
import { element, linesOf } from "./dom.js";
import { row } from "./tokens.js";

/** `content` is that of a chat's message. */
export function decisionOf(form, content) {
  const choices = linesOf(form.options.value).map((line) => ({ value: line.trim() }));
  const kind = choices.length ? { type: "choice", choices } : { type: "predicate" };
  const input = typeof content === "string" ? content : [{ role: "user", content: content.map(partOf) }];
  return { input, questions: [{ instructions: form.instructions.value, ...kind }] };
}

function partOf({ text, image_url, file }) {
  if (file) return { type: "input_file", ...file };
  return image_url ? { type: "input_image", image_url: image_url.url } : { type: "input_text", text };
}

/** The nodes that show an answer, and its text for a screen reader. */
export function showDecision({ input, questions: [{ instructions }] }, answer) {
  const given = element("p", "text given", typeof input === "string" ? input : input[0].content.at(-1).text);
  const nodes = [given, element("p", "text", instructions)];
  if (answer.type === "refusal") {
    const text = "The model chose none of the options.";
    return { text, nodes: [...nodes, element("p", "text", text)] };
  }
  const yes = answer.probability;
  const options = answer.probabilities ?? [{ value: "Yes", probability: yes }, { value: "No", probability: 1 - yes }];
  const text = answer.choice ?? (yes >= 0.5 ? "Yes" : "No");
  const rows = options.map(({ value, probability }) => row(value, Math.log(probability), value === text));
  return { text, nodes: [...nodes, element("div", "bars", ...rows)] };
}

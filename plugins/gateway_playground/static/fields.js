// A control for each of the plugins' fields, made from the server's description of its API.
import { byId, element } from "./dom.js";
import { Raw, requireJson } from "./json.js";

const PATHS = { chat: "/v1/chat/completions", completions: "/v1/completions" };
// The page has its own controls for all but the last, which is for another gateway.
const TAKEN = ["logprobs", "top_logprobs", "use_beam_search", "response_format", "token_events"];

const controls = () => [...byId("fields").querySelectorAll("[data-field]")];

export function showFields(names, description) {
  const kept = new Map(controls().map((control) => [control.dataset.field, control.parentNode]));
  const labels = new Map();
  for (const [dialect, path] of Object.entries(PATHS)) {
    const { properties } = description.paths[path].post.requestBody.content["application/json"].schema;
    for (const name of names[dialect].filter((each) => !TAKEN.includes(each))) {
      if (!labels.has(name)) labels.set(name, kept.get(name) ?? labelFor(name, properties[name]));
      labels.get(name).classList.add(dialect);
    }
  }
  const wanted = [...labels.values()];
  // Putting a control in again would take the focus from it.
  if (wanted.length !== kept.size || wanted.some((label) => !label.isConnected)) byId("fields").replaceChildren(...wanted);
}

export function reflectFields(dialect) {
  for (const control of controls()) {
    control.disabled = control.parentNode.hidden = !control.parentNode.classList.contains(dialect);
    requireJson(control, control.value && !isText(control), asJson(control));
  }
}

export function givenFields() {
  const given = controls().filter((control) => control.value && !control.disabled);
  return Object.fromEntries(given.map((each) => [each.dataset.field, isText(each) ? each.value : new Raw(asJson(each))]));
}

function isText({ dataset, value }) {
  return dataset.takes === "text" || (dataset.takes === "either" && !/^\s*[{["]/.test(value));
}

function asJson({ value }) {
  return value.replace(/^\s*(-?)\./, (_, sign) => `${sign}0.`);
}

function labelFor(name, schema) {
  const kinds = (schema.anyOf ?? schema.oneOf ?? [schema]).filter((kind) => kind.type !== "null");
  const listed = kinds.map((kind) => kind.enum ?? (kind.type === "boolean" ? [true, false] : "const" in kind && [kind.const]));
  const control = element(listed.every(Boolean) ? "select" : "input");
  if (listed.every(Boolean)) {
    control.append(new Option("default", ""), ...listed.flat().map((value) => new Option(value, JSON.stringify(value))));
  } else if (kinds.some((kind) => kind.type === "string")) {
    control.dataset.takes = kinds.some((kind) => kind.$ref || ["object", "array"].includes(kind.type)) ? "either" : "text";
    if (control.dataset.takes === "either") control.placeholder = "text, or JSON";
  } else {
    const isNumber = kinds.every((kind) => ["number", "integer"].includes(kind.type));
    control.placeholder = isNumber ? (schema.default ?? "a number") : "JSON";
  }
  control.dataset.field = name;
  return Object.assign(element("label", "", name, control), { title: schema.description ?? "" });
}

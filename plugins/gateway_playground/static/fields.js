// A control for each of the plugins' fields, made from the server's description of its API.
import { byId, element, linesOf } from "./dom.js";
import { Raw, requireJson } from "./json.js";

const PATHS = { chat: "/v1/chat/completions", completions: "/v1/completions" };
// The page has its own controls for all but the last, which is for another gateway.
const TAKEN = ["logprobs", "top_logprobs", "use_beam_search", "response_format", "token_events"];

const controls = () => [...byId("fields").querySelectorAll("[data-field]")];

export function showFields(names, description) {
  const kept = new Map(controls().map((control) => [control.dataset.field, control.closest(".field")]));
  const fields = new Map();
  for (const [dialect, path] of Object.entries(PATHS)) {
    const { properties } = description.paths[path].post.requestBody.content["application/json"].schema;
    for (const name of names[dialect].filter((each) => !TAKEN.includes(each))) {
      if (!fields.has(name)) fields.set(name, kept.get(name) ?? fieldFor(name, properties[name]));
      fields.get(name).classList.add(dialect);
    }
  }
  const wanted = [...fields.values()];
  // Putting a control in again would take the focus from it.
  if (wanted.length === kept.size && wanted.every((field) => field.isConnected)) return;
  const groups = [...Map.groupBy(wanted, (field) => field.dataset.plugin)];
  byId("fields").replaceChildren(...groups.map(([plugin, own]) => element("fieldset", "", element("legend", "", plugin), ...own)));
}

export function reflectFields(dialect) {
  for (const control of controls()) {
    const field = control.closest(".field");
    control.disabled = field.hidden = !field.classList.contains(dialect);
    requireJson(control, control.value && !isText(control), asJson(control));
  }
  const given = Object.keys(givenFields());
  byId("given-fields").textContent = given.length ? `: ${given.join(", ")}` : "";
}

export function givenFields() {
  const given = controls().filter((control) => control.value && !control.disabled);
  return Object.fromEntries(given.map((each) => [each.dataset.field, isText(each) ? each.value : new Raw(asJson(each))]));
}

function isText({ dataset, value }) {
  return dataset.takes === "text" || (dataset.takes === "either" && !/^\s*[{["]/.test(value));
}

function asJson({ dataset, value }) {
  // A list may be JSON too, which can spell a line break.
  if (dataset.takes === "lines" && !/^\s*\[\s*["\]]/.test(value)) return JSON.stringify(linesOf(value));
  if (dataset.takes === "numbers" && !value.includes("[")) return `[${value.match(/[^\s,]+/g) ?? ""}]`;
  return value.replace(/^\s*(-?)\./, (_, sign) => `${sign}0.`);
}

function fieldFor(name, schema) {
  const control = controlFor(schema);
  const help = Object.assign(element("small", "", schema.description ?? ""), { id: `help-${name}` });
  const field = element("div", "field", element("label", "", name, control), help);
  control.dataset.field = name;
  control.setAttribute("aria-describedby", help.id);
  field.dataset.plugin = schema["x-plugin"];
  return field;
}

function controlFor(schema) {
  const kinds = (schema.anyOf ?? schema.oneOf ?? [schema]).filter((kind) => kind.type !== "null");
  const listed = kinds.map((kind) => kind.enum ?? (kind.type === "boolean" ? [true, false] : "const" in kind && [kind.const]));
  if (listed.every(Boolean)) {
    return element("select", "", new Option("default", ""), ...listed.flat().map((value) => new Option(value, JSON.stringify(value))));
  }
  const isNumber = (kind) => ["number", "integer"].includes(kind?.type);
  const make = (tag, placeholder, data) => {
    const control = Object.assign(element(tag), { placeholder });
    Object.assign(control.dataset, data);
    return control;
  };
  if (kinds.some((kind) => kind.type === "string")) {
    const takesJson = kinds.some((kind) => kind.$ref || ["object", "array"].includes(kind.type));
    return make("input", takesJson ? "text, or JSON" : "", { takes: takesJson ? "either" : "text" });
  }
  if (kinds.every((kind) => kind.items?.type === "string")) return make("textarea", "one a line", { takes: "lines" });
  if (kinds.every((kind) => isNumber(kind.items))) return make("input", "1, 2, 3", { takes: "numbers", advice: "This should be a list of numbers." });
  if (kinds.every(isNumber)) return make("input", schema.default ?? "a number", { advice: "This should be a number." });
  return make("input", "JSON");
}

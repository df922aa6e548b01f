// From the form to a request, and from a request to code that sends it.
import { BASE_URL } from "./api.js";
import { decisionOf } from "./decision.js";
import { givenFields } from "./fields.js";
import { Raw, stringify } from "./json.js";

const ALTERNATIVES = 5;
const OPENAI = "model messages prompt input questions max_tokens temperature top_p seed n logprobs top_logprobs response_format".split(" ");

/** A chat whose `prompt` is null goes on from the results of its tool calls. */
export function makeRequest(form, model, history, prompt) {
  const hasKey = Boolean(form.key.value);
  if (form.mode.value === "decision") return { path: "decisions", body: { model, ...decisionOf(form, prompt) }, hasKey };
  const isChat = form.mode.value === "chat";
  const system = form.system.value ? [{ role: "system", content: form.system.value }] : [];
  const messages = [...system, ...history, ...(prompt === null ? [] : [{ role: "user", content: prompt }])];
  const body = { model, ...(isChat ? { messages } : { prompt }) };
  const beams = form.beams.valueAsNumber > 1 ? form.beams.valueAsNumber : 0;
  for (const name of beams ? ["max_tokens"] : ["max_tokens", "temperature", "top_p", "seed"]) {
    const { value, valueAsNumber } = form[name];
    if (value) body[name] = /^-?\d+$/.test(value) ? new Raw(`${BigInt(value)}`) : valueAsNumber;
  }
  if (beams) Object.assign(body, { n: beams, use_beam_search: true });
  if (form.colour.checked) {
    Object.assign(body, isChat ? { logprobs: true, top_logprobs: ALTERNATIVES } : { logprobs: ALTERNATIVES });
  }
  if (form.constrain.checked) {
    const schema = new Raw(form.schema.value);
    body.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  }
  Object.assign(body, givenFields());
  return { path: isChat ? "chat/completions" : "completions", body, hasKey };
}

export function asCurl({ path, body, hasKey }) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${quoted(`${BASE_URL}/${path}`)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey ? ['-H "Authorization: Bearer $OPENAI_API_KEY"'] : []),
    // Not as an argument, which a system allows only 128 KB.
    `--data-binary @- <<'JSON'\n${stringify(body, 2)}\nJSON\n`,
  ].join(" \\\n  ");
}

export function asPython({ path, body, hasKey }) {
  const fields = Object.entries(body).filter(([name]) => OPENAI.includes(name));
  const extra = Object.entries(body).filter(([name]) => !OPENAI.includes(name));
  if (extra.length) fields.push(["extra_body", Object.fromEntries(extra)]);
  return [
    ...(literal(body).includes("json.loads(") ? ["import json", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(BASE_URL)}${hasKey ? ")  # Set OPENAI_API_KEY." : ', api_key="unused")'}`,
    `reply = client.${path.replace("/", ".")}.create(`,
    ...fields.map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    ...printing(body),
    "",
  ].join("\n");
}

function printing({ questions, messages, tools }) {
  if (questions) return ["print(reply.answers[0].to_json())"];
  if (!messages) return ["for choice in reply.choices:", "    print(choice.text)"];
  const calls = ["    for call in choice.message.tool_calls or []:", "        print(call.function.name, call.function.arguments)"];
  // A reply that only thinks, or only calls a tool, has no content.
  return ["for choice in reply.choices:", "    if choice.message.content:", "        print(choice.message.content)", ...(tools ? calls : [])];
}

function literal(value) {
  if (value instanceof Raw) return /^[-\d]/.test(value.text) ? value.text : `json.loads(${JSON.stringify(value.text)})`;
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map((pair) => pair.map(literal).join(": ")).join(", ")}}`;
}

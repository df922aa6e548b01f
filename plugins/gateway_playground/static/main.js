import { call } from "./api.js";
import { byId, element } from "./dom.js";
import { attach, attached, picture, withImages } from "./images.js";
import { Reply } from "./reply.js";
import { makeRequest } from "./request.js";

const EXAMPLES = {
  plain: { prompt: "Why is the sea salty?", mode: "chat", max_tokens: 96 },
  beams: { prompt: "The best name for a small boat is", mode: "completion", max_tokens: 12, beams: 4 },
  schema: { prompt: "Describe Lisbon in JSON.", mode: "chat", max_tokens: 96, constrain: true },
};
const settings = byId("settings");
const form = settings.elements;
const transcript = byId("transcript");
let histories = [];
let running = null;

async function listModels() {
  try {
    const { data } = await (await call("models", form.key.value)).json();
    const options = () => data.map(({ id }) => new Option(id));
    form.model.replaceChildren(...options());
    form.rival.replaceChildren(new Option("Nothing", ""), ...options());
    byId("notice").textContent = "";
  } catch (error) {
    byId("notice").textContent = error.message;
    if (error.status === 401) askForKey();
  }
}

function askForKey() {
  byId("notice").textContent = form.key.value ? "The server refuses this key." : "This server needs an API key.";
  byId("key-field").hidden = false;
  form.key.focus();
}

async function send(prompt) {
  const isChat = form.mode.value === "chat";
  const models = [form.model.value || "default", form.rival.value].filter(Boolean);
  histories = models.map((_, side) => histories[side] ?? [...(histories[0] ?? [])]);
  const images = isChat ? attached() : [];
  const content = withImages(prompt, images);
  const replies = models.map((model, side) => new Reply(makeRequest(form, model, histories[side], content)));
  const asked = isChat ? [element("p", "asked", element("span", "pictures", ...images.map(picture)), prompt)] : [];
  transcript.append(...asked, element("div", "replies", ...replies.map((reply) => reply.node)));
  transcript.scrollTop = transcript.scrollHeight;
  if (isChat) {
    byId("prompt").value = "";
    byId("attached").replaceChildren();
  }

  const { signal } = setRunning(new AbortController());
  // One after the other, so that neither slows the other down.
  for (const [side, reply] of replies.entries()) {
    const history = histories[side];
    const error = await reply.run(form.key.value, signal, keepingTheEndInView);
    if (error?.status === 401) askForKey();
    if (isChat && reply.text) history?.push({ role: "user", content }, { role: "assistant", content: reply.text });
    else if (error && !signal.aborted) {
      byId("prompt").value ||= prompt;
      if (!attached().length) images.forEach(attach);
    }
    byId("announcer").textContent = error ? error.message : reply.text;
  }
  setRunning(null);
}

function setRunning(controller) {
  if (["send", "stop"].includes(document.activeElement.id)) byId("prompt").focus();
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  return (running = controller);
}

function keepingTheEndInView(change) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

function reflectSettings() {
  for (const id of ["system-field", "attach", "attached"]) byId(id).hidden = form.mode.value !== "chat";
  byId("schema-field").hidden = !form.constrain.checked;
  for (const name of ["temperature", "top_p", "seed"]) form[name].disabled = form.beams.valueAsNumber > 1;
  let problem = "";
  try {
    if (form.constrain.checked) JSON.parse(form.schema.value);
  } catch (error) {
    problem = error.message;
  }
  form.schema.setCustomValidity(problem);
  form.schema.setAttribute("aria-invalid", Boolean(problem));
  byId("schema-note").textContent = problem || "The model is not shown it, so say what you want.";
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!running && settings.reportValidity()) send(byId("prompt").value);
};
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
byId("clear").onclick = () => {
  running?.abort();
  histories = [];
  transcript.replaceChildren();
  byId("prompt").focus();
};
for (const button of document.querySelectorAll("[data-example]")) {
  button.onclick = () => {
    const { prompt, mode, max_tokens, beams = "", constrain = false } = EXAMPLES[button.dataset.example];
    [form.mode.value, form.max_tokens.value, form.beams.value] = [mode, max_tokens, beams];
    form.constrain.checked = constrain;
    reflectSettings();
    byId("prompt").value = prompt;
    byId("prompt").focus();
    byId("composer").requestSubmit();
  };
}
settings.onsubmit = (event) => event.preventDefault();
document.oninput = reflectSettings;
form.constrain.onchange = () => byId("schema-field").scrollIntoView({ block: "nearest" });
form.key.onchange = listModels;
reflectSettings();
listModels();

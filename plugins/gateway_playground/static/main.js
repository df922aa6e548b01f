import { attach, attached, preview, withAttachments } from "./attachments.js";
import { byId, element } from "./dom.js";
import { reflectFields } from "./fields.js";
import { requireJson } from "./json.js";
import { Reply } from "./reply.js";
import { makeRequest } from "./request.js";
import { meetServer, noteFailure, suitModelToMode } from "./server.js";
import { finishRecording, transcribe, whenRecorded } from "./speech.js";

const EXAMPLES = {
  plain: { prompt: "Why is the sea salty?", mode: "chat", max_tokens: 96 },
  beams: { prompt: "The best name for a small boat is", mode: "completion", max_tokens: 12, beams: 4 },
  schema: { prompt: "Describe Lisbon in JSON.", mode: "chat", max_tokens: 96, constrain: true },
};
const settings = byId("settings");
const form = settings.elements;
const transcript = byId("transcript");
// The chat as the transcript shows it: each message of the user's, with its replies.
// A turn whose content is null goes on from the results of tool calls.
let turns = [];
let running = null;

/** Every message of the user's, with this model's own answer, or another's if this one was not asked. */
function historyOf(model, side) {
  let answer;
  return turns.flatMap(({ content, replies, answered }) => {
    if (content === null) {
      if (answer !== answered) return [];
      answer = replies[0];
      return answer.messages;
    }
    const shown = [replies[side], ...replies].filter(Boolean);
    answer = shown.find((reply) => reply.model === model) ?? shown.find((reply) => reply.messages.length);
    return [{ role: "user", content }, ...(answer?.messages ?? [])];
  });
}

function replyOf(model, side, content) {
  const reply = new Reply(makeRequest(form, model, historyOf(model, side), content), () => sendResults(reply, side));
  return reply;
}

async function sendResults(answered, side) {
  if (running || !settings.reportValidity()) return;
  form.mode.value = "chat";
  reflectSettings();
  const turn = { content: null, replies: [replyOf(answered.model, side, null)], answered };
  turns.push(turn);
  if (await show(turn.replies)) turns = turns.filter((each) => each !== turn);
  else closeCalls([answered]);
  setRunning(null);
}

/** Their results have been sent, and must stay as they were. */
function closeCalls(replies) {
  for (const { node } of replies) {
    node.querySelector(".calls button")?.remove();
    for (const box of node.querySelectorAll(".calls textarea")) box.readOnly = true;
  }
}

async function send(prompt) {
  const isChat = form.mode.value === "chat";
  const models = [form.model.value || "default", form.rival.value].filter(Boolean);
  const files = byId("attached").hidden ? [] : attached();
  const content = withAttachments(prompt, files);
  const turn = { content, replies: models.map((model, side) => replyOf(model, side, content)) };
  const asked = element("p", "asked", element("span", "pictures", ...files.map(preview)), prompt);
  const earlier = turns.flatMap((each) => each.replies);
  if (isChat) {
    turns.push(turn);
    transcript.append(asked);
    byId("prompt").value = "";
    byId("attached").replaceChildren();
  }
  const isRefused = await show(turn.replies);
  // It goes back to be mended. In the chat, it could make every later message fail too.
  if (isChat && isRefused && !byId("prompt").value) {
    turns = turns.filter((each) => each !== turn);
    asked.remove();
    byId("prompt").value = prompt;
    files.forEach(attach);
  } else if (isChat) closeCalls(earlier);
  setRunning(null);
}

/** Returns whether every model refused. */
async function show(replies) {
  transcript.append(element("div", "replies", ...replies.map((reply) => reply.node)));
  transcript.scrollTop = transcript.scrollHeight;
  scrollTo(0, 0); // A phone may be down at the settings.
  const { signal } = setRunning(new AbortController());
  let isRefused = true;
  // One after the other, so that neither slows the other down.
  for (const reply of replies) {
    const error = await reply.run(form.key.value, signal, keepingTheEndInView);
    if (error && !signal.aborted) noteFailure(error);
    if (error?.status === 404) meetServer(); // It may have restarted with other models.
    isRefused &&= Boolean(error) && !signal.aborted && !reply.text;
    byId("announcer").textContent = error ? error.message : reply.text;
  }
  return isRefused;
}

async function hear(file) {
  const reply = element("article", "reply");
  transcript.append(element("p", "asked", file.name), element("div", "replies", reply));
  transcript.scrollTop = transcript.scrollHeight;
  const { signal } = setRunning(new AbortController());
  const error = await transcribe(file, reply, signal);
  if (error && !signal.aborted) noteFailure(error);
  byId("announcer").textContent = reply.textContent;
  setRunning(null);
}

function setRunning(controller) {
  if (["send", "stop"].includes(document.activeElement.id)) byId("prompt").focus();
  running = controller;
  reflectButtons();
  return running;
}

function reflectButtons() {
  const isSpeech = form.mode.value === "speech";
  byId("send").hidden = Boolean(running) || isSpeech;
  byId("choose").hidden = byId("record").hidden = Boolean(running) || !isSpeech;
  byId("stop").hidden = !running;
}

function keepingTheEndInView(change) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

function reflectSettings() {
  const mode = form.mode.value;
  byId("system-field").hidden = mode !== "chat";
  byId("attach").hidden = byId("attached").hidden = ["completion", "speech"].includes(mode);
  for (const id of ["prompt", "rival-field", "welcome"]) byId(id).hidden = mode === "speech";
  for (const id of ["hearing", "speech-welcome"]) byId(id).hidden = mode !== "speech";
  if (mode !== "speech") finishRecording();
  reflectButtons();
  // Disabled too, or what is out of sight could keep the form from being valid.
  byId("deciding").hidden = byId("deciding").disabled = mode !== "decision";
  byId("writing").hidden = byId("writing").disabled = ["decision", "speech"].includes(mode);
  byId("schema-field").hidden = !form.constrain.checked;
  for (const name of ["temperature", "top_p", "seed"]) form[name].disabled = form.beams.valueAsNumber > 1;
  reflectFields(mode === "chat" ? "chat" : "completions");
  const problem = requireJson(form.schema, form.constrain.checked);
  byId("schema-note").textContent = problem || "The model is not shown it, so say what you want.";
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (byId("fields").querySelector(":invalid")) byId("more").open = true;
  if (!running && settings.reportValidity()) send(byId("prompt").value);
};
byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
// The buttons take each other's places, so the second half of a double click would land on another.
byId("composer").addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
byId("stop").onclick = () => running?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
byId("clear").onclick = () => {
  running?.abort();
  turns = [];
  transcript.replaceChildren();
  byId("attached").replaceChildren();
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
form.key.onchange = meetServer;
for (const radio of form.mode) radio.onchange = suitModelToMode;
whenRecorded(hear);
reflectSettings();
meetServer();

// What the page knows of the server: its models, its fields, and whether it wants a key or is down.
import { call } from "./api.js";
import { byId } from "./dom.js";
import { showFields } from "./fields.js";

const RETRY_MS = 1000;
const form = byId("settings").elements;
let retry = null;
let latest = null;
let hearing = new Set();

export async function meetServer() {
  const attempt = (latest = {});
  clearTimeout(retry);
  const get = async (path) => (await call(path, form.key.value)).json();
  try {
    const { data, gateway_fields } = await get("models");
    if (attempt !== latest) return;
    const answers = ({ abilities }) => !abilities || abilities.includes("chat") || abilities.includes("hear");
    const names = (data.some(answers) ? data.filter(answers) : data).map(({ id }) => new Option(id));
    hearing = new Set(data.filter((model) => model.hears).map(({ id }) => id));
    if (!form.model.length && data[0]?.hears) form.mode.value = "speech";
    offer(form.model, names);
    offer(form.rival, [new Option("Nothing", ""), ...names.map((option) => option.cloneNode(true))]);
    byId("notice").textContent = "";
    showFields(gateway_fields, await get("../openapi.json"));
    document.dispatchEvent(new Event("input"));
  } catch (error) {
    if (attempt !== latest) return;
    byId("notice").textContent = error.message;
    noteFailure(error);
  }
}

export function suitModelToMode() {
  const suits = ({ value }) => hearing.has(value) === (form.mode.value === "speech");
  if (!suits(form.model)) form.model.value = ([...form.model.options].find(suits) ?? form.model).value;
}

export function noteFailure(error) {
  if (error.isDown) {
    byId("notice").textContent = "The server cannot be reached. This page keeps trying.";
    clearTimeout(retry);
    retry = setTimeout(meetServer, RETRY_MS);
  } else if (error.status === 401) {
    byId("notice").textContent = form.key.value ? "The server refuses this key." : "This server needs an API key.";
    // Only the first time, and not while someone is typing.
    const takesFocus = byId("key-field").hidden && !byId("prompt").value;
    byId("key-field").hidden = false;
    if (takesFocus) form.key.focus();
  }
}

function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options);
  if (options.some((option) => option.value === chosen)) select.value = chosen;
}

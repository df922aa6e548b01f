// A recording from a file or the microphone, and its transcript.
import { call } from "./api.js";
import { byId, element, linesOf } from "./dom.js";

const form = byId("settings").elements;
let recorder = null;

/** Shows the segments in `node`, or the error, which it also returns. */
export async function transcribe(file, node, signal) {
  const model = form.model.value || "default";
  const status = element("span", "speed", "listening");
  node.append(element("header", "", element("h3", "", model), status));
  const began = performance.now();
  try {
    const response = await call("audio/transcriptions", form.key.value, { body: formOf(file, model), signal });
    const { language, duration, segments } = await response.json();
    const seconds = (performance.now() - began) / 1000;
    status.textContent = `${duration.toFixed(1)} s of sound in ${seconds.toFixed(1)} s`;
    const lines = segments.map(({ start, text }) => element("p", "", element("time", "", clock(start)), text.trim()));
    node.append(element("div", "segments", ...(lines.length ? lines : ["No speech was heard."])));
    if (lines.length) node.append(element("footer", "", element("span", "count", language)));
  } catch (error) {
    status.textContent = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) node.append(element("p", "error", error.message));
    return error;
  }
}

export function whenRecorded(take) {
  byId("choose").onclick = () => byId("recording").click();
  byId("recording").onchange = ({ target }) => {
    const [file] = target.files;
    target.value = "";
    if (file) take(file);
  };
  byId("record").onclick = () => (recorder ? finishRecording() : record(take));
}

export function finishRecording() {
  if (recorder?.state === "recording") recorder.stop();
}

async function record(take) {
  byId("record").disabled = true;
  try {
    if (!navigator.mediaDevices) throw new Error("a browser lends it only over HTTPS, or on localhost.");
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
    recorder = new MediaRecorder(stream);
    recorder.ondataavailable = ({ data }) => {
      for (const track of stream.getTracks()) track.stop();
      recorder = null;
      byId("record").textContent = "Record";
      take(new File([data], "From the microphone"));
    };
    recorder.start();
    byId("record").textContent = "Finish";
    byId("notice").textContent = "";
  } catch (error) {
    byId("notice").textContent = `The microphone cannot be used: ${error.message}`;
  } finally {
    byId("record").disabled = false;
  }
}

function formOf(file, model) {
  const body = new FormData();
  const fields = { model, response_format: "verbose_json", language: form.language.value.trim() };
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  for (const keyword of linesOf(form.names.value)) body.append("keywords[]", keyword);
  if (form.searches.checked) body.append("use_beam_search", "true");
  body.append("file", file);
  return body;
}

function clock(seconds) {
  return new Date(1000 * seconds).toISOString().slice(seconds < 3600 ? 14 : 11, 19);
}

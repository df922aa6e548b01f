// One model's reply: its choices as they stream in, its speed, and its request as code.
import { call, chunksOf } from "./api.js";
import { Calls } from "./calls.js";
import { showDecision } from "./decision.js";
import { byId, element } from "./dom.js";
import { Extras } from "./extras.js";
import { asCurl, asPython } from "./request.js";
import { appendText, makeExplorable, tokensOf } from "./tokens.js";

// By default, a stream has a keep-alive comment every 10 seconds.
const SILENCE_MS = 15000;
const SHORTEST_TIMED_MS = 200;
const IN_A_CHUNK = "id object created model choices usage system_fingerprint service_tier obfuscation".split(" ");
const IN_A_CHOICE = "index delta text logprobs finish_reason stop_reason beam_score".split(" ");
const IN_A_DELTA = "role content reasoning_content reasoning tool_calls".split(" ");
const IN_A_CALL = "index id type function".split(" ");

export class Reply {
  #request;
  #choices = [];
  #heard;
  #path = element("span", "path");
  #speed = element("span", "speed", "waiting");
  #count = element("span", "count");
  #body = element("div");
  #extras = new Extras();
  #onAnswer;

  /** `onAnswer` is called when the results of its tool calls are to be sent. */
  constructor(request, onAnswer) {
    this.#request = request;
    this.#onAnswer = onAnswer;
    const header = element("header", "", element("h3", "", request.body.model), this.#path, this.#speed);
    const buttons = [copyButton("curl", asCurl(request)), copyButton("Python", asPython(request))];
    this.node = element("article", "reply", header, this.#body, this.#extras.node, element("footer", "", this.#count, ...buttons));
  }

  get model() {
    return this.#request.body.model;
  }

  get text() {
    return this.#choices[0]?.text ?? "";
  }

  /** What it adds to a chat. */
  get messages() {
    return this.#choices[0]?.calls?.messages(this.text) ?? [];
  }

  async run(key, signal, onChunk) {
    this.#hear("reading");
    const watch = setInterval(() => {
      const silence = performance.now() - this.#heard;
      if (silence > SILENCE_MS) this.#speed.textContent = `nothing from the server for ${Math.floor(silence / 1000)} s`;
    }, 1000);
    try {
      await (this.#request.body.questions ? this.#decide(key, signal, onChunk) : this.#stream(key, signal, onChunk));
    } catch (error) {
      this.#speed.textContent = signal.aborted ? "stopped" : "failed";
      if (!signal.aborted) onChunk(() => this.#body.append(element("p", "error", error.message)));
      return error;
    } finally {
      clearInterval(watch);
    }
  }

  #hear(status) {
    this.#heard = performance.now();
    this.#speed.textContent = status;
  }

  async #decide(key, signal, onChunk) {
    const { path, body } = this.#request;
    const began = performance.now();
    const { answers, usage } = await (await call(path, key, { body, signal })).json();
    const { text, nodes } = showDecision(body, answers[0]);
    this.#choices = [{ text }];
    this.#speed.textContent = `in ${Math.round(performance.now() - began)} ms`;
    this.#count.textContent = `${usage.input_tokens} in`;
    onChunk(() => this.#body.append(element("div", "decision", ...nodes)));
  }

  async #stream(key, signal, onChunk) {
    const body = { ...this.#request.body, stream: true, return_progress: true, stream_options: { include_usage: true } };
    const began = performance.now();
    const response = await call(this.#request.path, key, { body, signal });
    this.#path.textContent = response.headers.get("x-gateway-path")?.replace("/native", "");
    const waits = [];
    let first, last, reason;
    let reading = "reading";
    for await (const chunk of chunksOf(response)) {
      const progress = chunk?.prompt_progress;
      if (progress) reading = `reading, ${progress.processed} of ${progress.total} tokens`;
      this.#hear(chunk && !progress ? "writing" : first ? "waiting for the model" : reading);
      if (!chunk || progress) continue;
      if (first) waits.push(this.#heard - last);
      first ??= this.#heard;
      this.#extras.add(chunk, IN_A_CHUNK);
      for (const choice of chunk.choices) {
        onChunk(() => this.#add(choice));
        reason = choice.finish_reason ?? reason;
      }
      if (chunk.usage) onChunk(() => this.#summarise(chunk.usage, reason, began, first, waits));
      last = performance.now();
    }
  }

  #add(members) {
    const { index, delta, text = delta.content ?? "", logprobs, beam_score, finish_reason } = members;
    while (this.#choices.length <= index) this.#choices.push(this.#newChoice());
    const choice = this.#choices[index];
    choice.text += text;
    appendText(choice.paragraph, text, tokensOf(text, logprobs));
    if (delta?.reasoning_content) {
      choice.thinking.hidden = false;
      choice.thinking.lastChild.append(delta.reasoning_content);
    }
    for (const call of delta?.tool_calls ?? []) {
      const { name, arguments: given = "" } = call.function;
      choice.paragraph.append(name ? `\n${name} ` : "", given);
      choice.calls.add(call);
      choice.extras.add(call, IN_A_CALL);
    }
    // Only the first choice goes on in the chat.
    if (finish_reason && finish_reason !== "length" && !index) choice.calls.offerAnswers(this.#onAnswer);
    choice.extras.add(members, IN_A_CHOICE);
    choice.extras.add(delta, IN_A_DELTA, { grows: true });
    if (beam_score !== undefined) choice.score.textContent = `#${index + 1} ${beam_score.toFixed(3)}`;
  }

  #newChoice() {
    const { prompt = "", echo, response_format } = this.#request.body;
    const given = element("span", "given", echo?.text === "true" ? "" : prompt);
    const paragraph = element("p", response_format ? "text code" : "text", given);
    const thinking = element("details", "", element("summary", "", "Thinking"), element("p"));
    const score = element("span", "score");
    thinking.hidden = thinking.open = true;
    score.title = "The beam's rank, and its mean logprob";
    makeExplorable(paragraph);
    const [calls, extras] = [new Calls(), new Extras()];
    this.#body.append(element("div", "choice", score, element("div", "", thinking, paragraph, extras.node, calls.node)));
    return { text: "", paragraph, thinking, score, calls, extras };
  }

  #summarise({ completion_tokens: tokens, prompt_tokens }, reason, began, first, waits) {
    // Beams show nothing until they agree, so their first chunk is not their first token.
    const isSearch = this.#request.body.use_beam_search;
    const now = performance.now();
    const seconds = (now - (isSearch ? began : first)) / 1000;
    const steps = isSearch ? tokens : tokens - 1;
    // Forced tokens come in a burst or two, which say nothing of the model's speed.
    const steady = waits.sort((a, b) => b - a).slice(2).reduce((sum, each) => sum + each, 0);
    const hasRate = steps > 0 && (isSearch || steady > SHORTEST_TIMED_MS);
    const rate = hasRate ? [element("b", "", `${(steps / seconds).toFixed(1)} tokens/s`), " · "] : [];
    const streamed = hasRate ? `first in ${Math.round(first - began)} ms` : `all in ${Math.round(now - began)} ms`;
    const wait = isSearch ? `${seconds.toFixed(1)} s` : streamed;
    this.#speed.replaceChildren(...rate, wait);
    this.#count.textContent = `${prompt_tokens} in, ${tokens} out${reason === "length" ? ", cut at the limit" : ""}`;
  }
}

function copyButton(language, code) {
  const label = `Copy as ${language}`;
  const button = element("button", "", label);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code);
      button.textContent = byId("announcer").textContent = "Copied";
      setTimeout(() => (button.textContent = label), 1200);
    } catch {
      // Plain HTTP to another machine has no clipboard.
      const text = byId("snippet").querySelector("textarea");
      text.value = code;
      byId("snippet").showModal();
      text.select();
    }
  };
  return button;
}

// One model's reply: its choices as they stream in, its speed, and its request as code.
import { call, chunksOf } from "./api.js";
import { byId, element } from "./dom.js";
import { asCurl, asPython } from "./request.js";
import { appendText, makeExplorable, tokensOf } from "./tokens.js";

export class Reply {
  #request;
  #choices = [];
  #path = element("span", "path");
  #speed = element("span", "speed", "waiting");
  #count = element("span", "count");
  #body = element("div");

  constructor(request) {
    this.#request = request;
    const header = element("header", "", element("h3", "", request.body.model), this.#path, this.#speed);
    const buttons = [copyButton("curl", asCurl(request)), copyButton("Python", asPython(request))];
    this.node = element("article", "reply", header, this.#body, element("footer", "", this.#count, ...buttons));
  }

  get model() {
    return this.#request.body.model;
  }

  get text() {
    return this.#choices[0]?.text ?? "";
  }

  async run(key, signal, onChunk) {
    const body = { ...this.#request.body, stream: true, stream_options: { include_usage: true } };
    const began = performance.now();
    let first, reason;
    try {
      this.#speed.textContent = "reading";
      const response = await call(this.#request.path, key, { body, signal });
      this.#path.textContent = response.headers.get("x-gateway-path")?.replace("/native", "");
      for await (const { choices, usage } of chunksOf(response)) {
        first ??= performance.now();
        this.#speed.textContent = "writing";
        for (const choice of choices) {
          onChunk(() => this.#add(choice));
          reason = choice.finish_reason ?? reason;
        }
        if (usage) onChunk(() => this.#summarise(usage, reason, began, first));
      }
    } catch (error) {
      this.#speed.textContent = signal.aborted ? "stopped" : "failed";
      if (!signal.aborted) onChunk(() => this.#body.append(element("p", "error", error.message)));
      return error;
    }
  }

  #add({ index, delta, text = delta.content ?? "", logprobs, beam_score }) {
    while (this.#choices.length <= index) this.#choices.push(this.#newChoice());
    const choice = this.#choices[index];
    choice.text += text;
    appendText(choice.paragraph, text, tokensOf(text, logprobs));
    if (delta?.reasoning_content) {
      choice.thinking.hidden = false;
      choice.thinking.lastChild.append(delta.reasoning_content);
    }
    for (const { function: call } of delta?.tool_calls ?? []) {
      choice.paragraph.append(call.name ? `\n${call.name} ` : "", call.arguments ?? "");
    }
    if (beam_score !== undefined) choice.score.textContent = `#${index + 1} ${beam_score.toFixed(3)}`;
  }

  #newChoice() {
    const { prompt, response_format } = this.#request.body;
    const paragraph = element("p", response_format ? "text code" : "text", element("span", "given", prompt ?? ""));
    const thinking = element("details", "", element("summary", "", "Thinking"), element("p"));
    const score = element("span", "score");
    thinking.hidden = thinking.open = true;
    score.title = "The beam's rank, and its mean logprob";
    makeExplorable(paragraph);
    this.#body.append(element("div", "choice", score, element("div", "", thinking, paragraph)));
    return { text: "", paragraph, thinking, score };
  }

  #summarise({ completion_tokens: tokens, prompt_tokens }, reason, began, first) {
    // Beams show nothing until they agree, so their first chunk is not their first token.
    const isSearch = this.#request.body.use_beam_search;
    const seconds = (performance.now() - (isSearch ? began : first)) / 1000;
    const steps = isSearch ? tokens : tokens - 1;
    const rate = steps > 0 ? [element("b", "", `${(steps / seconds).toFixed(1)} tokens/s`), " · "] : [];
    const wait = isSearch ? `${seconds.toFixed(1)} s` : `first in ${Math.round(first - began)} ms`;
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

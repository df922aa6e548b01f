// Tokens coloured by probability, whose alternatives show under the pointer or the arrow keys.
import { byId, element } from "./dom.js";

const LEVELS = [0.05, 0.2, 0.5, 0.8];
const tokens = new WeakMap();
const popup = byId("alternatives");
let current = null;

/** The tokens of one chunk, in either layout, each with its share of the chunk's text. */
export function tokensOf(text, logprobs) {
  if (logprobs?.content) {
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    return logprobs.content.map(({ token, logprob, bytes, top_logprobs }) => ({
      text: bytes ? decoder.decode(new Uint8Array(bytes), { stream: true }) : token,
      bytes: bytes ?? [],
      name: token,
      logprob,
      top: top_logprobs.map((other) => [other.token, other.logprob]),
    }));
  }
  const letters = Array.from(text);
  const starts = logprobs?.text_offset?.map((at, _, all) => at - all[0]) ?? [];
  return starts.map((start, index) => ({
    text: letters.slice(start, starts[index + 1]).join(""),
    bytes: bytesIn(logprobs.tokens[index]),
    name: logprobs.tokens[index],
    logprob: logprobs.token_logprobs[index],
    top: Object.entries(logprobs.top_logprobs?.[index] ?? {}).sort((a, b) => b[1] - a[1]),
  }));
}

function bytesIn(name) {
  if (!name.startsWith("bytes:\\x")) return [...new TextEncoder().encode(name)];
  return name.split("\\x").slice(1).map((hex) => parseInt(hex, 16));
}

/** Each run of tokens that ends on a whole character. */
function runsOf(found) {
  const runs = [[]];
  for (const token of found) {
    runs.at(-1).push(token);
    const bytes = new Uint8Array(runs.at(-1).flatMap((each) => each.bytes));
    if (!new TextDecoder().decode(bytes).endsWith("\ufffd")) runs.push([]);
  }
  return runs;
}

const textOf = (run) => run.map((token) => token.text).join("");
const logprobOf = (run) => run.reduce((sum, token) => sum + token.logprob, 0);

export function appendText(paragraph, text, found) {
  // The text is what counts, should the tokens not spell it.
  if (textOf(found) !== text) return paragraph.append(text);
  for (const run of runsOf(found).filter(textOf)) {
    // Nothing predicts the first token of an echoed prompt.
    if (run.some((token) => token.logprob === null)) {
      paragraph.append(textOf(run));
      continue;
    }
    const pieces = textOf(run).split(/(\n)/);
    const span = element("span", "", ...pieces.map((piece) => (piece === "\n" ? element("span", "break", piece) : piece)));
    span.dataset.level = LEVELS.filter((level) => Math.exp(logprobOf(run)) >= level).length;
    tokens.set(span, run);
    paragraph.append(span);
    paragraph.tabIndex = 0;
  }
}

export function makeExplorable(paragraph) {
  const all = () => [...paragraph.querySelectorAll("[data-level]")];
  paragraph.onpointerover = (event) => show(event.target.closest("[data-level]"));
  // A finger leaves as soon as it has tapped.
  paragraph.onpointerleave = (event) => event.pointerType === "mouse" && show(null);
  paragraph.onblur = (event) => event.relatedTarget?.contains(current) || show(null);
  paragraph.onfocus = () => paragraph.matches(":focus-visible") && show(all()[0], { speak: true });
  paragraph.onkeydown = (event) => {
    const spans = all();
    const at = spans.indexOf(current);
    const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: spans.length - 1 }[event.key];
    if (event.key === "Escape") show(null);
    if (!spans[next]) return;
    event.preventDefault();
    spans[next].scrollIntoView({ block: "nearest" });
    show(spans[next], { speak: true });
  };
}

document.addEventListener("pointerdown", (event) => event.target.closest("[data-level]") || show(null));

function show(span, { speak = false } = {}) {
  const run = tokens.get(span);
  current?.classList.remove("current");
  current = run ? span : null;
  popup.hidden = !run;
  if (!run) return;
  span.classList.add("current");
  popup.replaceChildren(...(run[1] ? partsOf(run) : alternativesTo(run[0])));
  const box = span.getClientRects()[0];
  const fitsBelow = box.bottom + popup.offsetHeight + 16 < innerHeight;
  popup.style.top = `${fitsBelow ? box.bottom + 8 : Math.max(box.top - popup.offsetHeight - 8, 0)}px`;
  popup.style.left = `${Math.max(Math.min(box.left, innerWidth - popup.offsetWidth - 12), 0)}px`;
  if (speak) byId("announcer").textContent = `${textOf(run)}: ${percent(logprobOf(run))}`;
}

/** Fewer alternatives for each, so that a character of four tokens fits on a phone. */
function partsOf(run) {
  const parts = run.flatMap((token, at) => [
    element("p", "", `Token ${at + 1} of ${run.length}`),
    ...alternativesTo({ ...token, top: token.top.slice(0, 3) }),
  ]);
  return [element("p", "whole", `${spelt(textOf(run))} as a whole: ${percent(logprobOf(run))}`), ...parts];
}

function alternativesTo(token) {
  const isListed = token.top.some(([name]) => name === token.name);
  const listed = isListed ? token.top : [...token.top, [token.name, token.logprob]];
  return listed.map(([name, logprob]) => row(spelt(name), logprob, name === token.name));
}

const spelt = (name) => name.replaceAll(" ", "·").replaceAll("\n", "↵");

export function row(name, logprob, isChosen) {
  const bar = element("i");
  bar.style.width = `${100 * Math.exp(logprob)}%`;
  return element("div", isChosen ? "chosen" : "", element("span", "", name), bar, element("span", "", percent(logprob)));
}

function percent(logprob) {
  const share = 100 * Math.exp(logprob);
  return share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`;
}

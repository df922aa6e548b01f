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
      name: token,
      logprob,
      top: top_logprobs.map((other) => [other.token, other.logprob]),
    }));
  }
  const letters = Array.from(text);
  const starts = logprobs?.text_offset?.map((at, _, all) => at - all[0]) ?? [];
  return starts.map((start, index) => ({
    text: letters.slice(start, starts[index + 1]).join(""),
    name: logprobs.tokens[index],
    logprob: logprobs.token_logprobs[index],
    top: Object.entries(logprobs.top_logprobs?.[index] ?? {}).sort((a, b) => b[1] - a[1]),
  }));
}

export function appendText(paragraph, text, found) {
  // The text is what counts, should the tokens not spell it.
  if (found.map((token) => token.text).join("") !== text) return paragraph.append(text);
  for (const token of found.filter((each) => each.text)) {
    const span = element("span", "", token.text);
    span.dataset.level = LEVELS.filter((level) => Math.exp(token.logprob) >= level).length;
    tokens.set(span, token);
    paragraph.append(span);
    paragraph.tabIndex = 0;
  }
}

export function makeExplorable(paragraph) {
  const all = () => [...paragraph.querySelectorAll("[data-level]")];
  paragraph.onpointerover = (event) => show(event.target);
  paragraph.onpointerleave = paragraph.onblur = () => show(null);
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

function show(span, { speak = false } = {}) {
  const token = tokens.get(span);
  current?.classList.remove("current");
  current = token ? span : null;
  popup.hidden = !token;
  if (!token) return;
  span.classList.add("current");
  const isListed = token.top.some(([name]) => name === token.name);
  const listed = isListed ? token.top : [...token.top, [token.name, token.logprob]];
  popup.replaceChildren(...listed.map(([name, logprob]) => row(name, logprob, name === token.name)));
  const box = span.getClientRects()[0];
  const fitsBelow = box.bottom + popup.offsetHeight + 16 < innerHeight;
  popup.style.top = `${fitsBelow ? box.bottom + 8 : box.top - popup.offsetHeight - 8}px`;
  popup.style.left = `${Math.max(Math.min(box.left, innerWidth - popup.offsetWidth - 12), 0)}px`;
  if (speak) byId("announcer").textContent = `${token.name}: ${percent(token.logprob)}`;
}

function row(name, logprob, isChosen) {
  const bar = element("i");
  bar.style.width = `${100 * Math.exp(logprob)}%`;
  const spelt = name.replaceAll(" ", "·").replaceAll("\n", "↵");
  return element("div", isChosen ? "chosen" : "", element("span", "", spelt), bar, element("span", "", percent(logprob)));
}

function percent(logprob) {
  const share = 100 * Math.exp(logprob);
  return share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`;
}

import { stringify } from "./json.js";

export const BASE_URL = new URL("v1", document.baseURI).href;

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

function down(message) {
  return Object.assign(new ApiError(message), { isDown: true });
}

export async function call(path, key, { body, signal } = {}) {
  if (/[^ -~]/.test(key)) throw new ApiError("A key has only ASCII characters.", 401);
  const isForm = body instanceof FormData;
  const headers = isForm ? {} : { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const options = body ? { method: "POST", body: isForm ? body : stringify(body) } : {};
  const response = await fetch(`${BASE_URL}/${path}`, { headers, signal, ...options }).catch(() => {
    throw down("The server cannot be reached.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new ApiError(reply.error?.message ?? `The server answered ${response.status}.`, response.status);
}

/** Yields null for a comment, by which the server says that it is still there. */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let block; !(block = await reader.read().catch(() => ({ done: true }))).done; ) {
    const frames = (rest + block.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const chunk = frame.startsWith("data: ") ? JSON.parse(frame.slice(6)) : null;
      if (chunk?.error?.code === "shutting_down") throw down(chunk.error.message);
      if (chunk?.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw down("The server went away in the middle of this reply.");
}

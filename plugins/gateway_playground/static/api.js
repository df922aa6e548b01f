export const BASE_URL = new URL("v1", document.baseURI).href;

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(path, key, { body, signal } = {}) {
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(`${BASE_URL}/${path}`, { headers, signal, ...options });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new ApiError(reply.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let block; !(block = await reader.read()).done; ) {
    const frames = (rest + block.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter((each) => each.startsWith("data: "))) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice(6));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("The reply broke off.");
}

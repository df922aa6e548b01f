// The images and documents that will go with the next message. Each is a part of its content.

import { byId, element } from "./dom.js";

const parts = new WeakMap();

export const attached = () => [...byId("attached").children].map((button) => parts.get(button));

export function preview({ image_url, file }) {
  if (file) return element("span", "document", file.filename);
  return Object.assign(new Image(), { src: image_url.url, alt: "An attached image" });
}

export function withAttachments(text, others) {
  return others.length ? [...others, { type: "text", text }] : text;
}

export function attach(part) {
  const button = Object.assign(element("button", "", preview(part)), { type: "button", title: "Remove this" });
  button.onclick = () => button.remove();
  parts.set(button, part);
  byId("attached").append(button);
}

// The server says what it cannot read.
async function read(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error) byId("notice").textContent = `${file.name} cannot be read: ${reader.error.message}`;
    else if (file.type.startsWith("image/")) attach({ type: "image_url", image_url: { url: reader.result } });
    else attach({ type: "file", file: { filename: file.name, file_data: reader.result } });
  }
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = async ({ target }) => {
  await read(target.files);
  target.value = "";
};
byId("prompt").onpaste = (event) => byId("attach").hidden || read(event.clipboardData.files);

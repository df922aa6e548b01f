// The images that will go with the next message.

import { byId, element } from "./dom.js";

export const attached = () => [...byId("attached").querySelectorAll("img")].map((image) => image.src);

export function picture(url) {
  return Object.assign(new Image(), { src: url, alt: "An attached image" });
}

export function withImages(text, urls) {
  const images = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return images.length ? [...images, { type: "text", text }] : text;
}

export function attach(url) {
  const button = Object.assign(element("button", "", picture(url)), { type: "button", title: "Remove this image" });
  button.onclick = () => button.remove();
  byId("attached").append(button);
}

async function read(files) {
  for (const file of [...files].filter((each) => each.type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.result) attach(reader.result);
  }
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = async ({ target }) => {
  await read(target.files);
  target.value = "";
};
byId("prompt").onpaste = (event) => byId("attach").hidden || read(event.clipboardData.files);

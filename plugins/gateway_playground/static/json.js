// JSON that is sent as it was typed. Parsing would round a large integer, and reorder keys like "2024".
export class Raw {
  constructor(text) {
    this.text = text.trim();
  }
}

export function stringify(value, indent) {
  const mark = crypto.getRandomValues(new BigUint64Array(2)).join("");
  const raws = [];
  const text = JSON.stringify(value, (_, each) => (each instanceof Raw ? raws.push(each.text) && mark : each), indent);
  return text.replaceAll(`"${mark}"`, () => raws.shift());
}

/** Marks a control as invalid unless it has JSON, and returns what is wrong. */
export function requireJson(control, isNeeded, text = control.value) {
  let problem = "";
  try {
    if (isNeeded) JSON.parse(text);
  } catch (error) {
    problem = `${control.dataset.advice ?? "This should be JSON."} (${error.message})`;
  }
  control.setCustomValidity(problem);
  control.setAttribute("aria-invalid", Boolean(problem));
  return problem;
}

// DOM helpers. Strings only become text nodes, so no label can inject markup.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") setStyles(element, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export function createElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElement(tagName), attributes, children);
}

export function createSvgElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tagName), attributes, children);
}

export function createButton(content, onclick, attributes = {}) {
  return createElement("button", { type: "button", onclick, ...attributes }, content);
}

export const getElement = (id) => document.getElementById(id);

export function setStyles(element, styles) {
  for (const [name, value] of Object.entries(styles)) element.style.setProperty(name, value);
}

export function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

export function downloadBlob(fileName, blob) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** `onInput` receives every intermediate value; `onChange` is called when the slider is released. */
export function createThresholdSlider(value, onInput, onChange = () => {}) {
  const output = createElement("output", { "aria-hidden": "true" }, value.toFixed(2));
  const input = createElement("input", {
    type: "range", min: 0, max: 1, step: 0.01, value, id: "threshold", onchange: onChange,
    oninput: () => {
      output.textContent = input.valueAsNumber.toFixed(2);
      onInput(input.valueAsNumber);
    },
  });
  return createElement("div", { class: "field slider" }, createElement("label", { for: input.id }, "Threshold"), input, output);
}

/** Move a slider of `createThresholdSlider` without calling its handlers. */
export function setSliderValue(input, value) {
  input.value = value;
  input.nextElementSibling.textContent = value.toFixed(2);
}

/** Open a modal dialog and return the value of the button that closed it, or "" for Escape. */
export async function showDialog(dialog) {
  dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue;
}

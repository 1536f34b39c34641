// DOM helpers. Text only ever enters the page through textContent, so a case name cannot become markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tagName, text = "", className = "") {
  const element = document.createElement(tagName);
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

export function setListItems(list, texts) {
  list.replaceChildren(...texts.map((text) => createElement("li", text)));
}

export const waitForPaint = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

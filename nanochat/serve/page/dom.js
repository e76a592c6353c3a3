// Text enters the page only as text nodes, never as HTML.

export const $ = (selector, within = document) => within.querySelector(selector);
export const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Without text, it is hidden.
export function show(node, text) {
  Object.assign(node, { textContent: text ?? "", hidden: !text });
}

// Enter sends the text as it was typed, and Shift+Enter starts a new line.
export function onSend(form, textarea, send) {
  textarea.onkeydown = (event) => {
    const composing = event.isComposing || event.keyCode === 229; // that Enter picks a Chinese or Japanese word
    if (event.key !== "Enter" || event.shiftKey || composing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (textarea.value.trim()) send(textarea.value);
  };
}

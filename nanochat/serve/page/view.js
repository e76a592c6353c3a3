// Draws a chat. An exchange is {question, reply, error}, and it has a `reply` once the model has begun one.

import { $, fromTemplate, onSend, show } from "./dom.js";
import { replyNodes } from "./reply.js";
import { addToken, moveAmongTokens } from "./tokens.js";

const scroller = $("main");

// Returns a function that redraws the reply that is being written, with a notice if one is given.
export function drawChat(exchanges, writing, actions) {
  let redraw = null;
  const nodes = exchanges.flatMap((exchange, index) => {
    const question = questionNode(exchange, exchange === writing, index, actions);
    if (!exchange.reply && exchange !== writing) return [question];
    const node = fromTemplate("#reply");
    node.ariaBusy = String(exchange === writing);
    $(".again", node).onclick = () => actions.regenerate(index);
    $(".tokens", node).onkeydown = moveAmongTokens;
    drawReply(node, exchange);
    if (exchange === writing) redraw = (notice) => keepingTheEndInView(() => drawReply(node, exchange, notice));
    return [question, node];
  });
  $("#chat").replaceChildren(...nodes);
  scroller.scrollTop = scroller.scrollHeight;
  return (notice) => redraw?.(notice);
}

function questionNode({ question, reply, error }, isWriting, index, actions) {
  const node = fromTemplate("#question"), form = $("form", node), editor = $("textarea", form);
  const edit = (on) => {
    form.hidden = !on;
    editor.value = question;
    (on ? editor : $(".edit", node)).focus();
  };
  $(".text", node).textContent = question;
  $(".edit", node).onclick = () => edit(true);
  $(".cancel", form).onclick = () => edit(false);
  form.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    edit(false);
  };
  onSend(form, editor, (edited) => actions.edit(index, edited));
  if (!reply && !isWriting) {
    $(".unsent", node).hidden = false;
    $(".unsent span", node).textContent = `Not sent. ${error ?? "It was stopped before the model replied."}`;
    $(".retry", node).onclick = () => actions.retry(index);
  }
  return node;
}

function drawReply(node, { reply, error }, notice) {
  const { tokens = [], forgotten, seconds, ending } = reply ?? {};
  if (forgotten) notice ??= `The chat outgrew the model's context. Oldest messages unread: ${forgotten}.`;
  show($(".notice", node), notice);
  show($(".error", node), error);
  $(".text", node).replaceChildren(...replyNodes(tokens));
  for (const token of tokens.slice(node.querySelectorAll(".token").length)) addToken(node, token);
  const speed = tokens.length && `${tokens.length} tokens · ${Math.round(tokens.length / seconds)} tokens/s`;
  $(".speed", node).textContent = [speed, ending].filter(Boolean).join(" · ");
}

// Unless the reader has scrolled up.
function keepingTheEndInView(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

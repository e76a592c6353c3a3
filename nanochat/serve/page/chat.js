// The open chat, and all that can happen to it: a question, an edit, another reply, an undo.

import { chunksOf } from "./api.js";
import { $, show } from "./dom.js";
import { deleteChat, storeChat, tab } from "./storage.js";
import { drawChat } from "./view.js";

const TOO_LONG = ["context_length_exceeded", "request_too_large"];
const SILENCE = "The server has sent nothing for a while. It may be busy or stuck.";

export class Chat {
  running = null; // the AbortController of the reply that is being written

  // `page` has onRunning(isRunning), onLocked(), giveBack(text) and temperature().
  constructor(page) {
    this.page = page;
  }

  // `earlier` holds the exchanges as they were before each edit or new reply.
  open(stored) {
    this.stop();
    this.state = stored ?? { id: `${Date.now()}-${Math.random()}`, exchanges: [], earlier: [] };
    tab.set("chat", this.state.id);
    show($("#problem"), null);
    this.#draw();
  }

  stop() {
    this.running?.abort();
    this.running = null;
    this.page.onRunning(false);
  }

  ask(question) {
    if (this.running) return;
    this.state.earlier = [];
    this.#answer([...this.state.exchanges, { question }]);
  }

  // The model never read it, so it moves to the end.
  retry(index) {
    const { exchanges } = this.state;
    if (!this.running) this.#answer([...exchanges.toSpliced(index, 1), { question: exchanges[index].question }]);
  }

  edit(index, question, isRegenerating = false) {
    const { exchanges, earlier } = this.state;
    this.stop();
    earlier.push(exchanges);
    this.#answer([...exchanges.slice(0, index), { question }], { isEdit: true, isRegenerating });
  }

  regenerate(index) {
    this.edit(index, this.state.exchanges[index].question, true);
  }

  undo() {
    this.stop();
    this.state.exchanges = this.state.earlier.pop();
    this.#draw();
    this.#store(this.state);
  }

  async #answer(exchanges, { isEdit, isRegenerating } = {}) {
    const { state } = this, exchange = exchanges.at(-1), controller = (this.running = new AbortController());
    const messages = exchanges.filter(({ reply }) => reply).flatMap(({ question, reply }) => [
      { role: "user", content: question },
      { role: "assistant", content: reply.content },
    ]);
    messages.push({ role: "user", content: exchange.question });
    state.exchanges = exchanges;
    show($("#problem"), null);
    this.page.onRunning(true);
    const redraw = this.#draw(exchange), began = performance.now();
    const saving = setInterval(() => this.#store(state), 1000);
    this.#store(state);
    let code;
    try {
      for await (const chunk of chunksOf(messages, this.page.temperature(), controller.signal, () => redraw(SILENCE))) {
        receive(exchange, chunk, (performance.now() - began) / 1000);
        redraw();
      }
      $("#spoken").textContent = exchange.reply.content; // a screen reader hears the reply once, and whole
    } catch (error) {
      code = error.code;
      if (controller.signal.aborted && exchange.reply) exchange.reply.ending = "stopped";
      if (!controller.signal.aborted) exchange.error = code === "invalid_api_key" ? "The API key is needed." : error.message;
    }
    clearInterval(saving);
    if (this.running === controller) this.stop();
    if (code === "invalid_api_key") this.page.onLocked();

    const isShown = this.state.exchanges === exchanges;
    if (!exchange.reply && isShown && (isRegenerating || TOO_LONG.includes(code))) {
      state.exchanges = isEdit ? state.earlier.pop() : exchanges.slice(0, -1); // nothing came to take the old one's place
      if (!isRegenerating) this.page.giveBack(exchange.question);
      show($("#problem"), exchange.error);
    }
    if (isShown && !exchange.reply) this.#draw();
    else if (isShown) {
      redraw(); // in place, so as to keep the reader's selection and scroll
      $(".reply:last-child").ariaBusy = "false";
    }
    if (!state.deleted) this.#store(state);
  }

  #draw(writing) {
    $("#replaced").hidden = !this.state.earlier.length;
    return drawChat(this.state.exchanges, writing, this);
  }

  #store(state) {
    const stored = state.exchanges.length ? storeChat({ ...state, updated: Date.now() }) : deleteChat(state.id);
    stored.catch(() => show($("#problem"), "This browser would not store the chat, so a reload will lose it."));
  }
}

function receive(exchange, { choices: [{ delta, logprobs, finish_reason }], forgotten_messages }, seconds) {
  if (!logprobs && !finish_reason && !delta.content) return; // the chunk that only names the role
  const reply = (exchange.reply ??= { content: "", tokens: [], forgotten: forgotten_messages });
  reply.content += delta.content ?? "";
  reply.tokens.push(...(logprobs?.content ?? []));
  reply.seconds = seconds;
  if (finish_reason === "length") reply.ending = "cut at the length limit";
}

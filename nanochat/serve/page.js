// The chat page: a client of /v1/chat/completions like any other. It always asks for logprobs, so the token view
// is ready for every reply. Text enters the page only as text nodes, never as HTML.

const $ = (selector, within = document) => within.querySelector(selector);
const chat = $("#chat"), scroller = $("main"), box = $("#message"), temperature = $("#temperature");
const turns = []; // {role, content, node}
let running = null; // the AbortController of the reply that is being written
let key = "";

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function addTurn(role, content, template) {
  const turn = { role, content, node: $(template).content.firstElementChild.cloneNode(true) };
  turns.push(turn);
  chat.append(turn.node);
  return turn;
}

function forgetFrom(index) {
  running?.abort();
  for (const turn of turns.splice(index)) turn.node.remove();
}

function show(node, text) {
  Object.assign(node, { textContent: text, hidden: false });
}

// Talking to the server.

async function* chunksOf(messages, signal) {
  const settings = { temperature: temperature.valueAsNumber, top_k: 50, logprobs: true, top_logprobs: 5 };
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify({ model: "nanochat", messages, stream: true, ...settings }),
    signal,
  });
  if (response.status === 401) {
    $("#unlock").hidden = false;
    $("#key").select();
    $("#key").focus();
    throw new Error(key ? "That key is wrong. Enter it again below." : "This server needs its API key. Enter it below.");
  }
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function ask(text) {
  const turn = addTurn("user", text, "#question"), form = $("form", turn.node), editor = $("textarea", form);
  const edit = (on) => {
    form.hidden = !on;
    editor.value = text;
    (on ? editor : $(".edit", turn.node)).focus();
  };
  $(".text", turn.node).textContent = text;
  $(".edit", turn.node).onclick = () => edit(true);
  $(".cancel", form).onclick = () => edit(false);
  form.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    edit(false);
  };
  onSend(form, editor, (edited) => {
    forgetFrom(turns.indexOf(turn));
    ask(edited);
  });
  answer();
}

async function answer() {
  // A question that got no reply is left out: if it was too long, it would spoil every later one.
  const answered = (turn, index) => (turn.role === "user" ? turns[index + 1] : turn)?.content !== "";
  const messages = turns.filter(answered).map(({ role, content }) => ({ role, content }));
  const turn = addTurn("assistant", "", "#reply"), { node } = turn, write = writerOf($(".text", node));
  const controller = new AbortController(), began = performance.now();
  let count = 0, speed = "", ending = "";
  $(".again", node).onclick = () => regenerate(turn);
  $(".tokens", node).onkeydown = moveAmongTokens;
  setRunning(controller);
  node.ariaBusy = "true";
  scroller.scrollTop = scroller.scrollHeight;
  if (matchMedia("(hover: hover)").matches) box.focus(); // on a phone this would raise the keyboard
  try {
    for await (const chunk of chunksOf(messages, controller.signal)) {
      const [{ delta, logprobs, finish_reason }] = chunk.choices, forgotten = chunk.forgotten_messages;
      keepingTheEndInView(() => {
        if (forgotten) show($(".notice", node), `The chat outgrew the model's context. Oldest messages unread: ${forgotten}.`);
        turn.content += delta.content ?? "";
        for (const token of logprobs?.content ?? []) {
          write(token);
          addToken(node, token);
          count += 1;
          speed = `${count} tokens · ${Math.round((1000 * count) / (performance.now() - began))} tokens/s`;
        }
        $(".speed", node).textContent = speed;
      });
      if (finish_reason === "length") ending = "cut at the length limit";
    }
    $("#spoken").textContent = turn.content; // a screen reader hears the reply once, and whole
  } catch (error) {
    const reason = error instanceof TypeError ? "The server cannot be reached. Is it still running?" : error.message;
    if (controller.signal.aborted) ending = "stopped";
    else keepingTheEndInView(() => show($(".error", node), reason));
  }
  $(".speed", node).textContent = [speed, ending].filter(Boolean).join(" · ");
  node.ariaBusy = "false";
  if (running === controller) setRunning(null);
}

function regenerate(turn) {
  forgetFrom(turns.indexOf(turn));
  answer();
}

function setRunning(controller) {
  if (document.activeElement === $("#stop")) box.focus(); // it is about to be hidden
  running = controller;
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
}

let scrollDue = false;

// Unless the reader has scrolled up. Measuring forces a layout, so it is done once a frame.
function keepingTheEndInView(change) {
  if (!scrollDue) {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
    scrollDue = true;
    requestAnimationFrame(() => {
      scrollDue = false;
      if (atEnd) scroller.scrollTop = scroller.scrollHeight;
    });
  }
  change();
}

// A reply as text. It is built from the tokens, so only a real call of the calculator looks like one.

function writerOf(text) {
  const decoder = new TextDecoder(); // it holds back the bytes of an unfinished character
  let place = text, call = null;
  return ({ token, bytes }) => {
    if (bytes) {
      place.append(decoder.decode(Uint8Array.from(bytes), { stream: true }));
    } else if (token === "<|python_start|>") {
      place = call = text.appendChild(element("span", "call"));
      call.title = "The model called the calculator";
    } else if (token === "<|output_start|>" && call) {
      place = call.appendChild(element("b", "result", " = "));
    } else {
      place = text;
    }
  };
}

// A reply as tokens.

const chanceOf = (token) => Math.exp(token.logprob);
const percent = (chance) => (chance < 0.001 ? "<0.1%" : `${(100 * chance).toFixed(1)}%`);
const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");

function addToken(reply, token) {
  const tokens = $(".tokens", reply), node = element("span", "token", token.token.replaceAll("\n", "↵"));
  node.classList.toggle("special", !token.bytes);
  node.classList.toggle("forced", Boolean(token.forced));
  node.style.setProperty("--doubt", 1 - chanceOf(token));
  node.title = token.forced ? "From the calculator" : percent(chanceOf(token));
  node.role = "button";
  node.tabIndex = tokens.firstChild ? -1 : 0; // Tab stops once in a reply, not at each token
  node.onfocus = () => {
    for (const other of tokens.querySelectorAll('[tabindex="0"]')) {
      other.tabIndex = -1;
      other.classList.remove("selected");
    }
    node.tabIndex = 0;
    node.classList.add("selected");
    keepingTheEndInView(() => showOdds($(".odds", reply), token));
  };
  tokens.append(node);
  if (token.token.includes("\n")) tokens.append(element("br", ""));
}

function showOdds(panel, taken) {
  const isTaken = (token) => token.token === taken.token;
  const rows = [...taken.top_logprobs, ...(taken.top_logprobs.some(isTaken) ? [] : [taken])].map((token) => {
    const bar = element("span", "bar");
    bar.style.setProperty("--chance", chanceOf(token));
    return element("li", isTaken(token) ? "taken" : "", element("code", "", visible(token.token)), bar, percent(chanceOf(token)));
  });
  const title = taken.forced ? "The calculator wrote this token. The model's own guesses:" : "The model's odds for this place";
  panel.replaceChildren(element("p", "", title), element("ol", "", ...rows));
  panel.hidden = false;
}

function moveAmongTokens(event) {
  const all = [...event.currentTarget.querySelectorAll(".token")], at = all.indexOf(event.target);
  const next = { ArrowLeft: all[at - 1], ArrowRight: all[at + 1], Home: all[0], End: all.at(-1) };
  if (!(event.key in next)) return;
  event.preventDefault();
  next[event.key]?.focus();
}

// The controls.

function onSend(form, textarea, send) {
  textarea.onkeydown = (event) => {
    const composing = event.isComposing || event.keyCode === 229; // that Enter picks a Chinese or Japanese word
    if (event.key !== "Enter" || event.shiftKey || composing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (textarea.value.trim()) send(textarea.value.trim());
  };
}

box.oninput = () => {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
};
onSend($("#composer"), box, (text) => {
  if (running) return;
  box.value = "";
  box.oninput();
  ask(text);
});
for (const example of document.querySelectorAll("#welcome button")) example.onclick = () => ask(example.textContent);
$("#stop").onclick = () => running?.abort();
document.onkeydown = (event) => void (event.key === "Escape" && running?.abort());
$("#new").onclick = () => {
  forgetFrom(0);
  box.focus();
};
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  key = $("#key").value.trim();
  $("#unlock").hidden = true;
  if (turns.length) regenerate(turns.at(-1));
};
$("#theme").onclick = () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};
temperature.oninput = () => ($("output").value = temperature.valueAsNumber.toFixed(1));
temperature.oninput();

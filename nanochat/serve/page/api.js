// A client of /v1/chat/completions like any other. It always asks for logprobs, so the token view is always ready.

import { tab } from "./storage.js";

const SLOW_SECONDS = 15, HUNG_SECONDS = 60;

const authorization = () => (tab.get("key") ? { Authorization: `Bearer ${tab.get("key")}` } : {});
const failure = (message, code) => Object.assign(new Error(message), { code });

export async function isLocked() {
  const response = await fetch("v1/models", { headers: authorization() }).catch(() => null);
  return response?.status === 401;
}

// Before its first token a request may be in the queue, so silence ends it only after one.
export async function* chunksOf(messages, temperature, signal, onSilence) {
  const hung = new AbortController();
  let timers = [], begun = false;
  const heard = () => {
    timers.forEach(clearTimeout);
    timers = [setTimeout(onSilence, 1000 * SLOW_SECONDS)];
    if (begun) timers.push(setTimeout(() => hung.abort(), 1000 * HUNG_SECONDS));
  };
  try {
    heard();
    const body = { model: "nanochat", messages, temperature, top_k: 50, stream: true, logprobs: true, top_logprobs: 5 };
    for await (const chunk of eventsOf(await post(body, AbortSignal.any([signal, hung.signal])))) {
      begun ||= Boolean(chunk.choices[0].logprobs);
      heard();
      yield chunk;
    }
  } catch (error) {
    if (hung.signal.aborted) throw failure(`The server sent nothing for ${HUNG_SECONDS} seconds. Look at its log.`);
    throw error instanceof TypeError ? failure("The server cannot be reached. Is it still running?") : error;
  } finally {
    timers.forEach(clearTimeout);
  }
}

async function post(body, signal) {
  const headers = { "Content-Type": "application/json", ...authorization() };
  const response = await fetch("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw failure(error?.message ?? `The server answered ${response.status}.`, error?.code);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw failure("The connection ended before the reply did.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error.message);
      yield chunk;
    }
  }
}

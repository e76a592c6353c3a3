// The chat page starts here: its controls, and the settings that they keep.

import { isLocked } from "./api.js";
import { Chat } from "./chat.js";
import { $, element, onSend, show } from "./dom.js";
import { deleteChat, settings, storedChat, storedChats, tab } from "./storage.js";

const box = $("#message"), temperature = $("#temperature"), showTokens = $("#show-tokens");
const style = document.documentElement.style;

const chat = new Chat({
  temperature: () => temperature.valueAsNumber,
  giveBack: (text) => setDraft([text, box.value].filter(Boolean).join("\n\n")),
  onLocked: askForKey,
  onRunning(isRunning) {
    const wantsKeys = isRunning && matchMedia("(hover: hover)").matches; // on a phone this would raise the keyboard
    if (wantsKeys || document.activeElement === $("#stop")) box.focus();
    $("#send").hidden = isRunning;
    $("#stop").hidden = !isRunning;
  },
});

// Writing.

function setDraft(text) {
  if (box.value !== text) box.value = text;
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
  settings.set("draft", text);
}

box.oninput = () => setDraft(box.value);
onSend($("#composer"), box, (text) => {
  if (chat.running) return;
  setDraft("");
  chat.ask(text);
});
for (const example of document.querySelectorAll("#welcome button")) example.onclick = () => chat.ask(example.textContent);
$("#stop").onclick = () => chat.stop();
$("#undo").onclick = () => chat.undo();
document.onkeydown = (event) => void (event.key === "Escape" && chat.stop());

// A click often puts another button in its place, as Stop takes Send's, so the second of a double click is dropped.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

// The list of chats.

async function listChats() {
  const chats = (await storedChats()).sort((a, b) => b.updated - a.updated);
  $("#chats ul").replaceChildren(...chats.map((stored) => {
    const title = element("button", "title", stored.exchanges[0].question.slice(0, 100));
    const remove = element("button", "quiet", "Delete"), isOpen = stored.id === chat.state.id;
    title.ariaCurrent = String(isOpen);
    title.onclick = () => {
      if (!isOpen) chat.open(stored);
      $("#chats").hidePopover();
    };
    remove.onclick = async () => {
      if (!confirm(`Delete the chat "${title.textContent}"?`)) return;
      if (isOpen) {
        chat.state.deleted = true; // or a reply that is being written would store it again
        chat.open();
      }
      await deleteChat(stored.id);
      listChats();
    };
    return element("li", "", title, remove);
  }));
}

$("#chats").ontoggle = (event) => void (event.newState === "open" && listChats());
$("#new").onclick = () => {
  chat.open();
  box.focus();
};

// The key.

function askForKey() {
  $("#unlock").hidden = false;
  $("#key").select();
  $("#key").focus();
}

$("#unlock").onsubmit = async (event) => {
  event.preventDefault();
  tab.set("key", $("#key").value.trim());
  const isWrong = await isLocked(), { exchanges } = chat.state;
  show($("#problem"), isWrong ? "That key is wrong." : null);
  if (isWrong) return askForKey();
  $("#unlock").hidden = true;
  box.focus();
  if (exchanges.length && !exchanges.at(-1).reply) chat.retry(exchanges.length - 1);
};

// Settings.

function showSettings() {
  temperature.value = settings.get("temperature") ?? temperature.defaultValue;
  $("output").value = temperature.valueAsNumber.toFixed(1);
  showTokens.checked = settings.get("tokens") ?? false;
  style.colorScheme = settings.get("theme") ?? "";
}

function change(name, value) {
  settings.set(name, value);
  showSettings();
}

temperature.oninput = () => change("temperature", temperature.valueAsNumber);
showTokens.onchange = () => change("tokens", showTokens.checked);
$("#theme").onclick = () => {
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  change("theme", dark ? "light" : "dark");
};

addEventListener("pageshow", showSettings); // which Back fires too
showSettings();
setDraft(box.value || (settings.get("draft") ?? ""));
const lastOpen = tab.get("chat");
chat.open(lastOpen && (await storedChat(lastOpen)));
if (await isLocked()) askForKey();

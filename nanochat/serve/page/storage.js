// What outlives a reload. Chats go to IndexedDB, since their tokens' probabilities would soon fill localStorage.
// A browser may refuse to store anything; the page then works as long as it stays open.

const NAME = "nanochat.v1";

function settingsIn(storage) {
  const values = {};
  return {
    get(name) {
      try {
        return JSON.parse(window[storage].getItem(`${NAME}.${name}`)) ?? values[name];
      } catch {
        return values[name];
      }
    },
    set(name, value) {
      values[name] = value;
      try {
        window[storage].setItem(`${NAME}.${name}`, JSON.stringify(value));
      } catch {}
    },
  };
}

export const settings = settingsIn("localStorage"); // the draft, temperature, token view and theme
export const tab = settingsIn("sessionStorage"); // the API key, and which chat is open

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open(NAME);
  request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

async function transact(mode, action) {
  const transaction = (await database).transaction("chats", mode), request = action(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const storedChats = () => transact("readonly", (chats) => chats.getAll()).catch(() => []);
export const storedChat = (id) => transact("readonly", (chats) => chats.get(id)).catch(() => null);
export const storeChat = (chat) => transact("readwrite", (chats) => chats.put(chat));
export const deleteChat = (id) => transact("readwrite", (chats) => chats.delete(id));

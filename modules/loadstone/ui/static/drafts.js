// Keeps what has been typed and not yet sent or saved. It is in the browser, so that it is safe while the server is down.
// Each tab reads its own copy first, so two tabs never overwrite each other. The shared copy outlives the tab.
const DRAFT_DAYS = 30;
const draftsInMemory = new Map(); // for when the storage is full

const draftKey = (name) => `draft ${JSON.stringify([builtFor.user, name])}`;

function keptDraft(name) {
  if (draftsInMemory.has(name)) return draftsInMemory.get(name);
  const stored = sessionStorage.getItem(draftKey(name)) ?? localStorage.getItem(draftKey(name));
  return stored ? JSON.parse(stored).value : null;
}

// With null, it is forgotten.
function keepDraft(name, value) {
  draftsInMemory.set(name, value);
  for (const storage of [sessionStorage, localStorage]) {
    storage.removeItem(draftKey(name));
    try {
      if (value !== null) storage.setItem(draftKey(name), JSON.stringify({ at: Date.now(), value }));
    } catch {
      // The storage is full.
    }
  }
}

onStart(() => {
  const oldest = Date.now() - DRAFT_DAYS * 24 * 3600 * 1000;
  for (const [key, stored] of Object.entries(localStorage)) {
    if (key.startsWith("draft ") && JSON.parse(stored).at < oldest) localStorage.removeItem(key);
  }
});

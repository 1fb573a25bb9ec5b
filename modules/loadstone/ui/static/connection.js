// Ties the page to the server that built it and to the person it was built for, and leaves when either has changed.
let leaving = false;

// The request is left unanswered, so that nothing acts on it, or reports it, while the page goes.
function leave(go) {
  if (!leaving) go();
  leaving = true;
  return new Promise(() => {});
}

// Gradio reloads the page too, when the server comes back after an event has failed.
addEventListener("pagehide", () => started && sessionStorage.setItem("tab", showingTab()));

// Gradio's client has no hook for its requests, but it calls this for each.
const plainFetch = window.fetch;
window.fetch = async (resource, options) => {
  if (new URL(resource.url ?? resource, location.href).origin !== location.origin || String(resource).startsWith("blob:")) {
    return plainFetch(resource, options);
  }
  const headers = new Headers(options?.headers ?? resource.headers);
  headers.set("Loadstone-Page", builtFor.page);
  const answer = await plainFetch(resource, { ...options, headers });
  if (answer.status === 401) return leave(() => location.replace("/sign-in"));
  return answer.headers.has("Loadstone-Page") ? leave(() => location.reload()) : answer;
};

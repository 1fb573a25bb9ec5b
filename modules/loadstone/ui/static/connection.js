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

// Requests can overtake each other, so the events of a lane go one at a time. See in_lane in wiring.py.
const lanes = (Loadstone._lanes = new Map()); // the last event of each lane that still awaits an answer
let pageEvents = 0;

function inLane(lane, request) {
  async function exchange() {
    const answer = await request();
    const body = await answer.clone().text(); // read now, so that Gradio has drawn it before anything else runs
    return Object.assign(answer, { json: async () => JSON.parse(body) });
  }
  const turn = (lanes.get(lane) ?? Promise.resolve()).then(exchange, exchange);
  lanes.set(lane, turn);
  if (lane === "page") pageEvents += 1;
  return turn.finally(() => lanes.get(lane) === turn && lanes.delete(lane));
}

// For an event that the page sends by itself: it must not carry values that an answer on its way is about to change.
function whenAnswered(then) {
  setTimeout(() => (lanes.has("page") ? whenAnswered(then) : then()), 50);
}

// Gradio's client has no hook for its requests, but it calls this for each.
const plainFetch = window.fetch;
let accountChange = null; // its answer may bring a new session, for want of which another request was refused meanwhile
window.fetch = async (resource, options) => {
  if (new URL(resource.url ?? resource, location.href).origin !== location.origin || String(resource).startsWith("blob:")) {
    return plainFetch(resource, options);
  }
  const headers = new Headers(options?.headers ?? resource.headers);
  headers.set("Loadstone-Page", builtFor.page);
  const request = () => plainFetch(resource, { ...options, headers });
  const lane = String(resource).includes("/gradio_api/run/") && builtFor.lanes[JSON.parse(options.body).fn_index];
  const sent = lane ? inLane(lane, request) : request();
  if (String(resource).includes("/ui/users/")) accountChange = sent;
  const answer = await sent;
  if (answer.status === 401) return leave(() => (accountChange ? accountChange.finally(() => location.reload()) : location.replace("/sign-in")));
  return answer.headers.has("Loadstone-Page") ? leave(() => location.reload()) : answer;
};

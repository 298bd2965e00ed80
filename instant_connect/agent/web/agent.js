import { InstantConnect } from "./instant-connect.js";

const STAGES = {
  pause: "Pause",
  recognition: "Recognition",
  first_token: "First token",
  first_phrase: "First phrase",
  synthesis: "Synthesis",
  end_of_turn: "End of turn",
};
const HANDOVERS = {
  "compaction done": "The context was compacted",
  "move done": "The call moved to another process",
  "reconnect done": "The conversation was restored",
  "reconnect failed": "The conversation could not be restored",
};
const FULL_BAR = 1500;
const MAX_ROWS = 500;

const $ = (id) => document.getElementById(id);
let client, call, microphone, resume;
let provisional = new Map();
const delegations = new Map();

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function say(text, error = false) {
  Object.assign($("status"), { textContent: text, className: error ? "error" : "" });
}

/** Changes a list, which keeps showing its end unless the reader has scrolled away. */
function follow(list, change) {
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  change(list);
  if (list.children.length > MAX_ROWS) list.firstChild.remove();
  if (atEnd) list.scrollTop = list.scrollHeight;
}

const show = {
  session(event) {
    resume = event.resume;
    $("delegate").textContent = event.delegate
      ? "Ask it to check, look up or work out something."
      : "There is no delegate. Start the agent with --delegate-url.";
  },
  transcript({ id, speaker, text, final, interrupted }) {
    follow($("transcript"), (list) => {
      const row = provisional.get(id) ?? list.appendChild(make("li", ""));
      Object.assign(row, { textContent: text, className: speaker });
      row.classList.toggle("provisional", !final);
      row.classList.toggle("interrupted", interrupted);
      if (final || !text) provisional.delete(id);
      else provisional.set(id, row);
      if (!text) row.remove();
    });
  },
  budget({ kind, ms }) {
    const total = Object.values(ms).reduce((a, b) => a + b, 0);
    const name = { reply: "Reply", filler: "Filler", interruption: "Fell silent for you" }[kind];
    const row = make("li", "", make("p", "row", name, make("b", "", `${total} ms`)));
    if (kind !== "interruption") {
      const parts = Object.entries(ms).map(([stage, time]) => {
        const part = Object.assign(make("span", stage), { title: `${STAGES[stage] ?? stage}: ${time} ms` });
        part.style.width = `${(100 * time) / Math.max(total, FULL_BAR)}%`;
        return part;
      });
      row.append(make("div", "bar", ...parts));
    }
    follow($("budgets"), (list) => list.append(row));
  },
  delegation({ id, state, request, text, ms }) {
    follow($("delegations"), (list) => {
      const row = delegations.get(id) ?? list.appendChild(make("li", ""));
      const ended = state === "done" || state === "failed";
      const label = ended ? `${state} in ${(ms / 1000).toFixed(1)} s` : state;
      const badge = make("span", `badge ${state === "done" ? "on" : state}`, label);
      row.replaceChildren(make("p", "row", make("span", "", request), badge), make("p", "note", text));
      if (ended) delegations.delete(id);
      else delegations.set(id, row);
    });
  },
  handover({ cause, state }) {
    const text = HANDOVERS[`${cause} ${state}`];
    if (text) follow($("transcript"), (list) => list.append(make("li", "note", text)));
  },
  error: ({ message }) => say(message, true),
};

function setLive(live) {
  Object.assign($("call"), { textContent: live ? "Hang up" : "Call", disabled: false });
  $("call").classList.toggle("live", live);
  $("message").disabled = $("send").disabled = !live;
}

/** The greeting does not wait for the microphone, which may need the user's consent. */
async function listen(current) {
  try {
    microphone ??= (await navigator.mediaDevices.getUserMedia({ audio: true })).getTracks()[0];
    if (current.reason) releaseMicrophone();
    else await current.audio.sender.replaceTrack(microphone);
  } catch {
    if (!current.reason) say("There is no microphone, but you can type.", true);
  }
}

function releaseMicrophone() {
  microphone?.stop();
  microphone = undefined;
}

async function connect(token) {
  $("call").disabled = true;
  say("Calling…");
  const click = performance.now();
  try {
    call = await client.connect();
  } catch (error) {
    releaseMicrophone();
    setLive(false);
    return say(error.message, true);
  }
  provisional = new Map();
  call.channel.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    show[event.type]?.(event);
  };
  $("speaker").srcObject = call.stream;
  if (token) call.channel.send(JSON.stringify({ type: "resume", token }));
  setLive(true);
  say(`Connected in ${Math.round(performance.now() - click)} ms${call.instant ? ", by ticket" : ""}.`);
  listen(call);
  const reason = await call.closed;
  call = undefined;
  for (const row of provisional.values()) row.classList.remove("provisional");
  if (reason.code === "connection-lost") return connect(resume);
  releaseMicrophone();
  setLive(false);
  say(reason.error ? reason.message : "The call has ended.", reason.error);
}

async function prepare(token) {
  client?.close();
  client = new InstantConnect(new URL(".", location), { audio: true, token });
  const ready = await client.ready;
  $("token-form").hidden = client.ticketError?.status !== 401;
  setLive(false);
  say(ready ? "Ready." : client.ticketError.message, !ready);
}

$("call").onclick = () => (call ? call.close() : connect(resume));
$("token-form").onsubmit = (event) => {
  event.preventDefault();
  prepare($("token").value.trim());
};
$("message-form").onsubmit = (event) => {
  event.preventDefault();
  const text = $("message").value.trim();
  if (text) call.channel.send(JSON.stringify({ type: "text", text }));
  $("message").value = "";
};
for (const [stage, name] of Object.entries(STAGES)) {
  $("stages").append(make("span", "", make("span", `key ${stage}`), name));
}
addEventListener("pagehide", () => call?.abort());
prepare();

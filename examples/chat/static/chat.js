const [log, status, form, input, send, stop] = ["#log", "#status", "form", "input", "#send", "#stop"].map((name) =>
  document.querySelector(name),
);
const NOTES = {
  EXECUTING: "Writing…",
  WAITING_APPROVAL: "Waiting for a colleague to approve this…",
  COMPLETED: "",
  CANCELLED: "Stopped.",
};

// Text goes in as a text node, so that a model cannot write markup.
function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.append(text);
  return element;
}

function setBusy(busy, note) {
  [send.disabled, stop.disabled, status.textContent] = [busy, !busy, note];
}

function follow(turn) {
  const events = new EventSource("events");
  // Each connection starts again from the text so far.
  events.onopen = () => turn.replaceChildren();
  events.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.message) {
      const bubble = document.getElementById(event.message) ?? add(turn, "p");
      bubble.id = event.message;
      if (event.text) bubble.append(event.text);
      else bubble.remove();
    } else {
      setBusy(!event.ended, NOTES[event.status] ?? "Something went wrong. Please try again.");
    }
    if (event.ended) {
      events.close();
      // Tokens are a preview. The reply is what counts.
      turn.replaceChildren();
      if (event.reply) add(turn, "p", event.reply);
    }
    form.scrollIntoView({ block: "nearest" });
  };
}

form.onsubmit = async (event) => {
  event.preventDefault();
  setBusy(true, "");
  const text = input.value;
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify({ text }) };
  if (!(await fetch("messages", request).catch(() => null))?.ok) return setBusy(false, "It could not be sent.");
  input.value = "";
  add(add(log, "div"), "p", text).parentElement.className = "user";
  follow(add(log, "div"));
};
stop.onclick = () => fetch("stop", { method: "POST" });
// After a reload, the page picks up the newest turn.
follow(add(log, "div"));

// The page at a server's `/`. It is an ordinary client of the chat API, which asks for the score's `view`.
(() => {
  const element = (id) => document.getElementById(id);
  const limits = element("form").dataset;
  const NO_SERVER = "The server cannot be reached. Check that it is still running, and ask again.";
  let files = [];
  let choosing = Promise.resolve(); // choices are checked in the order in which they were made
  let running = null;

  function say(message, isError = false) {
    element("status").textContent = message;
    element("status").classList.toggle("error", isError);
  }

  // Ends any request that is under way, and clears its answer.
  function reset() {
    running?.abort();
    element("draft").replaceChildren();
    element("result").replaceChildren();
    element("unchecked").hidden = element("stop").hidden = true;
    say("");
  }

  // Leaves the text that has arrived, marked as one that nothing vouches for.
  function giveUp(message, isError, isWhole = false) {
    running.abort();
    say(message, isError);
    element("stop").hidden = true;
    element("unchecked").hidden = !element("draft").textContent;
    element("unchecked").textContent = `This answer ${isWhole ? "" : "was cut off, and "}has not been checked.`;
  }

  // A choice that is refused leaves the photos and the answer as they were.
  async function take(chosen) {
    if (chosen.length > limits.maxImages) {
      throw new Error(`That is ${chosen.length} files, and this server takes ${limits.maxImages} at a time. Choose fewer.`);
    }
    await Promise.all(chosen.map(attachments.check));
    reset();
    files = chosen;
    element("chosen").textContent = files.map((file) => file.name).join(", ");
    element("drop").classList.add("chosen");
    element("previews").replaceChildren();
    for (const url of await Promise.all(files.map(attachments.preview))) {
      if (url) element("previews").append(Object.assign(new Image(), { src: url, alt: "" }));
    }
  }

  function choose(list) {
    const chosen = [...list];
    if (chosen.length) choosing = choosing.then(() => take(chosen)).catch((error) => say(error.message, true));
  }

  // The API calls a file "image 2", and says what is wrong. A person needs its name, and what to do next.
  function explain(error, status) {
    const reason = (error?.message ?? `it answered ${status}`).replace(/\.$/, "");
    const [label, number] = reason.match(/\bimage (\d+)/) ?? [];
    const name = files[number - 1] && `“${files[number - 1].name}”`;
    if (error?.code === "too_many_pages") {
      return `${name} has too many pages: this server reads ${limits.maxImages} at a time. Save the pages that you need as a new file.`;
    }
    if (error?.code === "too_many_pixels") return `${name} is too large to open. Save a smaller copy, and choose that.`;
    if (name) {
      const detail = reason.replace(`cannot read ${label}: `, "").replace(label, "it");
      return `${name} cannot be read (${detail}). Open it, save it again as a JPEG or a PDF, and choose that.`;
    }
    if (error?.code === "context_length_exceeded") return "That is too much for this model. Shorten the question, or choose fewer photos.";
    const advice = {
      401: "The API key is wrong. Check it, and ask again.",
      408: "The files took too long to arrive. Ask again, or choose smaller ones.",
      413: "The request is too large for this server. Shorten the question, or choose smaller files.",
      429: "The server's queue is full. Ask again in a moment.",
      503: "The server is starting or shutting down. Ask again in a moment.",
    };
    const next = status === 400 ? "Change the question or the photo, and ask again" : "Ask again, or look in the server's log";
    return advice[status] ?? `The server could not answer (${reason}). ${next}.`;
  }

  function lost() {
    throw new Error(NO_SERVER);
  }

  async function call(path, signal, body) {
    const headers = { "Content-Type": "application/json" };
    if (/[^ -~]/.test(element("key")?.value ?? "")) throw new Error(explain(null, 401));
    if (element("key")) headers.Authorization = `Bearer ${element("key").value}`;
    const response = await fetch(path, { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) }).catch(lost);
    if (response.ok) return response;
    throw new Error(explain((await response.json().catch(() => null))?.error, response.status));
  }

  async function* choices(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let read; !(read = await reader.read().catch(lost)).done; ) {
      const events = (rest + read.value).split("\n\n");
      rest = events.pop();
      for (const event of events.filter((event) => event.startsWith("data: {"))) {
        const chunk = JSON.parse(event.slice("data: ".length));
        if (chunk.error) throw new Error(explain(chunk.error, 500));
        yield* chunk.choices;
      }
    }
  }

  // Until the first word comes, says how many other requests the server has.
  async function watchQueue(signal, isWaiting) {
    while (isWaiting()) {
      await new Promise((resolve) => setTimeout(resolve, 1000));
      if (!isWaiting()) return;
      const metrics = await fetch("metrics", { signal }).then((reply) => reply.text()).catch(() => "");
      const others = (metrics.match(/^uqkernels_requests_held (\d+)/m)?.[1] ?? 1) - 1;
      const queue = `Waiting in the queue: the server has ${others} other request${others > 1 ? "s" : ""}…`;
      const message = others > 0 ? queue : "Looking at the photo…";
      if (isWaiting() && element("status").textContent !== message) say(message);
    }
  }

  async function ask(signal) {
    if (!files.length) throw new Error("Choose a photo first.");
    say("Sending…");
    element("stop").hidden = false;
    const text = element("question").value;
    const urls = await attachments.urls(files, limits.maxBytes - 1024 - 6 * text.length - 256 * files.length);
    const models = await (await call("v1/models", signal)).json();
    let score = null;
    let isWaiting = true;
    watchQueue(signal, () => isWaiting && !signal.aborted);
    const content = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
    const response = await call("v1/chat/completions", signal, {
      model: models.data[0].id,
      messages: [{ role: "user", content }],
      temperature: 0,
      stream: true,
      uncertainty: { view: true },
    });
    let ending = null;
    for await (const { delta, finish_reason } of choices(response)) {
      signal.throwIfAborted();
      if (isWaiting) say("Answering…");
      isWaiting = false;
      element("draft").append(delta.content ?? "");
      [score, ending] = [delta.uncertainty ?? score, finish_reason ?? ending];
    }
    if (!ending) lost();
    if (!score?.view) return giveUp(explain({ message: score?.error ?? "it sent no score" }, 500), true, ending === "stop");
    const view = new DOMParser().parseFromString(score.view, "text/html").querySelector(".uq-view");
    reset();
    element("result").replaceChildren(view);
    const named = (label, number) => (files[number - 1] ? `“${files[number - 1].name}”` : label);
    say(score.warning ? `Note: ${score.warning.replace(/\bimage (\d+)/g, named)}.` : "");
  }

  element("form").addEventListener("submit", async (event) => {
    event.preventDefault();
    await choosing;
    reset();
    const { signal } = (running = new AbortController());
    ask(signal).catch((error) => signal.aborted || giveUp(error.message, true));
  });
  element("stop").addEventListener("click", () => {
    giveUp("Stopped.", false);
    element("ask").focus();
  });
  element("file").addEventListener("change", (event) => {
    choose(event.target.files);
    event.target.value = ""; // or else choosing the same file again would be no change
  });
  document.addEventListener("paste", (event) => {
    // Word and Excel put a picture of the text beside it. A file manager puts the files' names beside the files.
    const [pasted, text] = [[...event.clipboardData.files], event.clipboardData.getData("text/plain").trim()];
    if (!pasted.length || (text && !pasted.some((file) => text.includes(file.name)))) return;
    event.preventDefault();
    choose(pasted);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files") && event.target.closest?.(".row input")) return; // dragged text
      event.preventDefault();
      element("drop").classList.toggle("over", type === "dragover");
      if (type === "drop") choose(event.dataTransfer.files);
    });
  }
})();

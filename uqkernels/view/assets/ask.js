// The page at a server's `/`. It is an ordinary client of the chat API, which asks for the score's `view`.
(() => {
  const element = (id) => document.getElementById(id);
  let photo = null; // a promise of the file as a data URL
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
    say("");
  }

  // The file is sent as it is, so that the server reads it as it would for any other client.
  function choose(file) {
    if (!file) return;
    reset();
    element("chosen").textContent = file.name;
    element("drop").classList.add("chosen");
    element("preview").hidden = true;
    photo = new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve((element("preview").src = reader.result));
      reader.onerror = () => reject(new Error(`${file.name} cannot be read`));
      reader.readAsDataURL(file);
    });
  }

  async function call(path, signal, body) {
    const headers = { "Content-Type": "application/json" };
    if (element("key")) headers.Authorization = `Bearer ${element("key").value}`;
    const response = await fetch(path, { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) });
    if (response.ok) return response;
    const reply = await response.json().catch(() => null);
    throw new Error(reply?.error?.message ?? `the server answered ${response.status}`);
  }

  async function* deltas(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const events = (rest + read.value).split("\n\n");
      rest = events.pop();
      for (const event of events.filter((event) => event.startsWith("data: {"))) {
        const chunk = JSON.parse(event.slice("data: ".length));
        if (chunk.error) throw new Error(chunk.error.message);
        yield* chunk.choices.map((choice) => choice.delta);
      }
    }
  }

  async function ask(signal) {
    if (!photo) throw new Error("choose a photo first");
    say("Answering…");
    const content = [
      { type: "image_url", image_url: { url: await photo } },
      { type: "text", text: element("question").value },
    ];
    const models = await (await call("v1/models", signal)).json();
    const response = await call("v1/chat/completions", signal, {
      model: models.data[0].id,
      messages: [{ role: "user", content }],
      temperature: 0,
      stream: true,
      uncertainty: { view: true },
    });
    let score = null;
    for await (const delta of deltas(response)) {
      element("draft").append(delta.content ?? "");
      score = delta.uncertainty ?? score;
    }
    if (!score?.view) throw new Error(`the answer could not be scored: ${score?.error ?? "the reply ended early"}`);
    const view = new DOMParser().parseFromString(score.view, "text/html").querySelector(".uq-view");
    element("draft").replaceChildren();
    element("result").replaceChildren(view);
    say(score.warning ?? "", true);
  }

  element("form").addEventListener("submit", (event) => {
    event.preventDefault();
    reset();
    const { signal } = (running = new AbortController());
    ask(signal).catch((error) => signal.aborted || say(`Error: ${error.message}`, true));
  });
  element("preview").addEventListener("load", (event) => (event.target.hidden = false));
  element("file").addEventListener("change", (event) => choose(event.target.files[0]));
  document.addEventListener("paste", (event) => choose(event.clipboardData.files[0]));
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      event.preventDefault();
      element("drop").classList.toggle("over", type === "dragover");
      if (type === "drop") choose(event.dataTransfer.files[0]);
    });
  }
})();

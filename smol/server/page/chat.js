// The conversation. Whatever a model or a person writes goes into the page as text, never as markup.
"use strict";

(function () {
  const BUSY_POLL_MS = 500;
  const IDLE_POLL_MS = 2000;
  const THOUGHT = /^[^]*?<\/think>|^\s*<think>[^]*/;
  const log = byId("log");
  const input = byId("message");
  let messages = [];
  let stopReply = null; // While there is one under way.
  let followsEnd = true;
  let lastScrollTop = 0;
  let pollTimer = 0;
  let nPolls = 0;

  function poll() {
    const number = ++nPolls;
    const unlessStale = (action) => (result) => number === nPolls && action(result);
    const again = (isBusy) => (pollTimer = setTimeout(poll, isBusy ? BUSY_POLL_MS : IDLE_POLL_MS));
    clearTimeout(pollTimer);
    if (document.hidden && number > 1) return;
    api.status(
      unlessStale((status) => {
        askForKey(false);
        meters.show(status);
        again(stopReply || status.state === "busy");
      }),
      unlessStale((error) => {
        meters.showState(error.status === 401 ? "locked" : "offline");
        if (error.status === 401) askForKey(true);
        else again(false);
      })
    );
  }

  function askForKey(isNeeded) {
    if (!isNeeded && byId("key-form").hidden) return;
    byId("key-form").hidden = !isNeeded;
    byId("chat-form").hidden = isNeeded;
    showProblem(!isNeeded ? "" : api.hasKey() ? "That key is wrong." : "This server needs its API key.");
    (isNeeded ? byId("key") : input).focus();
  }

  function showProblem(text) {
    byId("problem").textContent = text;
    byId("problem").hidden = !text;
  }

  function add(parent, tag, className, text) {
    const element = parent.appendChild(document.createElement(tag));
    element.className = className;
    element.textContent = text || "";
    return element;
  }

  function addTurn(role, text) {
    const turn = add(log, "div", `turn ${role}`);
    add(turn, "div", "text", text).dir = "auto";
    return turn;
  }

  // A reader who has scrolled up is left there, until they come back to the end.
  function noteScroll() {
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 10;
    if (isAtEnd || log.scrollTop < lastScrollTop) followsEnd = isAtEnd;
    lastScrollTop = log.scrollTop;
  }

  function showEnd() {
    noteScroll();
    if (followsEnd) log.scrollTop = log.scrollHeight;
    lastScrollTop = log.scrollTop;
  }

  function setInput(text) {
    input.value = text;
    fitInput();
  }

  function fitInput() {
    input.style.height = "";
    if (input.value) input.style.height = `${input.scrollHeight + 2}px`;
  }

  function setUnderWay(stop) {
    stopReply = stop;
    byId("send").hidden = Boolean(stop);
    byId("stop").hidden = !stop;
    poll();
  }

  function send() {
    const question = { role: "user", content: input.value };
    if (stopReply || !question.content.trim()) return;
    const asked = addTurn("user", question.content);
    const answer = addTurn("assistant writing");
    const [thought, speech] = ["thought", ""].map((className) => add(answer.firstChild, "span", className));
    let text = "";

    function onText(piece) {
      text += piece;
      const nThought = (THOUGHT.exec(text) || [""])[0].length;
      thought.textContent = text.slice(0, nThought);
      speech.textContent = text.slice(nThought);
      showEnd();
    }

    function onEnd(ending) {
      answer.classList.remove("writing");
      if (text || ending.usage) {
        messages.push(question, { role: "assistant", content: text });
        add(answer, "div", "note", describe(ending));
      } else {
        // Nothing came of it, so the message can be changed and sent again.
        asked.remove();
        answer.remove();
        if (!input.value) setInput(question.content);
      }
      const error = ending.error;
      if (error) showProblem(error.message + (error.code === "context_length_exceeded" ? " Clear starts afresh." : ""));
      showEnd();
      setUnderWay(null);
    }

    setInput("");
    showProblem("");
    log.scrollTop = log.scrollHeight;
    showEnd();
    setUnderWay(api.chat(messages.concat(question), onText, onEnd));
  }

  function describe(ending) {
    if (!ending.usage) return ending.error ? "Cut short" : "Stopped";
    const count = `${ending.usage.completion_tokens} token${ending.usage.completion_tokens === 1 ? "" : "s"}`;
    return ending.reason === "length" ? `${count}, and the context is full` : count;
  }

  function clear() {
    if (stopReply) stopReply();
    messages = [];
    log.textContent = "";
    showProblem("");
  }

  function onSubmit(id, action) {
    byId(id).addEventListener("submit", (event) => {
      event.preventDefault();
      action();
    });
  }

  onSubmit("chat-form", send);
  onSubmit("key-form", () => {
    api.useKey(byId("key").value.trim());
    byId("key").value = "";
    poll();
  });
  input.addEventListener("input", fitInput);
  input.addEventListener("keydown", (event) => {
    // An input method's Enter, which only picks a word, has another code.
    if (event.keyCode !== 13 || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  byId("stop").addEventListener("click", () => stopReply && stopReply());
  byId("clear").addEventListener("click", clear);
  log.addEventListener("scroll", noteScroll);
  byId("experts").addEventListener("toggle", showEnd);
  window.addEventListener("resize", showEnd);
  document.addEventListener("visibilitychange", poll);
  poll();
})();

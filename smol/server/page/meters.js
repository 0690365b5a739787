// The live figures and the map of experts.
"use strict";

const byId = (id) => document.getElementById(id);

const meters = (function () {
  const wideScreen = window.matchMedia("(min-width: 760px)");
  let experts = [];
  let earlierExperts = [];

  function write(id, text) {
    if (byId(id).textContent !== text) byId(id).textContent = text;
  }

  function writeNote(id, text, isEmulated) {
    write(id, isEmulated ? "emulated" : text);
    byId(id).classList.toggle("emulated", isEmulated);
  }

  function figure(value) {
    const digits = value >= 100 ? 0 : value >= 1 ? 1 : 2;
    return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
  }

  function showState(text, kind) {
    write("state", text);
    byId("state").className = kind || "";
  }

  function show(status) {
    const reply = status.reply || {};
    const isReading = status.state === "busy" && reply.read_tokens < reply.prompt_tokens;
    const reading = isReading && `reading ${Math.floor((100 * reply.read_tokens) / reply.prompt_tokens)}%`;
    const state = reading || (status.state === "idle" ? "ready" : status.state);
    showState(status.waiting ? `${state}, ${status.waiting} waiting` : state, status.state);
    document.title = `${status.model} · smol`;
    write("model", status.model);
    write("device", `${status.device} · ${status.isa} · context ${status.context.toLocaleString("en")}`);
    write("speed", reply.decode_tok_s ? figure(reply.decode_tok_s) : "–");
    writeNote("speed-note", reply.prefill_tok_s ? `prompt ${figure(reply.prefill_tok_s)}` : "", status.emulated);
    write("ram", figure(status.peak_ram_bytes / 1e6));
    showFlash(status, reply);
    showDrafts(status, reply);
    showExperts(status.cached_experts);
  }

  function showFlash(status, reply) {
    const hits = status.is_paged && reply.decode_tok_s ? `${Math.round(100 * reply.hit_rate)}% hits` : "";
    write("flash", !status.is_paged ? "0" : reply.decode_tok_s ? figure(reply.flash_bytes_per_s / 1e6) : "–");
    writeNote("flash-note", status.is_paged ? hits : "all in RAM", status.emulated);
    write("hits", hits && `${hits}.`);
  }

  function showDrafts(status, reply) {
    const isKnown = status.has_draft && reply.decode_tok_s;
    write("drafts", isKnown ? String(reply.accepted_tokens) : "–");
    write("drafts-unit", isKnown ? "accepted" : "");
    write("drafts-note", isKnown ? `${reply.tokens_per_pass.toFixed(2)} a pass` : status.has_draft ? "" : "off");
  }

  function showExperts(layers) {
    earlierExperts = experts;
    experts = layers;
    byId("experts").hidden = !layers.length;
    const all = [].concat(...layers);
    write("experts-count", `${all.filter(Boolean).length} of ${all.length}`);
    drawMap();
  }

  function drawMap() {
    const canvas = byId("map");
    if (!experts.length || !canvas.clientWidth) return;
    const scale = window.devicePixelRatio || 1;
    const width = (canvas.clientWidth * scale) / Math.max(...experts.map((layer) => layer.length));
    const height = Math.max(2, Math.round(Math.min(width, (wideScreen.matches ? 10 : 5) * scale)));
    const gap = width >= 4 * scale ? Math.round(scale) : 0;
    canvas.width = Math.round(canvas.clientWidth * scale);
    canvas.height = height * experts.length;
    const pen = canvas.getContext("2d");
    const [held, fresh, absent] = ["held", "fresh", "absent"].map((id) => getComputedStyle(byId(id)).backgroundColor);
    experts.forEach((layer, row) =>
      layer.forEach((isHeld, column) => {
        const wasAbsent = earlierExperts[row] && !earlierExperts[row][column];
        const left = Math.round(column * width);
        pen.fillStyle = !isHeld ? absent : wasAbsent ? fresh : held;
        pen.fillRect(left, row * height, Math.round((column + 1) * width) - left - gap, height - gap);
      })
    );
  }

  byId("experts").open = wideScreen.matches;
  byId("experts").addEventListener("toggle", drawMap);
  window.addEventListener("resize", drawMap);
  return { show, showState };
})();

// The live figures and the map of experts.
"use strict";

const byId = (id) => document.getElementById(id);

const meters = (function () {
  const MAX_ROW_PIXELS = 9;
  let experts = [];
  let earlierExperts = [];

  function write(id, text) {
    if (byId(id).textContent !== text) byId(id).textContent = text;
  }

  function figure(value) {
    const digits = value >= 100 ? 0 : value >= 10 ? 1 : 2;
    return value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
  }

  function showState(text, kind) {
    write("state", text);
    byId("state").className = kind || "";
  }

  function show(status) {
    const reply = status.reply || {};
    const state = status.state === "idle" ? "ready" : status.state;
    showState(status.waiting ? `${state}, ${status.waiting} waiting` : state, status.state);
    document.title = `${status.model} · smol`;
    write("model", status.model);
    write("device", `${status.device} · ${status.isa} · context ${status.context.toLocaleString("en")}`);
    write("speed", reply.decode_tok_s ? figure(reply.decode_tok_s) : "–");
    write("speed-note", reply.prefill_tok_s ? `prompt ${figure(reply.prefill_tok_s)}` : "");
    write("ram", figure(status.peak_ram_bytes / 1e6));
    showFlash(status, reply);
    showDrafts(status, reply);
    showExperts(status.cached_experts);
  }

  function showFlash(status, reply) {
    const hits = reply.decode_tok_s ? `${Math.round(100 * reply.hit_rate)}% hits` : "";
    const notes = [status.emulated ? "emulated" : "", status.is_paged ? hits : "all in RAM"];
    write("flash", !status.is_paged ? "0" : reply.decode_tok_s ? figure(reply.flash_bytes_per_s / 1e6) : "–");
    write("flash-note", notes.filter(Boolean).join(", "));
    byId("flash-note").classList.toggle("emulated", status.emulated);
  }

  function showDrafts(status, reply) {
    const isKnown = status.has_draft && reply.decode_tok_s;
    write("drafts", isKnown ? String(reply.accepted_tokens) : "–");
    write("drafts-unit", isKnown ? "accepted" : "");
    write("drafts-note", isKnown ? `${reply.tokens_per_pass.toFixed(1)} tok a pass` : status.has_draft ? "" : "off");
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
    const height = Math.max(2, Math.round(Math.min(width, MAX_ROW_PIXELS * scale)));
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

  byId("experts").open = window.matchMedia("(min-width: 760px)").matches;
  byId("experts").addEventListener("toggle", drawMap);
  window.addEventListener("resize", drawMap);
  return { show, showState };
})();

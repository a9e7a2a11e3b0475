// Names come from tenants, so they enter the page only as text nodes and attribute values, never as markup.

const FIRST_ROWS = { queues: 40, waiting: 10, nodes: 8, held: 10, rejected: 5, events: 12 };
const MAP_FROM_NODES = 9;
const REST_MS = 1000;
const RETRY_MS = 2000;
const TONES = {
  allocated: "good", preempted: "warn", "quota exceeded": "warn", "quota preempted": "warn", "node drained": "warn",
  "predicates failed": "warn", "ask rejected": "bad", "node rejected": "bad", "node removed": "bad",
};

const $ = (selector) => document.querySelector(selector);
const expanded = new Set();
const folded = new Set();
const drawn = new Map();
let state = null;
let receivedAt = 0;
let request = null;
let paused = false;

function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.entries(value).forEach((entry) => element.style.setProperty(...entry));
    else if (name === "onclick") element.onclick = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 3 });
const percent = (share) => `${Math.min(Math.max(share, 0), 1) * 100}%`;
const muted = (text) => h("span", { class: "muted" }, text);
const tag = (text, tone = "") => h("span", { class: `tag ${tone}` }, text);
const link = (name, text = name, style = "") =>
  name && h("button", { class: `link ${style}`, title: `Filter by ${name}`, onclick: () => filterBy(name) }, text);

function amount(kind, number) {
  const inBytes = /memory|storage|hugepages/.test(kind) || number % 2 ** 20 === 0;
  const power = inBytes && number >= 1024 ? Math.min(Math.floor(Math.log2(number) / 10), 6) : 0;
  return power ? `${+(number / 1024 ** power).toFixed(1)}${" KMGTPE"[power]}i` : count(number);
}

const amounts = (pairs) => pairs.map(([kind, number]) => `${kind}\u00a0${amount(kind, number)}`).join(" · ");

function duration(milliseconds) {
  const seconds = Math.max(Math.floor(milliseconds / 1000), 0);
  const [days, hours, minutes] = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60].map(Math.floor);
  if (days) return `${days}d ${hours}h`;
  if (hours) return `${hours}h ${minutes}m`;
  return minutes ? `${minutes}m ${seconds % 60}s` : `${seconds}s`;
}

const age = (instant, suffix = "") =>
  h("time", { "data-since": instant, "data-suffix": suffix, title: new Date(instant).toLocaleString() });

function showAges() {
  if (!state) return;
  const now = state.now + (state.ticking ? performance.now() - receivedAt : 0);
  for (const time of document.querySelectorAll("time")) {
    const text = duration(now - time.dataset.since) + time.dataset.suffix;
    if (time.textContent !== text) time.textContent = text;
  }
}

function bar(used, limit, guaranteed = null, full = false) {
  const scale = Math.max(limit, used, guaranteed ?? 0) || 1;
  const within = Math.min(used, guaranteed ?? used);
  const part = (style, size) => size > 0 && h("i", { class: style, style: { width: percent(size / scale) } });
  return h("div", { class: "bar" },
    full ? part("full", used) : [part("", within), part("borrowed", used - within)],
    guaranteed !== null && h("i", { class: "tick", style: { left: percent(guaranteed / scale) } }));
}

const meter = (kind, used, note, graphic) =>
  h("div", { class: "meter" },
    h("div", {}, h("span", {}, muted(`${kind} `), h("span", { class: "strong" }, amount(kind, used))), muted(note)),
    graphic);

// A column is [heading, width, cell, class]. A narrow screen gives each "wide" cell a line of its own.
function table(rows, ...columns) {
  const heading = ([text, width, , style = ""]) => h("th", { class: style, style: { width } }, text);
  const line = (row) =>
    h("tr", {}, columns.map(([text, , cell, style = ""]) => h("td", { class: style, "data-label": text }, cell(row))));
  return h("table", {}, h("thead", {}, h("tr", {}, columns.map(heading))), h("tbody", {}, rows.map(line)));
}

function toggle(set, key) {
  if (!set.delete(key)) set.add(key);
  drawn.clear();
  render();
}

function queueName(queue) {
  const levels = queue.path.split(".");
  const flat = $("#search").value.trim() !== "";
  const fold = queue.leaf || flat ? h("span", { class: "fold" }) : h("button", {
    class: "fold", "aria-expanded": !folded.has(queue.path), "aria-label": `Children of ${queue.path}`,
    onclick: () => toggle(folded, queue.path),
  });
  return h("div", { class: "branch", style: { "--depth": flat ? 0 : levels.length - 1 } }, fold,
    h("div", {}, link(queue.path, flat ? queue.path : levels.at(-1), "strong"), queue.leaf && tag(queue.policy),
      !queue.configured && tag("dynamic"), queue.draining && tag("draining", "warn")));
}

function queueMeter({ kind, used, guaranteed, max, ceiling }) {
  const notes = [guaranteed !== null && `guarantee ${amount(kind, guaranteed)}`, max !== null && `max ${amount(kind, max)}`];
  return meter(kind, used, notes.filter(Boolean).join(" · "), bar(used, ceiling, guaranteed, max !== null && used >= max));
}

function unit({ name, used, holders }) {
  const title = `${name}: ${holders.length ? holders.join(", ") : "free"}`;
  return h("span", { class: used >= 1 ? "unit taken" : "unit", title, style: { "--used": percent(used) } }, name);
}

function nodeCard(node) {
  const resource = ({ kind, used, capacity, units, more }) =>
    meter(kind, used, `of ${amount(kind, capacity)}`, units.length
      ? h("div", { class: "units" }, units.map(unit), more && muted(`+${count(more)}`))
      : bar(used, capacity));
  return h("div", { class: "node" },
    h("div", {}, link(node.name, node.name, "strong"), node.drained && tag("drained", "warn"), node.reserved && tag("reserved")),
    node.labels && h("small", {}, node.labels),
    node.resources.map(resource));
}

const who = (row) => link(row.user, row.user, "strong");
const SECTIONS = {
  queues: ["There are no queues.", (rows) => table(rows,
    ["Queue", "21%", queueName, "wide"],
    ["Use", "auto", (queue) => h("div", { class: "meters" }, queue.resources.map(queueMeter)), "wide"],
    ["Running apps", "108px", (queue) => queue.running && count(queue.running), "number"],
    ["Waiting", "84px", (queue) => queue.waiting && count(queue.waiting), "number"])],
  waiting: ["Nothing is waiting.", (rows) => table(rows,
    ["User", "13%", who, "wide"],
    ["Name", "14%", (row) => row.name],
    ["Queue", "15%", (row) => link(row.queue)],
    ["Asks for", "17%", (row) => amounts(row.resources)],
    ["Waited", "88px", (row) => age(row.since)],
    ["Why", "auto", (row) => row.reason, "wide"])],
  nodes: ["There are no nodes.", (rows) => h("div", { class: "cards" }, rows.map(nodeCard))],
  held: ["Nothing is held.", (rows) => table(rows,
    ["User", "13%", who, "wide"],
    ["Allocations", "14%", (row) => count(row.count)],
    ["Queue", "15%", (row) => link(row.queue)],
    ["Holds", "25%", (row) => amounts(row.resources)],
    ["On", "auto", (row) => [...row.nodes.flatMap((node) => [link(node), "\u2003"]), row.more && muted(`+${count(row.more)} more`)]])],
  rejected: ["Nothing has been rejected.", (rows) => table(rows,
    ["User", "13%", who, "wide"],
    ["Name", "14%", (row) => row.name],
    ["Queue", "15%", (row) => link(row.queue)],
    ["When", "112px", (row) => age(row.time, " ago")],
    ["Why", "auto", (row) => row.reason, "wide"])],
  events: ["Nothing has happened yet.", (rows) => table(rows,
    ["Event", "13%", (row) => tag(row.kind, TONES[row.kind])],
    ["Name", "14%", (row) => row.name],
    ["Queue", "15%", (row) => link(row.queue)],
    ["When", "112px", (row) => age(row.time, " ago")],
    ["User", "12%", (row) => link(row.user)],
    ["Details", "auto", (row) => [amounts(row.resources), row.node && `on ${row.node}`, row.detail].filter(Boolean).join(" · "), "wide"])],
};

// Drawing only what has changed keeps a selection, a tooltip and the focus where they are.
function changed(name, data) {
  const text = JSON.stringify(data);
  return drawn.get(name) !== text && drawn.set(name, text);
}

function renderSection(name, [nothing, draw]) {
  if (!changed(name, state[name])) return;
  const { total, matching, rows } = state[name];
  const hidden = (row) => name === "queues" && !state.search && [...folded].some((path) => row.path.startsWith(`${path}.`));
  const visible = rows.filter((row) => !hidden(row));
  const open = expanded.has(name);
  const rest = visible.length - FIRST_ROWS[name];
  const parts = rows.length === 0 ? [h("p", { class: "empty" }, total ? "Nothing matches the filter." : nothing)] : [
    draw(open ? visible : visible.slice(0, FIRST_ROWS[name])),
    (open || rest <= 0) && matching > rows.length &&
      h("p", { class: "more" }, `${count(matching - rows.length)} more are not shown. Filter to find them.`),
    rest > 0 && h("button", { class: "more", onclick: () => toggle(expanded, name) }, open ? "Show fewer" : `Show ${count(rest)} more`),
  ];
  $(`#${name} .count`).textContent = matching === total ? count(total) : `${count(matching)} of ${count(total)}`;
  $(`#${name} .body`).replaceChildren(...parts.filter(Boolean));
}

function renderSummary() {
  const { resources, allocations, waiting, oldest, nodes, drained } = state.summary;
  if (!changed("summary", state.summary)) return;
  const tile = (label, value, ...rest) => h("div", { class: "tile" }, h("span", {}, label), h("b", {}, value), ...rest);
  const note = (...parts) => h("small", {}, ...parts);
  $("#summary").replaceChildren(
    ...resources.map(({ kind, used, capacity, pending }) =>
      tile(kind, [amount(kind, used), " ", note(`of ${amount(kind, capacity)}`)], bar(used, capacity),
        note(`${capacity ? Math.floor((100 * used) / capacity) : 0}% in use`, pending && ` · ${amount(kind, pending)} wanted`))),
    tile("Waiting", count(waiting), oldest !== null && note("longest ", age(oldest))),
    tile("Allocations", count(allocations)),
    tile("Nodes", count(nodes), drained && note(`${count(drained)} drained`)));
}

function renderMap() {
  const cells = state.map;
  $("#map").hidden = $("#nodes .legend").hidden = cells.length < MAP_FROM_NODES;
  if ($("#map").hidden) return;
  const canvas = $("#map canvas");
  const width = canvas.clientWidth;
  const step = Math.max(Math.min(Math.floor(Math.sqrt((width * 260) / cells.length)), 22), 3);
  const across = Math.floor(width / step);
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.ceil(Math.ceil(cells.length / across) * step * devicePixelRatio);
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const [track, accent, warn] = ["--track", "--accent", "--warn"].map((name) => style.getPropertyValue(name));
  const side = step - (step > 10 ? 2 : 1);
  pen.scale(devicePixelRatio, devicePixelRatio);
  cells.forEach(([, used, drained], index) => {
    for (const [colour, alpha] of [[track, 1], drained ? [warn, 1] : [accent, Math.min(used / 100, 1)]]) {
      Object.assign(pen, { fillStyle: colour, globalAlpha: alpha });
      pen.fillRect((index % across) * step, Math.floor(index / across) * step, side, side);
    }
  });
  const cellAt = ({ offsetX, offsetY }) =>
    offsetX < across * step && cells[Math.floor(offsetY / step) * across + Math.floor(offsetX / step)];
  const describe = (cell) => {
    $("#map p").textContent = cell
      ? `${cell[0]}: ${cell[1]}% of its most used resource${cell[2] ? ", drained" : ""}`
      : "One square for each node. Pick one to see it.";
  };
  canvas.onpointermove = (event) => describe(cellAt(event));
  canvas.onpointerleave = () => describe();
  canvas.onclick = (event) => cellAt(event) && filterBy(cellAt(event)[0]);
  if (!canvas.matches(":hover")) describe();
}

function render() {
  if (!state) return;
  if (changed("partitions", [state.partitions, state.partition])) {
    $("#partition").replaceChildren(...state.partitions.map((name) => new Option(name, name, false, name === state.partition)));
    $("#partition").hidden = state.partitions.length < 2;
  }
  renderSummary();
  Object.entries(SECTIONS).forEach((section) => renderSection(...section));
  renderMap();
  showAges();
}

function showStatus(text, tone, problem = "") {
  Object.assign($("#status"), { textContent: text, className: `pill ${tone}` });
  Object.assign($("#problem"), { textContent: problem, hidden: !problem });
  document.body.classList.toggle("stale", text === "Offline");
}

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// The server answers when its state differs from the version that is shown.
async function follow() {
  request?.abort();
  const { signal } = (request = new AbortController());
  let after = "";
  while (!signal.aborted) {
    // Not relative to the page's address: fetch refuses one with a password in it.
    const url = new URL(`${location.origin}${location.pathname}dashboard/state`);
    url.search = new URLSearchParams({ partition: $("#partition").value, search: $("#search").value.trim(), after });
    try {
      const response = await fetch(url, { signal });
      const body = await response.json();
      if (!response.ok) throw new Error(body.message);
      [state, receivedAt, after] = [body, performance.now(), body.version];
      render();
      const problems = state.problems.join("\n");
      if (paused) return showStatus("Paused", "", problems);
      showStatus(state.ticking ? "Live" : "Clock stopped", state.ticking ? "good" : "", problems);
      await sleep(REST_MS);
    } catch (error) {
      if (signal.aborted) return;
      showStatus("Offline", "bad", `No answer from the scheduler (${error.message}). Trying again.`);
      after = "";
      await sleep(RETRY_MS);
    }
  }
}

function filterBy(text) {
  $("#search").value = text;
  follow();
}

let typing;
$("#search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(follow, 150);
};
$("#partition").onchange = follow;
$("#status").onclick = () => {
  paused = !paused;
  follow();
};
document.onvisibilitychange = () => (document.hidden ? request?.abort() : paused || follow());
window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => state && renderMap();
setInterval(showAges, 1000);
follow();

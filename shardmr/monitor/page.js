// Draws the views of view.py, and keeps a live page current.
"use strict";
const first = /*DATA*/null;
const STATES = { d: "done", u: "reused", r: "running", w: "waiting", f: "has failed samples", x: "stopped the job" };
const OPEN_FAILURES = 5, RANK_SECONDS = 10;
const unfolded = {};  // for each card that was clicked, whether it is open
const picked = {};  // for each job, the cell that was clicked

// Strings only ever become text nodes, so nothing that a user wrote is taken for markup.
function make(tag, attributes, ...children) {
  const isSvg = ["svg", "path", "text"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  // What is absent keeps its place, so that `patch` finds the rest where it was.
  node.append(...children.flat(2).map(child => child || child === 0 ? child : ""));
  return node;
}

// Changes only what differs, so that selected text and open details stay.
function patch(old, next) {
  if (old.nodeName !== next.nodeName) return old.replaceWith(next);
  if (old.nodeType === Node.TEXT_NODE) return old.data === next.data || (old.data = next.data);
  for (const { name } of [...old.attributes]) if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const children = [...next.childNodes], ids = new Set(children.map(child => child.id));
  for (const child of [...old.children]) if (child.id && !ids.has(child.id)) child.remove();
  children.forEach((child, at) => {
    const known = child.id && [...old.children].find(own => own.id === child.id), there = old.childNodes[at];
    if (known && known !== there) old.insertBefore(known, there);
    if (known || (there && !child.id && !there.id)) patch(known || there, child);
    else old.insertBefore(child, there || null);
  });
  while (old.childNodes.length > children.length) old.lastChild.remove();
}

const number = (value, digits = value < 10 ? 1 : 0) => value.toLocaleString("en-US", { maximumFractionDigits: digits });
const percent = share => `${number(100 * share)}%`;
const duration = s => s < 60 ? `${number(s, s < 0.1 ? 3 : undefined)} s`
  : s < 3600 ? `${Math.floor(s / 60)} min ${Math.floor(s % 60)} s` : `${Math.floor(s / 3600)} h ${Math.floor(s / 60 % 60)} min`;
const date = seconds => new Date(1000 * seconds).toLocaleString("sv-SE");  // as in 2031-05-17 14:03:09
const quoted = text => /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
const dim = (...content) => make("p", { class: "dim" }, content);
const code = text => make("code", {}, text);
const titled = (title, ...content) => make("div", {}, make("h3", {}, title), content);
const table = (head, rows, attributes = {}) => make("table", attributes,
  make("tr", {}, head.map(cell => make("th", {}, cell))),
  rows.map(row => make("tr", {}, row.map((cell, at) => make("td",
    { "data-name": head[at], class: /^\d[\d,.]*( ?[%/a-z][a-z\d ,.]{0,16})?$/.test(cell) ? "number" : "" }, cell)))));

function chart(title, history, column, unit) {
  const back = Math.ceil(history.length / 30);  // counts arrive in steps, so a rate spans several points
  const rates = history.slice(1).map((point, at) => {
    const earlier = history[Math.max(at - back, 0)];
    return [point[0], (point[column] - earlier[column]) / Math.max(point[0] - earlier[0], 0.01) / unit];
  });
  const end = Math.max(history.at(-1)[0], 0.01), top = Math.max(...rates.map(point => point[1]), 0) || 1;
  const line = "M40,84" + rates.map(([time, rate]) => `L${40 + 315 * time / end},${84 - 76 * rate / top}`).join("");
  return titled(title, make("svg", { viewBox: "0 0 360 102" },
    make("path", { d: "M40,8H355M40,84H355", stroke: "var(--line)" }),
    make("path", { d: `${line}V84Z`, fill: "var(--r)", opacity: 0.15 }),
    make("path", { d: line, fill: "none", stroke: "var(--r)", "stroke-width": 1.5 }),
    [[36, 12, top.toLocaleString("en-US", { notation: "compact" })], [36, 87, "0"], [355, 99, duration(end)]]
      .map(([x, y, text]) => make("text", { x, y, "text-anchor": "end" }, text))));
}

function shards(job, id, isNamed) {
  const side = job.cells.length > 600 ? 7 : job.cells.length > 120 ? 11 : 16, more = job.per_cell > 1;
  const label = at => `${job.names[at]}${more ? " and those after it" : ""}: ${STATES[job.cells[at]]}`;
  return titled(`Shards${isNamed ? ` of ${job.stage}` : ""}${more ? `, ${number(job.per_cell)} to a cell` : ""}`,
    make("div", { class: "cells", style: `--side:${side}px`, "data-job": id },
      [...job.cells].map((state, at) => make("i", { class: state, title: label(at) }))),
    picked[id] < job.cells.length && make("div", {}, label(picked[id])),
    make("div", { class: "legend dim" }, Object.entries(STATES).map(([state, name]) =>
      job.cells.includes(state) && make("span", {}, make("i", { class: state }), name))));
}

function figures(job, steps) {
  const isRunning = job.state === "running", mean = isRunning ? "" : ", mean";
  const all = [
    [`${number(job.shards_done)} / ${number(job.shards)}`, job.stage === "write" ? "shards" : "shards in this stage"],
    [number(job.samples_per_second), `samples a second${mean}`],
    job.stage === "write" && [number(job.bytes_per_second / 1e6), `MB a second written${mean}`],
    [duration(job.seconds), "elapsed"],
    isRunning && [job.left === null ? "unknown" : duration(Math.max(job.left, 1)), job.stage === "write" ? "left" : "left in this stage"],
    steps.length > 0 && [steps[0][0], "bottleneck"],
  ];
  return make("div", { class: "figures" }, all.map(own => own && make("div", { class: "dim" },
    make("b", { "data-figure": own[1].split(",")[0] }, own[0]), own[1])));
}

function failures(job) {
  const entries = job.failures.map(([shard, key, op, error]) => make("div", { class: "failure" },
    make("b", {}, key), make("span", { class: "dim" }, ` in ${shard}, ${op}`), make("pre", { class: "error" }, error)));
  const rest = entries.slice(OPEN_FAILURES);
  return titled(`Failed samples, ${entries.length} of ${number(job.ledger.failed)}`, entries.slice(0, OPEN_FAILURES),
    rest.length > 0 && make("details", {}, make("summary", {}, `${rest.length} more`), rest),
    job.out && dim("All of them are kept in ", code(job.failed_in || `${job.out}/.shardmr/failed`), ". To see them: ",
      code(`shardmr browse ${quoted(job.out)}${job.state === "done" ? "" : " --partial"}`)));
}

// What an exchange has read counts as read, and is still to come.
function ledger({ ledger: { read, added, written, filtered, failed }, to_come = 0 }) {
  const terms = [["read", read + to_come], ["+ added", added], ["= written", written], ["+ filtered", filtered],
    ["+ failed", failed], ...to_come ? [["+ to come", to_come]] : []];
  return titled("Ledger", make("div", { class: "ledger" }, terms.map(([name, count]) =>
    make("div", { class: "dim" }, name, make("b", { "data-term": name }, number(count))))));
}

function causes(job, start, title) {
  const rows = Object.entries(job.ledger.tallies || {}).filter(([name]) => name.startsWith(start)).sort((a, b) => b[1] - a[1]);
  return rows.length > 0 && titled(title, table(["cause", "samples"],
    rows.slice(0, 20).map(([name, count]) => [name.slice(start.length), number(count)])));
}

function progress(job) {
  const steps = Object.entries(job.stages).sort((a, b) => b[1] - a[1]), writes = job.stage === "write";
  const total = steps.reduce((sum, step) => sum + step[1], 1e-9);
  const stage = own => [own.stage, own === job ? job.state : "done", `${number(own.shards_done)} / ${number(own.shards)}`,
    number(own.samples), duration(own.stage_seconds)];
  return make("div", {},
    figures(job, steps),
    (job.earlier.length > 0 || (job.kind === "job" && !writes))
      && titled("Stages", table(["stage", "state", "shards", "samples", "time"], [...job.earlier, job].map(stage), { class: "wide" })),
    make("div", {}, job.earlier.map((own, at) => own.cells && shards(own, `${job.id}-${at}`, true))),
    shards(job, job.id, job.earlier.length > 0),
    make("div", { class: "columns" },
      make("div", {}, [...job.earlier.filter(own => own.stage_seconds > job.stage_seconds), job].map(own =>
        chart(`Samples a second${job.earlier.length ? ` in ${own.stage}` : ""}`, own.history, 1, 1))),
      writes && chart("MB a second written", job.history, 2, 1e6),
      titled("Task time", table(["step", "time", "share"],
        steps.map(([name, seconds]) => [name, duration(seconds), percent(seconds / total)])))),
    make("div", { class: "columns" },
      writes && ledger(job),
      causes(job, "failed: ", "Failed by cause"), causes(job, "filtered: ", "Filtered by"),
      titled("Stragglers", job.stragglers.length
        ? table(["shard", "stage", "time", "usual", "worker"], job.stragglers.map(([seconds, name, worker, stage, usual]) =>
          [name, stage, duration(seconds), duration(usual), worker || "finished"]), { class: "wide" })
        : make("span", { class: "dim" }, "None"))),
    job.failures.length > 0 && failures(job));
}

function ranks(job) {
  const state = rank => rank.state === "ended" ? "ended" : job.state === "running"
    ? (job.as_of - (rank.heard || job.as_of) > RANK_SECONDS ? "silent" : "running")
    : job.kind === "job" && job.as_of - (rank.heard || job.as_of) <= RANK_SECONDS ? "outlasted the job" : "silent";
  const row = rank => {
    const isRecent = first.live && state(rank) === "running", rates = isRecent ? rank : rank.overall || rank;
    return [String(rank.rank), rank.host, state(rank), String(rank.epoch), number(rank.step), number(rates.steps_per_second),
      percent(rates.wait_share) + (isRecent ? "" : " overall"), number(rank.replaced || 0), percent(rank.padding || 0)];
  };
  const loaders = [...new Set(job.ranks.map(rank => rank.loader))].map(id => job.ranks.filter(rank => rank.loader === id));
  return titled("Training", loaders.map(own => make("div", {}, loaders.length > 1 && dim(code(own[0].pipeline)), table(
    ["rank", "host", "state", "epoch", "step", "steps a second", "waiting for data", "bad samples", "padding"],
    own.map(row), { class: "wide" }))));
}

// A card that has ended is folded to its heading, unless it is the latest.
function section(job, all, isLatest) {
  const isOver = job.state !== "running" && job.state !== "unknown";
  const isOpen = unfolded[job.id] ?? (isLatest || !isOver || !first.live);
  const count = job.cells !== undefined && ` \u00b7 ${number(job.shards_done)} of ${number(job.shards)} shards`;
  return make("section", { id: `job-${job.id}`, class: job.state === "running" ? "first" : "" },
    make("button", { class: "fold", "data-card": job.id, "aria-expanded": isOpen }, isOpen ? "Hide" : "Show"),
    make("span", { class: `state ${job.state}` }, job.state), make("h2", {}, job.name, job.arguments && ` ${job.arguments}`),
    make("span", { class: "dim" }, job.out && ` \u2192 ${job.out}`),
    dim(`${job.kind} ${job.id} \u00b7 started ${date(job.started)}`,
      (!count || !isOpen) && ` \u00b7 ${duration(job.seconds)}`, !isOpen && count,
      !first.live && job.as_of && ` \u00b7 as of ${date(job.as_of)}`),
    make("div", isOpen ? {} : { hidden: "" },
      job.pipeline && dim(code(job.pipeline)),
      job.notice && make("p", { class: "notice" }, job.notice),
      job.error && make("pre", { class: "error" }, job.error),
      job.cells !== undefined && isOpen && progress(job),
      (job.ranks || []).length > 0 && ranks(job),
      first.live && isOver && job.files && dim("This report is saved with the output. To open it: ",
        code(`shardmr status ${quoted(job.out)} --html report.html`)),
      all.filter(own => own.script === job.id).map(own => section(own, all, true))));
}

let news = first, before = [], count = 20;  // `before` has the jobs of earlier clusters at this address
const unknown = job => job.state === "running" ? { ...job, state: "unknown", left: null } : job;

function show(isReachable = true) {
  const jobs = [...before.filter(old => !news.jobs.some(job => job.id === old.id)), ...news.jobs.map(isReachable ? job => job : unknown)];
  const cards = jobs.filter(job => !jobs.some(own => own.id === job.script)).sort((a, b) => b.started - a.started);
  patch(document.querySelector("main"), make("main", {},
    cards.length ? cards.map((job, at) => section(job, jobs, !at)) : make("section", {}, "No job has run on this cluster yet.")));
  const say = (id, text) => document.getElementById(id).textContent === text || (document.getElementById(id).textContent = text);
  say("note", !first.live ? `Saved ${date(first.saved)}` : isReachable ? ""
    : jobs.some(job => job.state === "unknown") ? "The cluster is out of reach. This is its last known state." : "The cluster has ended.");
  say("older", `Show older jobs (${news.older})`);
  say("forgotten", news.forgotten ? `The cluster has forgotten its ${news.forgotten} oldest. Each job's report stays with its output.` : "");
  document.getElementById("older").hidden = !(news.older && isReachable);
  document.getElementById("dask").hidden = !(first.live && isReachable);
  show.again = () => show(isReachable);
}

async function follow() {
  const page = Math.random().toString(36).slice(2);
  for (;;) {
    try {  // the server holds each request for a second
      const next = await (await fetch(`shardmr.json?page=${page}&count=${count}`, { cache: "no-store" })).json();
      if (next.cluster !== news.cluster) before = [...before.filter(old => !news.jobs.some(job => job.id === old.id)), ...news.jobs.map(unknown)];
      news = next;
      show();
    } catch {
      show(false);
      await new Promise(resume => setTimeout(resume, 500));
    }
  }
}

document.getElementById("older").onclick = () => count += 20;
document.querySelector("main").onclick = ({ target }) => {
  if (target.matches(".fold")) unfolded[target.dataset.card] = target.ariaExpanded === "false";
  else if (target.matches(".cells i")) picked[target.parentNode.dataset.job] = [...target.parentNode.children].indexOf(target);
  else return;
  show.again();
};
show();
if (first.live) follow();

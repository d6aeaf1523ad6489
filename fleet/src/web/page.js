// The status page. Whatever comes from the stream reaches the document as text or as a number, never as markup.

/**
 * The lines of `api/stream`, as view.rs writes them.
 * @typedef {{ whole: boolean, boxes: Box[], jobs: Job[] | null, denials: Denial[] | null,
 *   excesses: Excess[] }} Update
 * @typedef {{ name: string, state: string, last_heard: string | null, loads: number[], load1: number | null,
 *   mem_used_pct: number | null, disk_used_pct: number | null, temp_c: number | null, queued: number | null,
 *   running: number | null, warning: string | null }} Box
 * @typedef {{ number: number, id: string | null, sender: string, agent: string, action: string,
 *   args: Record<string, string>, sent: string, status: string, exit_code: number | null, duration_ms: number | null,
 *   reason?: string, stdout: string, stderr: string, truncated: boolean }} Job
 * @typedef {{ login: string | null, role: string | null, operation: string, topic: string, address?: string,
 *   client_id?: string, count: number, last: string, fix: string }} Denial
 * @typedef {{ login: string, resource: string, effect: string, since: string, last: string }} Excess
 *
 * One entry of any list.
 * @typedef {{ key: string, status: string, title: string, time: string, notes: (string | false | undefined)[],
 *   stdout?: string, stderr?: string }} Row
 */

/** The server sends a line each second. */
const STALL_MS = 5000;
/** Longer than the server's longest pause before it refuses a password. */
const GIVE_UP_MS = 15000;
const RETRY_MS = 2000;
/** Only this many tiles are drawn at first, so that a large fleet costs a phone little. */
const TILES_AT_ONCE = 300;
const PLOT = { width: 59, height: 20 };

/**
 * @param {string} selector
 * @param {ParentNode} within
 */
const find = (selector, within = document) => /** @type {HTMLElement} */ (within.querySelector(selector));
/** @param {string} selector */
const field = (selector) => /** @type {HTMLInputElement} */ (find(selector));
/** @param {string} selector */
const stamp = (selector) =>
  find("*", document.importNode(/** @type {HTMLTemplateElement} */ (find(selector)).content, true));

/** @type {Map<string, Box>} In the server's order, which is by name. */
const boxes = new Map();
/** @type {WeakMap<Element, Box>} */
let drawn = new WeakMap();
let live = false;
let tileLimit = TILES_AT_ONCE;
let stallTimer = 0;
let session = new AbortController();

/**
 * Unchanged text is left alone, or it could not be selected.
 * @param {ParentNode} within
 * @param {Record<string, string>} texts by selector
 */
function write(within, texts) {
  for (const [selector, text] of Object.entries(texts)) {
    const element = find(selector, within);
    if (element.textContent !== text) element.textContent = text;
  }
}

/**
 * Gives each item a child of the list. A child stays with its key, and so stays open or focused.
 * @template T
 * @param {string} selector
 * @param {string} template
 * @param {[string, T][]} items
 * @param {(element: HTMLElement, item: T) => void} draw
 */
function fill(selector, template, items, draw) {
  const list = find(selector);
  const wanted = new Set(items.map(([key]) => key));
  const kept = new Map();
  for (const child of [...list.children]) {
    const key = child.getAttribute("data-key") ?? "";
    if (wanted.has(key)) kept.set(key, child);
    else child.remove();
  }
  let next = list.firstElementChild;
  for (const [key, item] of items) {
    const element = kept.get(key) ?? stamp(template);
    element.dataset.key = key;
    draw(element, item);
    if (element === next) next = element.nextElementSibling;
    else list.insertBefore(element, next);
  }
}

const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** @param {string} time */
function when(time) {
  const date = new Date(time);
  return (date.toDateString() === new Date().toDateString() ? clock : calendar).format(date);
}

/** @param {unknown[]} parts */
const joined = (parts) => parts.filter(Boolean).join(" · ");

/**
 * A tile and its plot. The plot's top is a load of 1, or the highest if that is more.
 * @param {HTMLElement} tile
 * @param {Box} box
 */
function drawTile(tile, box) {
  if (drawn.get(tile) === box) return;
  drawn.set(tile, box);
  const state = live ? box.state : "unknown";
  const loads = box.loads.filter(Number.isFinite);
  const measures = [
    box.load1 !== null && `load\xa0${box.load1.toFixed(2)}`,
    box.temp_c !== null && `${box.temp_c.toFixed()}\xa0°C`,
    box.mem_used_pct !== null && `mem\xa0${box.mem_used_pct.toFixed()}%`,
    box.disk_used_pct !== null && `disk\xa0${box.disk_used_pct.toFixed()}%`,
  ];
  const heard = box.last_heard ? `heard ${when(box.last_heard)}` : "";
  tile.dataset.state = state;
  write(tile, {
    h3: box.name,
    ".state": state === "never" ? "never seen" : state,
    ".measures": state === "up" ? `${joined(measures.slice(0, 2))}\n${joined(measures.slice(2))}`.trim() : heard,
    ".queued": joined([box.running && `${box.running} running`, box.queued && `${box.queued} queued`]),
    ".warning": box.warning ?? "",
  });
  const top = Math.max(1, ...loads);
  const step = PLOT.width / Math.max(1, loads.length - 1);
  const points = loads.map((load, n) => `${n * step},${PLOT.height * (1 - Math.max(0, load) / top)}`);
  find("polyline", tile).setAttribute("points", points.join(" "));
  const floor = points.length > 1 ? [`${PLOT.width},${PLOT.height}`, `0,${PLOT.height}`] : [];
  find("polygon", tile).setAttribute("points", [...points, ...floor].join(" "));
}

function drawBoxes() {
  const all = [...boxes.values()];
  const [name, state] = [field("#search").value.trim().toLowerCase(), field("#state").value];
  const matching = [...boxes].filter(([, box]) => box.name.includes(name) && (!state || box.state === state));
  fill("#tiles", "#tile", matching.slice(0, tileLimit), drawTile);
  const up = all.filter((box) => box.state === "up").length;
  const queued = all.reduce((sum, box) => sum + (box.queued ?? 0), 0);
  const running = all.reduce((sum, box) => sum + (box.running ?? 0), 0);
  const counts = [`${up} of ${all.length} up`, running && `${running} running`, queued && `${queued} queued`];
  write(document, {
    "#counts": live ? joined(counts) : `${all.length} unknown`,
    "#more": `Show more (${matching.length - tileLimit} left)`,
  });
  find("#more").hidden = matching.length <= tileLimit;
}

/**
 * @param {Job} job
 * @returns {Row}
 */
const jobRow = (job) => ({
  key: String(job.number),
  status: job.status,
  title: [`${job.agent}:`, job.action, ...Object.entries(job.args).map((pair) => pair.join("="))].join(" "),
  time: job.sent,
  notes: [
    `from ${job.sender}`,
    job.id !== null && `id ${job.id}`,
    job.exit_code !== null && `exit ${job.exit_code}`,
    job.duration_ms !== null && `${job.duration_ms} ms`,
    job.reason,
    job.truncated && "output cut short",
  ],
  stdout: job.stdout,
  stderr: job.stderr,
});

/**
 * @param {Denial} denial
 * @returns {Row}
 */
const denialRow = (denial) => ({
  key: [denial.login, denial.operation, denial.topic, denial.address].join(" "),
  status: denial.operation,
  title: `${denial.login ?? "an unknown login"}: ${denial.address ? `from ${denial.address}` : denial.topic}`,
  time: denial.last,
  notes: [
    denial.role !== null && `role ${denial.role}`,
    Boolean(denial.client_id) && `client ${denial.client_id}`,
    denial.count > 1 && `${denial.count} times`,
    `fix: ${denial.fix}`,
  ],
});

/**
 * @param {Excess} excess
 * @returns {Row}
 */
const excessRow = (excess) => ({
  key: [excess.login, excess.resource].join(" "),
  status: "over",
  title: `${excess.login}: ${excess.resource}`,
  time: excess.last,
  notes: [excess.effect, `since ${when(excess.since)}`, `ctl clients ${excess.login} shows more`],
});

/**
 * A list that a whole update leaves out is not for this login. One that a later update leaves out has not changed.
 * @param {string} list
 * @param {Row[] | undefined} rows
 * @param {boolean} whole
 */
function drawRows(list, rows, whole) {
  if (!rows && !whole) return;
  find(`${list}-section`).hidden = !rows;
  fill(list, "#row", rows?.map((row) => [row.key, row]) ?? [], (element, row) => {
    element.dataset.status = row.status;
    write(element, {
      b: row.status,
      span: row.title,
      time: when(row.time),
      p: joined(row.notes),
      ".stdout": row.stdout ?? "",
      ".stderr": row.stderr ?? "",
    });
  });
}

/**
 * @param {boolean} isLive
 * @param {string} status
 */
function report(isLive, status) {
  if (live !== isLive) drawn = new WeakMap();
  live = isLive;
  clearTimeout(stallTimer);
  if (live) stallTimer = setTimeout(goDark, STALL_MS);
  document.body.classList.toggle("live", live);
  write(document, { "#status": status });
  drawBoxes();
}

function goDark() {
  report(false, "No connection to the broker. Trying again…");
}

/** @param {Update} update */
function apply({ whole, boxes: changed, jobs, denials, excesses }) {
  if (whole) boxes.clear();
  for (const box of changed) boxes.set(box.name, box);
  drawRows("#jobs", jobs?.map(jobRow), whole);
  drawRows("#denials", denials?.map(denialRow), whole);
  drawRows("#excesses", excesses.length > 0 ? excesses.map(excessRow) : undefined, true);
}

/**
 * Reads one stream to its end. False if the login was refused.
 * @param {string} authorization
 * @param {AbortSignal} loggedOut
 */
async function readStream(authorization, loggedOut) {
  const request = new AbortController();
  const abort = () => request.abort();
  let patience = setTimeout(abort, GIVE_UP_MS);
  loggedOut.addEventListener("abort", abort, { signal: request.signal });
  try {
    // With credentials, a refusal would make the browser show a login box of its own.
    const response = await fetch("api/stream", { headers: { authorization }, credentials: "omit", signal: request.signal });
    if (!response.ok || !response.body) return response.status !== 401;
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let piece; (piece = (await reader.read()).value) !== undefined && !loggedOut.aborted; ) {
      clearTimeout(patience);
      patience = setTimeout(abort, GIVE_UP_MS);
      const lines = piece.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop() ?? "";
      for (const line of lines) apply(JSON.parse(line));
      if (lines.length > 0) report(true, "Live");
    }
    return true;
  } finally {
    clearTimeout(patience);
    abort();
  }
}

/** @param {string} authorization */
async function logIn(authorization) {
  const { signal } = (session = new AbortController());
  sessionStorage.setItem("authorization", authorization);
  showForm(false, "Connecting…");
  while (!signal.aborted) {
    const accepted = await readStream(authorization, signal).catch(() => true);
    if (signal.aborted) return;
    if (!accepted) return logOut("The name or the password is wrong.");
    goDark();
    await new Promise((resume) => setTimeout(resume, RETRY_MS));
  }
}

/** @param {string} status */
function logOut(status) {
  session.abort();
  sessionStorage.removeItem("authorization");
  apply({ whole: true, boxes: [], jobs: null, denials: null, excesses: [] });
  showForm(true, status);
}

/**
 * @param {boolean} shown
 * @param {string} status
 */
function showForm(shown, status) {
  find("#login").hidden = !shown;
  find("#fleet").hidden = find("#logout").hidden = shown;
  field("#password").value = "";
  report(false, status);
}

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  const bytes = new TextEncoder().encode(`${field("#name").value.trim()}:${field("#password").value}`);
  logIn(`Basic ${btoa(String.fromCharCode(...bytes))}`);
});
find("#logout").addEventListener("click", () => logOut(""));
find(".bar").addEventListener("input", () => {
  tileLimit = TILES_AT_ONCE;
  drawBoxes();
});
find("#more").addEventListener("click", () => {
  tileLimit += TILES_AT_ONCE;
  drawBoxes();
});
// A phone stops the timers of a page that it does not show, so what was lit then proves nothing now.
document.addEventListener("visibilitychange", () => live && !document.hidden && report(false, "Connecting…"));

const remembered = sessionStorage.getItem("authorization");
if (remembered) logIn(remembered);
else logOut("");

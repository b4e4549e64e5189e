// Puts the data on the page, and on a live page keeps asking for more.

const TROUBLES_AT_ONCE = 50;
const SLOW_RANKS_SHOWN = 8;
const REFRESH_MS = 1000;
const TONES = {
  starting: "quiet",
  running: "good",
  recovering: "warn",
  stalled: "warn",
  silent: "bad",
  finished: "good",
  stopped: "quiet",
  failed: "bad",
};

const timeline = new Timeline();
const charts = new Map();
let troublesShown = TROUBLES_AT_ONCE;
let troubleItems = new Map();
let current;

function showState(text, tone) {
  Object.assign(byId("state"), { textContent: text, className: tone });
  document.title = `${text} · ${current.job_id} · Convoy`;
}

function showHeader(data) {
  byId("job").textContent = data.job_id;
  Object.assign(byId("command"), { textContent: data.command, title: data.command });
  byId("about").textContent = [
    `${counted(data.workers, "worker")} on ${counted(data.nodes, "node")}`,
    ...(data.runs > 1 ? [counted(data.runs, "run")] : []),
    `${timeOfDay(data.begin, true)} to ${data.page.is_live ? "now" : timeOfDay(data.end, true)}`,
  ].join(" · ");
  showState(data.headline, TONES[data.state]);
  const caveats = [];
  if (data.nodes_read < data.nodes) {
    caveats.push(
      `This has the ranks of ${data.nodes_read} of the ${data.nodes} nodes. For all, give convoy report each node's log directory.`,
    );
  }
  if (data.step === null && data.seconds.training > 0) {
    caveats.push(
      "No steps were counted, so all the time that the script ran is training. Convoy's library measures it.",
    );
  }
  Object.assign(byId("caveat"), { textContent: caveats.join(" "), hidden: !caveats.length });
}

function showTiles(data) {
  const isOver = data.exit_code !== null;
  const when = (time) =>
    data.page.is_live ? `${duration(data.page.now - time)} ago` : `at ${timeOfDay(time, !isOver)}`;
  const tile = (title, value, remark, tone) =>
    element(
      "div",
      "tile",
      element("span", "quiet", title),
      element("b", tone, value),
      element("span", "quiet", remark),
    );
  const speed = data.steps_per_second;
  const save = data.incidents.findLast((incident) => incident.kind === "save");
  byId("tiles").replaceChildren(
    tile(
      "Step",
      data.step === null ? "–" : whole(data.step),
      data.step === null ? "none counted" : when(data.last_step_time),
    ),
    tile(
      "Steps a second",
      data.step === null ? "–" : figure(Number(speed.toPrecision(3))),
      speed
        ? `${speed > 1 ? `${figure(Number((1e3 / speed).toPrecision(3)))} ms` : duration(1 / speed)} each${isOver ? ", on average" : ""}`
        : "",
    ),
    tile("Goodput", percent(data.goodput), `of ${duration(data.wall_seconds)}`),
    tile(
      "Failures",
      whole(data.failures),
      counted(data.regroupings, "regrouping"),
      data.failures ? "bad" : "",
    ),
    tile(
      "Last checkpoint",
      save ? `step ${whole(save.step ?? 0)}` : "none",
      save ? when(save.time) : "",
    ),
  );
}

function showSplit({ seconds, wall_seconds: wall, page: { uses } }) {
  const row = (title, time) =>
    element(
      "tr",
      "",
      element("td", "", ...title),
      element("td", "", duration(time)),
      element("td", "", percent(wall ? time / wall : 0)),
    );
  byId("split").replaceChildren(
    ...uses.map((use) => row([swatch(use.name), use.title], seconds[use.name])),
    row(["wall time"], wall),
  );
  byId("bar").replaceChildren(
    ...uses.map((use) => {
      const part = Object.assign(element("div"), { title: use.title });
      Object.assign(part.style, {
        flex: `${wall ? (1e3 * seconds[use.name]) / wall : 0}`,
        background: `var(--${use.name})`,
      });
      return part;
    }),
  );
}

function troubleItem({ kind, text, log, count = 1, time }, withDate, isOpen) {
  const line = count > 1 ? `${text} (and ${whole(count - 1)} more like it)` : text;
  const body = log
    ? element("details", "", element("summary", "", line), element("pre", "", log))
    : element("span", "", line);
  body.open = isOpen;
  return element(
    "li",
    "",
    element("b", kind, kind),
    body,
    element("time", "", timeOfDay(time, withDate)),
  );
}

/** The last first. An item stays the same element, so a refresh leaves it open or selected. */
function showTroubles(data) {
  const withDate = data.end - data.begin > 12 * 3600;
  const all = data.incidents
    .filter((each) => ["failure", "pause", "notice", "recovery"].includes(each.kind))
    .reverse();
  const earlier = troubleItems;
  const cause = data.state === "failed" && all.find((each) => each.kind === "failure");
  troubleItems = new Map(
    all.slice(0, troublesShown).map((each) => {
      const key = `${each.time} ${each.count} ${each.text}`;
      return [key, earlier.get(key) ?? troubleItem(each, withDate, each === cause)];
    }),
  );
  if (String([...earlier.keys()]) !== String([...troubleItems.keys()])) {
    byId("troubles").replaceChildren(...troubleItems.values());
  }
  byId("slow").replaceChildren(
    ...data.slow_ranks
      .slice(0, SLOW_RANKS_SHOWN)
      .map((slow) => troubleItem({ kind: "slow", text: slow.text, time: slow.since }, withDate)),
  );
  byId("calm").hidden = all.length + data.slow_ranks.length > 0;
  Object.assign(byId("more"), {
    hidden: all.length <= troublesShown,
    textContent: `Show more of the ${whole(all.length)}`,
  });
}

function showCharts({ begin, end, step, page: { curves, throughput } }) {
  const isLoss = (curve) => curve.name.includes("loss");
  const all = [
    ...curves.filter(isLoss),
    ...(step === null ? [] : [throughput]),
    ...curves.filter((curve) => !isLoss(curve)),
  ];
  for (const curve of all) {
    const key = curve === throughput ? null : curve.name;
    if (!charts.has(key)) charts.set(key, new Chart(curve.name, curve === throughput));
    charts.get(key).show(curve, end - begin);
  }
}

function show(data) {
  current = data;
  for (const part of [showHeader, showTiles, showSplit, showTroubles, showCharts]) part(data);
  timeline.show(data);
}

async function refresh() {
  try {
    // Without the user and password that the page's own address may have, which fetch refuses.
    const address = new URL("page.json", location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(30_000) });
    show(await response.json());
  } catch {
    showState(`No answer since ${timeOfDay(current.page.now)}; the job may have ended`, "bad");
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("more").onclick = () => {
  troublesShown += 4 * TROUBLES_AT_ONCE;
  showTroubles(current);
};
addEventListener("resize", () => timeline.show(current));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(current));
show(JSON.parse(byId("data").textContent));
if (current.page.is_live) setTimeout(refresh, REFRESH_MS);

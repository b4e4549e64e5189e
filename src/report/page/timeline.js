// A row for all ranks together, and a page of rows for single ranks. In each column of a row the
// uses of that time are stacked.

class Timeline {
  static ROWS_A_PAGE = 24;
  static TOP = 14;
  static AXIS = 22;
  static GAP = 3;
  /** Of the marks that fall on the same few pixels, one is drawn. */
  static MARK_WIDTH = 4;

  constructor() {
    this.canvas = byId("timeline");
    this.page = 0;
    const turn = (page) => {
      this.page = page;
      this.show(this.data);
    };
    byId("previous").onclick = () => turn(this.page - 1);
    byId("next").onclick = () => turn(this.page + 1);
    byId("filter").oninput = () => turn(0);
    this.canvas.onmousemove = (event) => this.explain(event);
    this.canvas.onmouseleave = () => (byId("tip").hidden = true);
  }

  show(data) {
    this.data = data;
    this.span = Math.max(data.end - data.begin, 1e-3);
    this.rows = this.layOut(this.chooseRanks());
    const last = this.rows.at(-1);
    const bottom = last.y + last.height;
    const [width, height, scale] = [
      this.canvas.clientWidth,
      bottom + Timeline.AXIS,
      devicePixelRatio,
    ];
    this.canvas.style.height = `${height}px`;
    Object.assign(this.canvas, { width: width * scale, height: height * scale });
    const pen = this.canvas.getContext("2d");
    pen.scale(scale, scale);
    pen.font = `12px ${getComputedStyle(document.body).fontFamily}`;
    pen.textBaseline = "middle";
    this.left =
      Math.min(Math.max(...this.rows.map((row) => pen.measureText(row.label).width)), 180) + 14;
    this.width = width - this.left - 8;
    for (const row of this.rows) this.drawRow(pen, row);
    this.drawAxis(pen, bottom);
    this.drawMarks(pen, bottom);
  }

  /** Where they do not fit on one page, the ranks with trouble come first. */
  chooseRanks() {
    const { ranks, incidents, slow_ranks: slow } = this.data;
    const wanted = byId("filter").value.trim();
    const fits = (rank) =>
      String(rank.rank) === wanted || (!/^\d+$/.test(wanted) && rank.host.includes(wanted));
    const chosen = [...ranks.keys()].filter((index) => fits(ranks[index]));
    const isLong = ranks.length > Timeline.ROWS_A_PAGE;
    if (isLong) {
      const trouble = ranks.map(() => 0);
      for (const each of incidents) {
        if ("index" in each) trouble[each.index] += { failure: 1, pause: 0.01 }[each.kind] ?? 0;
      }
      for (const each of slow) trouble[each.index] += 1e6;
      chosen.sort((a, b) => trouble[b] - trouble[a]);
    }
    const first = this.page * Timeline.ROWS_A_PAGE;
    const shown = chosen.slice(first, first + Timeline.ROWS_A_PAGE);
    byId("pager").hidden = !isLong;
    byId("shown").textContent = shown.length
      ? `${first + 1}–${first + shown.length} of ${whole(chosen.length)}, trouble first`
      : "none";
    byId("previous").disabled = first === 0;
    byId("next").disabled = first + shown.length >= chosen.length;
    return shown;
  }

  layOut(indices) {
    const {
      ranks,
      slow_ranks: slow,
      page: { timeline },
    } = this.data;
    const hasHosts = ranks.some((rank) => rank.host !== ranks[0].host);
    const rows = [{ label: "all ranks", cells: timeline.all, y: Timeline.TOP, height: 40 }];
    const height = indices.length > 8 ? 15 : 26;
    let y = Timeline.TOP + 40 + 2 * Timeline.GAP;
    for (const index of indices) {
      const { rank, host } = ranks[index];
      const label = `rank ${rank}${hasHosts ? ` · ${host}` : ""}`;
      const isSlow = slow.some((each) => each.index === index);
      rows.push({ label, index, isSlow, cells: timeline.ranks[index], y, height });
      y += height + Timeline.GAP;
    }
    return rows;
  }

  x(time) {
    return this.left + ((time - this.data.begin) / this.span) * this.width;
  }

  shares(row, column) {
    const count = this.data.page.uses.length;
    const parts = [...row.cells.substr(column * count, count)].map(
      (letter) => letter.charCodeAt(0) - 65,
    );
    const total = parts.reduce((a, b) => a + b, 0);
    return parts.map((part) => (total ? part / total : 0));
  }

  drawRow(pen, row) {
    const {
      uses,
      timeline: { columns },
    } = this.data.page;
    const colours = uses.map((use) => colour(use.name));
    pen.fillStyle = colour(row.isSlow ? "warn" : "quiet");
    pen.textAlign = "left";
    pen.fillText(row.label, 0, row.y + row.height / 2, this.left - 10);
    pen.fillStyle = colour("page");
    pen.fillRect(this.left, row.y, this.width, row.height);
    const edge = (column) => Math.round(this.left + (column * this.width) / columns);
    for (let column = 0; column < columns; column++) {
      let reached = 0;
      this.shares(row, column).forEach((share, use) => {
        const from = Math.round(reached * row.height);
        const to = Math.round((reached += share) * row.height);
        pen.fillStyle = colours[use];
        pen.fillRect(
          edge(column),
          row.y + row.height - to,
          edge(column + 1) - edge(column),
          to - from,
        );
      });
    }
  }

  drawAxis(pen, bottom) {
    const tick = TICKS.find((size) => (size / this.span) * this.width >= 80) ?? this.span;
    pen.fillStyle = colour("quiet");
    pen.textAlign = "center";
    for (let at = 0; at <= this.span; at += tick) {
      const x = this.x(this.data.begin + at);
      pen.fillRect(Math.round(x), bottom, 1, 4);
      if (x < this.left + this.width - 16) pen.fillText(tickText(at), x, bottom + 14);
    }
  }

  drawMarks(pen, bottom) {
    const rowOf = new Map(this.rows.map((row) => [row.index, row]));
    const taken = new Set();
    for (const kind of ["regrouping", "save", "restore", "pause", "failure"]) {
      const incidents = this.data.incidents.filter((incident) => incident.kind === kind);
      for (const incident of incidents) {
        const x = Math.round(this.x(incident.time)) + 0.5;
        const isOfARank = kind === "failure" || kind === "pause";
        const row = (isOfARank && rowOf.get(incident.index)) || this.rows[0];
        const place = `${kind} ${row.y} ${Math.floor(x / Timeline.MARK_WIDTH)}`;
        if (taken.has(place)) continue;
        taken.add(place);
        // Hundreds of lines would hide the rows.
        const end = incidents.length > 40 ? Timeline.TOP + 6 : bottom;
        Timeline.drawMark(pen, kind, x, kind === "regrouping" ? end : row.y + row.height / 2);
      }
    }
  }

  static drawMark(pen, kind, x, y) {
    const trace = (...points) =>
      points.forEach((point, i) => pen[i ? "lineTo" : "moveTo"](...point));
    const stroke = (name, width) => {
      Object.assign(pen, { strokeStyle: colour(name), lineWidth: width });
      pen.stroke();
    };
    pen.beginPath();
    pen.setLineDash(kind === "regrouping" ? [3, 3] : []);
    if (kind === "regrouping") {
      trace([x, Timeline.TOP], [x, y]);
      return stroke("ink", 0.75);
    }
    if (kind === "save" || kind === "restore") {
      const [base, tip] = kind === "save" ? [4, 12] : [11, 0];
      trace([x - 4, base], [x + 4, base], [x, tip]);
      pen.fillStyle = colour(kind === "save" ? "checkpoint" : "ink");
      return pen.fill();
    }
    pen.arc(x, y, kind === "failure" ? 7 : 4, 0, 2 * Math.PI);
    pen.fillStyle = colour(kind === "failure" ? "card" : "warn");
    pen.fill();
    stroke(kind === "failure" ? "bad" : "card", 1.5);
    if (kind === "pause") return;
    pen.beginPath();
    trace([x - 3, y - 3], [x + 3, y + 3]);
    trace([x - 3, y + 3], [x + 3, y - 3]);
    stroke("bad", 2);
  }

  explain({ offsetX, offsetY, clientX, clientY }) {
    const {
      begin,
      incidents,
      page: { uses, timeline },
    } = this.data;
    const row = this.rows.find((each) => offsetY < each.y + each.height + Timeline.GAP);
    const share = (offsetX - this.left) / this.width;
    const tip = byId("tip");
    tip.hidden = !row || share < 0 || share >= 1;
    if (tip.hidden) return;
    const near = incidents.filter(
      (each) =>
        Math.abs(this.x(each.time) - offsetX) < 7 &&
        (row.index ?? each.index) === (each.index ?? row.index),
    );
    tip.replaceChildren(
      element("b", "", `${row.label}, ${timeOfDay(begin + share * this.span, true)}`),
      ...this.shares(row, Math.floor(share * timeline.columns)).flatMap((part, use) =>
        part
          ? [
              element(
                "div",
                "",
                swatch(uses[use].name),
                `${uses[use].title} ${Math.round(100 * part)}%`,
              ),
            ]
          : [],
      ),
      ...near.slice(0, 5).map((each) => element("div", each.kind, each.text)),
    );
    tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  }
}

// One curve over the job's time. Dragging zooms in, and a double click out.

class Chart {
  static HEIGHT = 170;

  constructor(name, startsAtZero) {
    this.reading = element("span", "quiet");
    this.holder = element("div");
    byId("charts").append(
      element(
        "section",
        "chart",
        element("div", "heading", element("h2", "", name), this.reading),
        this.holder,
      ),
    );
    const axis = {
      stroke: () => colour("quiet"),
      grid: { stroke: () => colour("line"), width: 1 },
      ticks: { show: false },
    };
    const options = {
      width: this.holder.clientWidth,
      height: Chart.HEIGHT,
      legend: { show: false },
      cursor: { y: false, sync: { key: "time" } },
      scales: {
        x: { time: false },
        y: startsAtZero ? { range: (_, __, high) => [0, high * 1.1 || 1] } : {},
      },
      axes: [
        { ...axis, size: 26, space: 70, incrs: TICKS, values: (_, ticks) => ticks.map(tickText) },
        { ...axis, size: 56, values: (_, ticks) => ticks.map(figure) },
      ],
      series: [{}, { stroke: () => colour(startsAtZero ? "good" : "curve"), width: 1.5 }],
      hooks: {
        setCursor: [(plot) => this.read(plot.cursor.idx)],
        setSelect: [() => (this.isZoomed = true)],
      },
    };
    this.plot = new uPlot(options, [[], []], this.holder);
    this.holder.ondblclick = () => (this.isZoomed = false);
    new ResizeObserver(() =>
      this.plot.setSize({ width: this.holder.clientWidth, height: Chart.HEIGHT }),
    ).observe(this.holder);
  }

  show(curve, span) {
    this.curve = curve;
    // A point without a value at each end gives all charts the same axis.
    const data = [
      [0, ...curve.seconds, span + 1e-3],
      [null, ...curve.values, null],
    ];
    this.plot.setData(data, !this.isZoomed);
    this.read(this.plot.cursor.idx);
  }

  /** The point under the cursor, or else the last. */
  read(cursor) {
    if (!this.curve?.values.length) return;
    const { seconds, values, steps } = this.curve;
    const at = Math.min(Math.max((cursor ?? Infinity) - 1, 0), values.length - 1);
    const where = steps.length ? `step ${whole(steps[at])}` : duration(seconds[at]);
    this.reading.textContent = `${figure(values[at])} at ${where}`;
  }
}

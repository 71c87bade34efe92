// Draws the trends, curves and timelines. History text enters the page only through `element`, as text.
"use strict";

const HEIGHT = 190;
const LINE_COLOURS = ["accent", "teal", "rose", "odd", "muted", "ink"];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

// A canvas cannot read CSS variables, so let an element resolve them.
function colour(name, opacity = 1) {
  const probe = document.body.appendChild(element("i", ""));
  probe.style.color = `var(--${name})`;
  const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
  probe.remove();
  return `rgba(${red}, ${green}, ${blue}, ${opacity})`;
}

const format = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4, notation: value && Math.abs(value) < 9e-5 ? "scientific" : "standard" });
const when = (time, parts) => new Date(time * 1000).toLocaleString("en-GB", { timeZone: "UTC", ...parts });
const duration = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
const widthOf = (_, labels) => Math.max(50, ...(labels ?? []).map((label) => 12 + 7 * label.length));
const DAY = { day: "numeric", month: "short" };
const MINUTE = { hour: "2-digit", minute: "2-digit" };

// Draws `data` against `seconds` or evenly spaced `labels`, with `describe(index)` under the pointer.
function plot(figure, { labels, seconds, data, series, bands, range, draw = () => {}, describe }) {
  const holder = figure.appendChild(element("div", "plot"));
  const tip = figure.appendChild(Object.assign(element("div", "tip"), { hidden: true }));
  const font = `11px ${getComputedStyle(document.body).fontFamily}`;
  const axis = { stroke: colour("muted"), font, ticks: { show: false } };
  const showTip = ({ cursor, over }) => {
    tip.hidden = cursor.idx == null;
    if (tip.hidden) return;
    tip.textContent = describe(cursor.idx).filter(Boolean).join("\n");
    const onLeft = cursor.left > over.clientWidth / 2;
    Object.assign(tip.style, { left: onLeft ? "48px" : "", right: onLeft ? "" : "0" });
  };
  const ticks = seconds
    ? { incrs: [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 21600, 86400], values: (_, times) => times.map(duration) }
    : { incrs: [1, 2, 3, 5, 10, 20, 50, 100], values: (_, all) => all.map((at, i) => (labels[at] === labels[all[i - 1]] ? "" : labels[at])) };
  const chart = new uPlot({
    width: holder.clientWidth,
    height: HEIGHT,
    padding: [10, 18, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    scales: { x: { time: false, range: seconds ? [0, seconds.at(-1) || 1] : [-0.3, labels.length - 0.7] }, y: { range } },
    axes: [
      { ...axis, ...ticks, size: 26, space: 56, grid: { show: false } },
      { ...axis, size: widthOf, space: 36, grid: { stroke: colour("rule"), width: 1 }, values: (_, ticks) => ticks.map(format) },
    ],
    series: [{}, ...series],
    bands,
    hooks: { draw: [draw], setCursor: [showTip] },
  }, [seconds ?? labels.map((_, index) => index), ...data], holder);
  const observer = new ResizeObserver(() => {
    if (!holder.isConnected) {
      observer.disconnect();
      chart.destroy();
    } else if (holder.clientWidth !== chart.width) {
      chart.setSize({ width: holder.clientWidth, height: HEIGHT });
    }
  });
  observer.observe(holder);
}

function marker(chart, index, value, { stroke, fill = stroke, radius, square }) {
  const { ctx } = chart;
  const [x, y] = [chart.valToPos(index, "x", true), chart.valToPos(value, "y", true)];
  const size = radius * devicePixelRatio;
  ctx.save();
  Object.assign(ctx, { strokeStyle: stroke, fillStyle: fill, lineWidth: 1.8 * devicePixelRatio });
  ctx.beginPath();
  if (square) ctx.rect(x - size, y - size, 2 * size, 2 * size);
  else ctx.arc(x, y, size, 0, 2 * Math.PI);
  ctx.fill();
  ctx.stroke();
  ctx.restore();
}

function flag(chart, index, shade) {
  const { ctx, bbox } = chart;
  const [x, size] = [chart.valToPos(index, "x", true), 5 * devicePixelRatio];
  ctx.save();
  ctx.fillStyle = shade;
  ctx.fill(new Path2D(`M${x - size} ${bbox.top - size}h${2 * size}l${-size} ${1.6 * size}z`));
  ctx.globalAlpha = 0.4;
  ctx.fillRect(x - devicePixelRatio / 2, bbox.top, devicePixelRatio, bbox.height);
  ctx.restore();
}

function drawTrend(figure, card, line) {
  const points = line.points.map(([at, mean, deviation, dirty], index) => {
    // A version may have changed in a run that did not measure this workload.
    const since = card.runs.slice(at, line.points[index + 1]?.[0] ?? at);
    return { run: card.runs[at], mean, deviation, dirty, changes: since.flatMap((run) => run.changes ?? []) };
  }).reverse();
  const clean = (read) => points.map((point) => (point.dirty ? null : read(point)));
  const spansDays = points.at(-1).run.time - points[0].run.time > 86400;
  const [accent, panel, muted, warn, odd] = ["accent", "panel", "muted", "warn", "odd"].map((name) => colour(name));
  const last = colour({ regressed: "bad", improved: "good" }[line.verdict] ?? "accent");
  const unseen = { stroke: "transparent", spanGaps: true, points: { show: false } };
  plot(figure, {
    labels: points.map(({ run }) => when(run.time, spansDays ? DAY : MINUTE)),
    data: [
      clean((point) => point.mean + point.deviation),
      clean((point) => point.mean - point.deviation),
      points.map(() => line.base ?? null),
      clean((point) => point.mean),
      points.map((point) => point.mean),
    ],
    series: [unseen, unseen, { ...unseen, stroke: muted, dash: [5, 5] }, { ...unseen, stroke: accent, width: 2 }, unseen],
    bands: [{ series: [1, 2], fill: colour("accent", 0.16) }],
    // Pad the axis range, so that noise does not fill the chart.
    range: (_, low, high) => {
      const room = Math.max((high - low) * 0.15, Math.abs(high) * 0.05) || 1;
      return [points.some((point) => point.mean < 0) ? low - room : Math.max(0, low - room), high + room];
    },
    draw: (chart) => points.forEach((point, index) => {
      const mark = (style) => marker(chart, index, point.mean, style);
      if (point.changes.length) flag(chart, index - 0.5, odd);
      if (point.run.interrupted) mark({ stroke: muted, fill: panel, radius: point.dirty ? 7 : 4, square: true });
      if (point.dirty) mark({ stroke: warn, fill: panel, radius: 4 });
      else if (index === points.length - 1) mark({ stroke: last, radius: point.run.interrupted ? 1.5 : 3.5 });
      else if (points.length <= 40 && !point.run.interrupted) mark({ stroke: accent, radius: 1.5 });
    }),
    describe: (index) => {
      const { run, mean, deviation, dirty, changes } = points[index];
      return [
        `${format(mean)} ± ${format(deviation)} ${line.unit}`,
        `${when(run.time, { ...DAY, ...MINUTE })} UTC`,
        run.id,
        run.interrupted && "The run was interrupted.",
        dirty && `Dirty window. ${run.notes ?? ""}`,
        ...changes,
      ];
    },
  });
}

function drawTimeline(figure, shade) {
  const { times, values, unit } = JSON.parse(figure.dataset.chart);
  figure.replaceChildren(figure.firstChild);
  plot(figure, {
    seconds: times,
    data: [values],
    series: [{ stroke: colour(shade), fill: colour(shade, 0.1), width: 2, points: { show: times.length < 10 } }],
    range: (_, low, high) => [Math.min(0, low), high * 1.1 || 1],
    describe: (index) => [values[index] === null ? "not measured" : `${format(values[index])} ${unit}`, `after ${duration(times[index])}`],
  });
}

// `curves` maps each value of `family` to its points, which have x, mean, deviation and dirty.
function drawScaling(figure, curves, family, unit) {
  const lines = [...curves.values()];
  const xs = [...new Set(lines.flat().map((point) => point.x))].sort((a, b) => a - b);
  const grid = lines.map((points) => xs.map((x) => points.find((point) => point.x === x)));
  const shades = lines.map((_, index) => colour(LINE_COLOURS[index % LINE_COLOURS.length]));
  const [warn, panel] = [colour("warn"), colour("panel")];
  const key = [...curves.keys()].map((name, index) => {
    const swatch = element("i", "swatch");
    swatch.style.setProperty("--swatch", shades[index]);
    return element("span", "", swatch, name);
  });
  figure.firstChild.append(element("small", "key", element("span", "", family), ...key));
  plot(figure, {
    labels: xs.map(format),
    data: grid.map((points) => points.map((point) => point?.mean ?? null)),
    series: shades.map((stroke) => ({ stroke, width: 2, spanGaps: true, points: { show: false } })),
    range: (_, __, high) => [0, high * 1.1 || 1],
    draw: (chart) => grid.forEach((points, row) => points.forEach((point, index) => {
      const style = point?.dirty ? { stroke: warn, fill: panel, radius: 4 } : { stroke: shades[row], radius: 2 };
      if (point) marker(chart, index, point.mean, style);
    })),
    describe: (index) => [...curves.keys()].map((name, row) => {
      const point = grid[row][index];
      return point && `${family} ${name}: ${format(point.mean)} ± ${format(point.deviation)} ${unit}`;
    }),
  });
}

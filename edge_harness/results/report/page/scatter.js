// Draws the chart of quality against speed, and switches between the loads of a task.

const SCATTER = { left: 62, right: 10, top: 8, bottom: 44, inset: 24 };

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

// Returns round ticks that cover the values, and `at`, which puts the better end at pixel `best`.
function scaleOf({ better, isLog }, values, worst, best, fromZero) {
  const warp = isLog ? Math.log10 : (value) => value;
  let [low, high] = [fromZero ? 0 : warp(Math.min(...values)), warp(Math.max(...values))];
  const span = Math.max(high - low, Math.abs(high) / 500) || 1;
  const rough = span / Math.max(2, Math.min(5, Math.abs(best - worst) / 60));
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = isLog ? Math.ceil(rough) : power * [1, 2, 5, 10].find((each) => power * each >= rough);
  low = Math.floor(low / step) * step;
  const steps = Math.ceil((high - low) / step) || 1;
  const ticks = Array.from({ length: steps + 1 }, (_, index) => low + index * step);
  const [from, to] = better === "higher" ? [worst, best] : [best, worst];
  return {
    ticks: isLog ? ticks.map((tick) => 10 ** tick) : ticks,
    at: (value) => from + ((warp(value) - low) / (steps * step)) * (to - from),
  };
}

const overlaps = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

// Puts each label in the first free place beside its circle. With none, only the number shows.
function addLabels(svg, circles, width, height) {
  const taken = circles.map(({ x, y, r }) => ({ x: x - r, y: y - r, width: 2 * r, height: 2 * r }));
  const fits = (box) => box.x > SCATTER.left && box.x + box.width < width && box.y > 0
    && box.y + box.height < height - SCATTER.bottom && !taken.some((other) => overlaps(box, other));
  for (const { x, y, r, label } of circles) {
    const text = svg.appendChild(shape("text", { class: "label" }, label));
    const length = text.getComputedTextLength();
    const [above, below] = [y - r - 18, y + r + 3];
    const corners = [[x + r + 6, y - 7], [x - r - 6 - length, y - 7]];
    for (const left of [x - length / 2, x - r, x + r - length, x + r, x - r - length]) corners.push([left, below], [left, above]);
    corners.push([x + r + 2, y - 20], [x + r + 2, y + 5], [x - r - 2 - length, y - 20], [x - r - 2 - length, y + 5]);
    const box = corners.map(([left, top]) => ({ x: left, y: top, width: length, height: 15 })).find(fits);
    if (box) {
      taken.push(box);
      text.setAttribute("transform", `translate(${box.x} ${box.y + 11})`);
    } else text.remove();
  }
}

function drawScatter(holder, { title, x: across, y: up, points }) {
  const { left, right, top, bottom, inset } = SCATTER;
  const { clientWidth: width, clientHeight: height } = holder;
  const x = scaleOf(across, points.map((point) => point.x), left + inset, width - right - inset, true);
  const y = scaleOf(up, points.map((point) => point.y), height - bottom - inset, top + inset, false);
  const text = (words, attributes) => shape("text", { "text-anchor": "middle", ...attributes }, words);
  const svg = shape("svg", { width, height, role: "img", "aria-label": title },
    ...x.ticks.flatMap((tick) => [
      shape("path", { d: `M${x.at(tick)} ${top}V${height - bottom}` }),
      text(format(tick), { x: x.at(tick), y: height - bottom + 16 }),
    ]),
    ...y.ticks.flatMap((tick) => [
      shape("path", { d: `M${left} ${y.at(tick)}H${width - right}` }),
      text(format(tick), { x: left - 5, y: y.at(tick) + 4, "text-anchor": "end" }),
    ]),
    text(across.title, { x: (left + width - right) / 2, y: height - 6 }),
    text(up.title, { transform: `translate(10 ${(top + height - bottom) / 2}) rotate(-90)` }));
  const largest = Math.max(...points.map((point) => point.bytes ?? 0)) || 1;
  const circles = points.map((point) => (
    { ...point, x: x.at(point.x), y: y.at(point.y), r: Math.max(9, 21 * Math.sqrt((point.bytes ?? 0) / largest)) }));
  for (const each of circles.toSorted((a, b) => b.r - a.r)) {
    svg.append(shape("g", { class: `point colour-${each.colour % 6} ${each.isRanked ? "" : "unranked"}` },
      shape("title", {}, [each.label, ...each.values].join("\n")),
      shape("circle", { cx: each.x, cy: each.y, r: each.r }),
      text(each.number, { x: each.x, y: each.y + 4 })));
  }
  holder.replaceChildren(svg);
  addLabels(svg, circles, width, height);
}

for (const figure of document.querySelectorAll(".scatter")) {
  const holder = figure.appendChild(element("div", "canvas"));
  const draw = () => holder.clientWidth && drawScatter(holder, JSON.parse(figure.dataset.chart));
  draw();
  new ResizeObserver(draw).observe(holder);
}

for (const select of document.querySelectorAll(".task select")) {
  select.addEventListener("change", () => select.closest(".task").querySelectorAll(".ranking")
    .forEach((ranking, index) => { ranking.hidden = index !== select.selectedIndex; }));
}

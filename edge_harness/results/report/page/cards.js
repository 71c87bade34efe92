// Builds a card for each benchmark, host and route, the soaks' timelines, and the light/dark theme switch.

const CARDS_AT_ONCE = 12;
const THROUGHPUTS = ["total_decode_tok_s", "decode_tok_s"];
const AXES = { concurrency: "concurrency", context_tokens: "context" };

const isRegressed = (line) => line.verdict === "regressed";
const hasRegressed = (workload) => Object.values(workload.metrics).some(isRegressed);
const tag = (tone, text) => element("span", `tag ${tone}`, text);

function choice(label, names, chosen, onChoice) {
  const select = element("select", "", ...names.map((name) => element("option", "", name)));
  select.setAttribute("aria-label", label);
  select.selectedIndex = chosen;
  select.addEventListener("change", () => onChoice(select.selectedIndex));
  return names.length > 1 ? select : null;
}

// Returns one curve along `axis` per value of `other`, from the last run that measured `workload`.
function curvesOf(card, workload, metric, axis, other) {
  const rest = ({ params }) => JSON.stringify(Object.entries(params).filter(([name]) => !Object.hasOwn(AXES, name)));
  const run = workload.metrics[metric].points[0][0];
  const curves = new Map();
  for (const each of card.workloads) {
    const point = each.metrics[metric]?.points.find(([at]) => at === run);
    if (!point || typeof each.params[axis] !== "number" || rest(each) !== rest(workload)) continue;
    const name = String(each.params[other] ?? "unset");
    const [, mean, deviation, dirty] = point;
    curves.set(name, [...(curves.get(name) ?? []), { x: each.params[axis], mean, deviation, dirty }]);
  }
  return curves;
}

function trendCaption(metric, line) {
  const mean = line.points[0][1];
  const change = line.base && (mean / line.base - 1).toLocaleString("en", { style: "percent", maximumFractionDigits: 1, signDisplay: "always" });
  const verdict = line.verdict && tag(`is-${line.verdict}`, [line.verdict, change].filter(Boolean).join(" "));
  const runs = `${line.points.length} run${line.points.length === 1 ? "" : "s"}`;
  return element("figcaption", "",
    element("b", "now", `${format(mean)} ${line.unit}`), verdict,
    element("small", "", `${metric} over ${runs}; ${line.better} is better`));
}

function showCharts(charts, card, workload, metric) {
  const line = workload.metrics[metric];
  const trend = charts.appendChild(element("figure", "trend", trendCaption(metric, line)));
  const drawings = line.points.length > 1 ? [() => drawTrend(trend, card, line)] : [];
  const rate = line.unit === "tok/s" ? metric : THROUGHPUTS.find((name) => workload.metrics[name]);
  for (const axis of rate ? Object.keys(AXES) : []) {
    const other = Object.keys(AXES).find((name) => name !== axis);
    const curves = curvesOf(card, workload, rate, axis, other);
    if (![...curves.values()].some((points) => points.length > 1)) continue;
    const caption = element("figcaption", "", element("b", "", `${rate} by ${AXES[axis]}`));
    const figure = charts.appendChild(element("figure", "scaling", caption));
    drawings.push(() => drawScaling(figure, curves, AXES[other], workload.metrics[rate].unit));
  }
  drawings.forEach((draw) => draw()); // Draw last: the charts have no width before this point.
}

function showCard(node, card) {
  const workloads = card.workloads.filter((each) => Object.keys(each.metrics).length);
  const { workload = workloads.find(hasRegressed) ?? workloads[0] } = card.chosen;
  const metrics = Object.keys(workload?.metrics ?? {});
  const regressed = metrics.filter((name) => isRegressed(workload.metrics[name]));
  const preferred = [card.chosen.metric, ...THROUGHPUTS.filter((name) => regressed.includes(name)), ...regressed, ...THROUGHPUTS, "kl_source"];
  const metric = preferred.find((name) => metrics.includes(name)) ?? metrics[0];
  const choose = (label, change) => {
    card.chosen = { workload, metric, ...change };
    showCard(node, card);
    node.querySelector(`[aria-label=${label}]`).focus();
  };
  const named = (name, isBad) => (isBad ? `${name} (regressed)` : name);
  const [latest] = card.runs;
  const charts = element("div", "charts");
  const subject = [card.host, card.route, card.setup, card.name, workloads.length === 1 && workload.label];
  const notes = [latest.notes && `In the latest run: ${latest.notes}`, workload?.metrics[metric].definition];
  node.replaceChildren(
    element("div", "heading",
      element("div", "",
        element("h3", "", Object.assign(element("b", "model", card.short_model), { title: card.model }), " ",
          card.precision && element("span", "precision", card.precision),
          card.emulated && tag("emulated", "emulated"), latest.interrupted && tag("is-interrupted", "interrupted")),
        element("small", "", subject.filter(Boolean).join(" · "))),
      element("div", "choices",
        choice("Metric", metrics.map((name) => named(name, regressed.includes(name))), metrics.indexOf(metric),
          (index) => choose("Metric", { metric: metrics[index] })),
        choice("Workload", workloads.map((each) => named(each.label, hasRegressed(each))), workloads.indexOf(workload),
          (index) => choose("Workload", { workload: workloads[index] })))),
    charts,
    ...notes.filter(Boolean).map((note) => element("p", "muted", note)));
  if (workload) showCharts(charts, card, workload, metric);
}

const cards = JSON.parse(document.getElementById("data").textContent);
const shown = [];
for (const card of cards) {
  card.chosen = {};
  card.workloads.sort((a, b) => a.label.localeCompare(b.label, "en", { numeric: true }));
}
cards.sort((a, b) => b.workloads.some(hasRegressed) - a.workloads.some(hasRegressed));

function showMore() {
  for (const card of cards.slice(shown.length, shown.length + CARDS_AT_ONCE)) {
    shown.push(document.getElementById("cards").appendChild(element("article", "panel card")));
    showCard(shown.at(-1), card);
  }
  const left = cards.length - shown.length;
  Object.assign(document.getElementById("more-cards"), { hidden: !left, textContent: `Show more (${left})`, onclick: showMore });
}

function redraw() {
  shown.forEach((node, index) => showCard(node, cards[index]));
  for (const soak of document.querySelectorAll(".soak")) {
    soak.querySelectorAll("figure").forEach((figure, index) => drawTimeline(figure, LINE_COLOURS[index]));
  }
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", redraw);
document.getElementById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : prefersDark.matches;
  dataset.theme = isDark ? "light" : "dark";
  redraw();
});
redraw();
if (cards.length) showMore();

// The page's plots. Each takes the numbers of a section or a problem, and gives plotly's traces and layout.
"use strict";

const TUNED = "#1f66c1";
const BASELINE = "#d9822b";
const OTHER = "#9aa5b3";
const INK = "#1c2430";
const GRID = "#eceff3";
const LONGEST_SHOWN = 10;
const CEILING = 4;

// plotly reads tags and entities in its labels, links included.
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shortened = (text) => text.replace(/^(.{18}).{2,}(.{15})$/u, "$1…$2");
// A knob's label ends in what tells it from the others: the last rewrite, the engines, the stage and the knob.
const ending = (text) => text.replace(/^.{2,}(.{38})$/u, "…$1");
const least = (values) => values.reduce((a, b) => Math.min(a, b));
const most = (values) => values.reduce((a, b) => Math.max(a, b));
const places = (values) => values.map((_, place) => place);
const micros = (time) => `${time.toFixed(time < 100 ? 2 : 0)} µs`;

function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log2(size || 1) / 10));
  return `${Number((size / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

const axis = (text, more) => ({ title: { text, standoff: 8 }, gridcolor: GRID, zeroline: false, automargin: true, ...more });

// plotly's own labels between powers of ten are bare digits, which read as the wrong numbers.
function logAxis(text, values) {
  const [low, high] = [Math.log10(least(values)), Math.log10(most(values))];
  const span = high - low;
  const pad = Math.max(0.06 * span, 0.02);
  const layout = axis(text, { type: "log", range: [low - pad, high + pad] });
  if (span < 0.3) return { ...layout, nticks: 6 };
  const digits = span > 3 ? [1] : span > 0.9 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  const tickvals = [];
  for (let power = Math.floor(low); power <= Math.ceil(high); power++) {
    for (const digit of digits) tickvals.push(Number(`${digit}e${power}`));
  }
  return { ...layout, tickvals, ticktext: tickvals.map((value) => value.toLocaleString("en")) };
}

// Rows are placed by number, so that two equal labels stay two rows.
const rowAxis = (labels, shorten = shortened) => ({
  tickvals: places(labels),
  ticktext: labels.map((label) => literal(shorten(label)) + " "),
  range: [Math.max(labels.length, 4) - 0.5, -0.5],
  automargin: true,
  showgrid: false,
  zeroline: false,
  fixedrange: true,
});

const points = (name, x, y, hovertext, marker) => ({ name, x, y, hovertext, marker, mode: "markers", hoverinfo: "text" });
const line = (name, x, y, style) => ({ name, x, y, line: style, mode: "lines", hoverinfo: "skip" });
const bars = (name, x, hovertext, color) => (
  { name, x, y: places(x), hovertext, marker: { color }, type: "bar", orientation: "h", hoverinfo: "text" }
);

// The slowest trials take a thousand times as long as the best, and would flatten all that matters.
const ceiling = (problem) => CEILING * Math.max(problem.baseline_us, problem.tuned_us);
const shownTimes = (problem) => problem.trials.time_us.map((time) => Math.min(time, ceiling(problem)));
const timeAxis = (problem) => logAxis("time (µs)", [...shownTimes(problem), problem.baseline_us, problem.tuned_us]);

function trialPoints(problem, x, y, beyond = "triangle-up") {
  const { trials } = problem;
  const texts = trials.candidate.map((candidate, at) => {
    const stages = literal(candidate).replaceAll(" | ", "<br>");
    return `${micros(trials.time_us[at])}, workspace ${bytes(trials.workspace_bytes[at])}<br>${stages}`;
  });
  const marker = {
    size: 6,
    opacity: 0.7,
    color: trials.engine.map((engine) => (engine === 0 ? TUNED : OTHER)),
    symbol: trials.time_us.map((time, at) => (time > ceiling(problem) ? beyond : "circle") + (trials.dropped[at] ? "-open" : "")),
  };
  return { ...points("trial", x, y, texts, marker), showlegend: false };
}

const winnerKey = () => points("winner's engine", [null], [null], "", { color: TUNED, size: 6 });

const PLOTS = {
  shares({ problems }) {
    const total = (at, field) => problems[at].count * problems[at][field];
    const shown = places(problems).sort((a, b) => total(b, "baseline_us") - total(a, "baseline_us")).slice(0, LONGEST_SHOWN);
    const trace = (name, field, color) => {
      const texts = shown.map((at) => `${literal(problems[at].name)}<br>${name}: ${problems[at].count} × ${micros(problems[at][field])}`);
      return { ...bars(name, shown.map((at) => total(at, field)), texts, color), customdata: shown };
    };
    return [
      [trace("baseline", "baseline_us", BASELINE), trace("tuned", "tuned_us", TUNED)],
      { xaxis: axis("time × count (µs)"), yaxis: rowAxis(shown.map((at) => problems[at].name)), bargap: 0.3 },
    ];
  },

  roofline({ problems, roofs, terabytes_per_s: bandwidth }) {
    const x = problems.map((problem) => problem.flops / problem.traffic_bytes);
    const rates = (field) => problems.map((problem) => problem.flops / problem[field] / 1e6);
    const [before, after] = [rates("baseline_us"), rates("tuned_us")];
    const ridges = roofs.map((roof) => roof.tflops / bandwidth);
    const [left, right] = [least([...x, ...ridges]) / 1.5, most([...x, ...ridges]) * 1.5];
    const dots = (name, y, marker) => {
      const texts = problems.map((problem, at) => `${literal(problem.name)}<br>${name}: ${y[at].toFixed(1)} TFLOP/s`);
      return { ...points(name, x, y, texts, marker), customdata: places(problems) };
    };
    const gains = line("", x.flatMap((each) => [each, each, null]), places(x).flatMap((at) => [before[at], after[at], null]), { color: OTHER, width: 1 });
    const roofLines = roofs.map(({ name, tflops }, at) => line(
      `${name}: ${tflops.toFixed(0)} TFLOP/s, ${bandwidth.toFixed(1)} TB/s`,
      [left / 10, ridges[at], right * 10],
      [(left / 10) * bandwidth, tflops, tflops],
      { color: INK, width: 1.5, dash: at ? "dot" : "solid" },
    ));
    return [
      [
        { ...gains, showlegend: false },
        dots("baseline", before, { color: BASELINE, size: 8, symbol: "circle-open" }),
        dots("tuned", after, { color: TUNED, size: 7 }),
        ...roofLines,
      ],
      {
        xaxis: logAxis("FLOPs per byte of memory traffic", [left, right]),
        yaxis: logAxis("TFLOP/s", [...before, ...after, ...roofs.map((roof) => roof.tflops)]),
      },
    ];
  },

  progress(problem) {
    const times = shownTimes(problem);
    const x = places(times).map((at) => at + 1);
    let best = Infinity;
    const bests = problem.trials.time_us.map((time) => (best = Math.min(best, time)));
    return [
      [
        trialPoints(problem, x, times),
        line("best so far", x, bests, { color: INK, width: 2, shape: "hv" }),
        line("baseline", [0, x.length + 1], [problem.baseline_us, problem.baseline_us], { color: BASELINE, width: 1.5, dash: "dash" }),
        winnerKey(),
      ],
      { xaxis: axis("timed trials"), yaxis: timeAxis(problem) },
    ];
  },

  workspace(problem) {
    const [times, sizes] = [shownTimes(problem), problem.trials.workspace_bytes];
    // The axis is logarithmic, with a place of its own for no workspace at all.
    const powers = [...sizes, problem.baseline_workspace_bytes, problem.tuned_workspace_bytes].filter(Boolean).map(Math.log2);
    const [low, high] = powers.length ? [Math.floor(least(powers)), Math.ceil(most(powers))] : [1, 0];
    const step = Math.max(1, Math.ceil((high - low) / 5));
    const at = (size) => (size ? Math.log2(size) : low - step);
    const ticks = [0];
    for (let power = low; power <= high; power += step) ticks.push(2 ** power);
    const order = places(sizes).sort((a, b) => sizes[a] - sizes[b] || times[a] - times[b]);
    let best = Infinity;
    const bests = order.map((trial) => (best = Math.min(best, problem.trials.time_us[trial])));
    const mark = (name, size, time, color, symbol) => points(
      name, [at(size)], [time], `${name}: ${micros(time)}, workspace ${bytes(size)}`, { color, symbol, size: 12, line: { color: "#fff", width: 1 } },
    );
    return [
      [
        trialPoints(problem, sizes.map(at), times),
        line("best within", order.map((trial) => at(sizes[trial])), bests, { color: INK, width: 1.5, shape: "hv" }),
        mark("baseline", problem.baseline_workspace_bytes, problem.baseline_us, BASELINE, "diamond"),
        mark("winner", problem.tuned_workspace_bytes, problem.tuned_us, TUNED, "star"),
      ],
      { xaxis: axis("workspace", { tickvals: ticks.map(at), ticktext: ticks.map(bytes) }), yaxis: timeAxis(problem) },
    ];
  },

  engines(problem) {
    const rows = problem.trials.engine.map((row) => (row < 0 ? null : row));
    const yaxis = rowAxis(problem.engines);
    const baseline = line("baseline", [problem.baseline_us, problem.baseline_us], yaxis.range, { color: BASELINE, width: 1.5, dash: "dash" });
    const trials = trialPoints(problem, shownTimes(problem), rows, "triangle-right");
    return [[trials, baseline, winnerKey()], { xaxis: timeAxis(problem), yaxis }];
  },

  knobs({ knobs, engines }) {
    if (!knobs.length) return "No two timed trials of the fastest engines differ in just one knob.";
    const labels = knobs.map((knob) => `${engines[knob.engine]} ${knob.name}`);
    const texts = knobs.map((knob, at) => `${literal(labels[at])}<br>${knob.ratio.toFixed(2)}×, the median of ${knob.comparisons}`);
    const trace = bars("", knobs.map((knob) => knob.ratio - 1), texts, knobs.map((knob) => (knob.engine ? OTHER : TUNED)));
    const text = knobs.map((knob) => `${knob.ratio.toFixed(2)}×`);
    const longest = most(knobs.map((knob) => knob.ratio));
    return [
      [{ ...trace, base: 1, text, textposition: "outside", cliponaxis: false }],
      { xaxis: axis("slowest / fastest", { ticksuffix: "×", range: [1, 1.01 + (longest - 1) * 1.15] }), yaxis: rowAxis(labels, ending), showlegend: false, bargap: 0.35 },
    ];
  },
};

function draw(element, numbers) {
  if (element.layout) return Plotly.Plots.resize(element);
  const plot = PLOTS[element.dataset.plot](numbers);
  if (typeof plot === "string") {
    element.classList.add("empty");
    element.textContent = plot;
    return;
  }
  const [traces, layout] = plot;
  const shared = {
    font: { family: "system-ui, sans-serif", size: 12, color: INK },
    margin: { l: 50, r: 12, t: 30, b: 40 },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { bgcolor: "#fff", bordercolor: OTHER, font: { color: INK }, align: "left" },
  };
  Plotly.newPlot(element, traces, { ...shared, ...layout }, { responsive: true, displayModeBar: false });
}

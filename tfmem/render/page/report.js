"use strict";
// Draws each device's timeline, flame graph, layer tree and tensor table.
// Names go in as text, never as HTML.

const [MIB, GIB] = [2 ** 20, 2 ** 30];
const [SIZE, SLACK, COUNT, CATEGORY, OP, SHAPE, LAYER, STACK] = [0, 1, 2, 3, 4, 5, 6, 7];
const ROWS_AT_A_TIME = 15;
const byName = new Intl.Collator("en", { numeric: true }).compare;

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function mib(bytes) {
  if (bytes > 0 && bytes < MIB / 10) return "<0.1 MiB";
  const digits = bytes > 0 && bytes < 10 * MIB ? 1 : 0;
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return `${(bytes / MIB).toLocaleString("en", options)} MiB`;
}

// As a size is written in the report's sentences.
function size(bytes) {
  return bytes < GIB ? mib(bytes) : `${(bytes / GIB).toLocaleString("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 })} GiB`;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function totals({ events, live }) {
  return events.map((_, index) => Object.values(live).reduce((sum, sizes) => sum + sizes[index], 0));
}

// The events from the foot of the peak's rise to that of its fall.
function aroundThePeak(timeline) {
  const [{ events, peak_event: at }, sums] = [timeline, totals(timeline)];
  const top = events.indexOf(at);
  const foot = (step) => {
    const side = step < 0 ? sums.slice(0, top + 1) : sums.slice(top);
    const level = sums[top] - 0.7 * (sums[top] - Math.min(...side));
    let index = top;
    while (sums[index] > level && index + step in sums) index += step;
    return events[index];
  };
  const [from, to] = [foot(-1), foot(1)];
  return [from - (to - from) / 5, to + (to - from) / 5];
}

// The peak from the bottom of the chart up, in parts that have one category and one origin.
function partsOfThePeak({ tensors, stacks }, categories) {
  return categories.flatMap((category) => {
    const parts = new Map();
    for (const tensor of tensors.filter((each) => each[CATEGORY] === category)) {
      const line = stacks[tensor[STACK]].at(-1)?.match(/\((.*)\)$/)[1];
      const layer = tensor[LAYER].split("/").at(-1).replace(/[_ .]*\d+$/, "");
      const name = [line ?? layer, tensor[SHAPE] === "unknown" ? "" : tensor[SHAPE]].join(" ").trim();
      parts.set(name, (parts.get(name) ?? 0) + tensor[SIZE]);
    }
    return [...parts].sort((a, b) => b[1] - a[1]);
  });
}

// XLA takes one buffer for a whole step. This opens the event at the peak out into what happens inside.
function withXlaOpened(data) {
  const { events, live, pool, peak_event: at, inside_xla: inside } = data.timeline;
  if (!inside) return { ...data, around: aroundThePeak(data.timeline) };
  const [index, fullest] = [events.indexOf(at), inside.events.indexOf(inside.peak_event)];
  const width = Math.max(events.at(-1) / 2, 100);
  const place = (event) => at + (event / inside.events.at(-1)) * width;
  const shift = (event) => (event > at ? event + width : event);
  const opened = (sizes, made) => [...sizes.slice(0, index), ...made, ...sizes.slice(index + 1)];
  const timeline = { live: {}, peak_event: place(inside.peak_event) };
  timeline.events = opened(events.map(shift), inside.events.map(place));
  timeline.pool = pool && opened(pool, inside.events.map(() => pool[index]));
  for (const category of Object.keys({ ...live, ...inside.live })) {
    const outer = live[category] ?? events.map(() => 0);
    const inner = inside.live[category] ?? inside.events.map(() => 0);
    timeline.live[category] = opened(outer, inner.map((size) => size + outer[index] - inner[fullest]));
  }
  const phases = [...data.phases.map(([name, event]) => [name, shift(event)]), ["inside the XLA step", at], ["", at + width]];
  return { ...data, timeline, phases: phases.sort((a, b) => a[1] - b[1]), around: [at, at + width] };
}

function makeZoomable(section, chart, { timeline, around, peak, limit }, dragged) {
  const [canvas, last] = [chart.canvas, timeline.events.at(-1)];
  function show(from, to, zoomed = false) {
    Object.assign(chart.options.scales.x, { min: Math.max(from, 0), max: Math.min(Math.max(to, from + 4), last) });
    canvas.dataset.zoomed = from > 0 || to < last || zoomed ? "yes" : "";
    chart.options.scales.y.max = canvas.dataset.zoomed ? 1.1 * Math.max(peak, limit?.bytes ?? 0) : undefined;
    chart.update();
  }
  canvas.addEventListener("pointerdown", ({ offsetX, offsetY, pointerId, pointerType }) => {
    if (pointerType === "touch" || offsetY > chart.chartArea.bottom) return; // a swipe scrolls, and below is the legend
    dragged.splice(0, 2, offsetX, offsetX);
    canvas.setPointerCapture(pointerId);
  });
  canvas.addEventListener("pointermove", ({ offsetX }) => {
    if (!dragged.length) return;
    dragged[1] = offsetX;
    chart.draw();
  });
  canvas.addEventListener("lostpointercapture", () => {
    const [from, to] = dragged.splice(0).sort((a, b) => a - b);
    if (to - from > 4) show(chart.scales.x.getValueForPixel(from), chart.scales.x.getValueForPixel(to));
  });
  section.querySelector(".at-peak").addEventListener("click", () => show(...around, true));
  section.querySelector(".whole").addEventListener("click", () => show(0, last));
}

function label(ctx, text, left, top, ink, { left: least, right: most }) {
  const width = Math.min(ctx.measureText(text).width, most - least - 8);
  const start = Math.max(Math.min(left, most - width - 4), least + 4);
  ctx.fillStyle = colour("paper");
  ctx.globalAlpha = 0.85;
  ctx.fillRect(start - 3, top - 12, width + 6, 16);
  ctx.globalAlpha = 1;
  ctx.fillStyle = colour(ink);
  ctx.fillText(text, start, top, width);
}

function limitMarks({ timeline, limit, failing }) {
  const sums = totals(timeline);
  const over = timeline.events.filter((_, index) => sums[index] > limit.bytes);
  return {
    id: "limit",
    afterDatasetsDraw({ ctx, chartArea, scales: { x, y } }) {
      const top = y.getPixelForValue(limit.bytes);
      ctx.save();
      ctx.font = "bold 12px system-ui, sans-serif";
      ctx.strokeStyle = ctx.fillStyle = colour("alarm");
      const [from, to] = (over.length ? [over[0], over.at(-1)] : [timeline.peak_event, timeline.peak_event]).map((each) => x.getPixelForValue(each));
      const [start, end] = [Math.max(from - 1, chartArea.left), Math.min(to + 1, chartArea.right)];
      if (failing && start < end) {
        ctx.fillRect(start, chartArea.bottom + 2, end - start, 4);
        label(ctx, failing, start, chartArea.bottom + 20, "alarm", { left: 0, right: chartArea.right });
      }
      ctx.lineWidth = 2;
      ctx.setLineDash([6, 4]);
      ctx.beginPath();
      ctx.moveTo(chartArea.left, top);
      ctx.lineTo(chartArea.right, top);
      ctx.stroke();
      label(ctx, limit.label, chartArea.left, top + 17, "alarm", chartArea);
      ctx.restore();
    },
  };
}

// Once it is zoomed, the peak is divided into its parts, and those that have room are named.
function partMarks({ timeline }, parts) {
  return {
    id: "parts",
    afterDatasetsDraw({ ctx, chartArea, scales: { x, y } }) {
      const left = x.getPixelForValue(timeline.peak_event);
      if (!ctx.canvas.dataset.zoomed || left < chartArea.left || left > chartArea.right) return;
      ctx.save();
      ctx.font = "12px system-ui, sans-serif";
      let below = 0;
      for (const [name, bytes] of parts) {
        const [bottom, top] = [y.getPixelForValue(below), y.getPixelForValue((below += bytes))];
        if (bottom - top < 15) continue;
        ctx.strokeStyle = colour("ink");
        ctx.strokeRect(left - 3, top, 6, bottom - top);
        label(ctx, `${name} \u00b7 ${size(bytes)}`, left + 10, (top + bottom) / 2 + 4, "ink", chartArea);
      }
      ctx.restore();
    },
  };
}

function timelineMarks({ timeline, phases, peak: whole }, dragged) {
  const peak = Math.max(...totals(timeline));
  const name = peak < 0.99 * whole ? "highest traced" : "peak";
  return {
    id: "marks",
    afterDatasetsDraw({ ctx, chartArea, scales: { x, y } }) {
      ctx.save();
      ctx.font = "12px system-ui, sans-serif";
      ctx.fillStyle = colour("soft");
      ctx.strokeStyle = colour("line");
      const within = (pixel) => Math.min(Math.max(pixel, chartArea.left), chartArea.right);
      const starts = phases.map(([, event]) => within(x.getPixelForValue(event)));
      if (dragged.length) {
        ctx.globalAlpha = 0.25;
        ctx.fillRect(dragged[0], chartArea.top, within(dragged[1]) - dragged[0], chartArea.height);
        ctx.globalAlpha = 1;
      }
      phases.forEach(([name], index) => {
        const room = (starts[index + 1] ?? chartArea.right) - starts[index];
        ctx.strokeRect(starts[index], chartArea.top - 16, 0, chartArea.height + 16);
        if (room > ctx.measureText(name).width + 6) ctx.fillText(name, starts[index] + 4, chartArea.top - 5);
      });
      const [left, top] = [x.getPixelForValue(timeline.peak_event), y.getPixelForValue(peak)];
      if (left !== within(left)) return ctx.restore();
      const onLeft = left > chartArea.left + chartArea.width / 2;
      ctx.fillStyle = colour("ink");
      ctx.beginPath();
      ctx.arc(left, top, 4, 0, 2 * Math.PI);
      ctx.fill();
      ctx.font = "bold 12px system-ui, sans-serif";
      ctx.textAlign = onLeft ? "right" : "left";
      ctx.fillText(`${name} ${size(peak)}`, left + (onLeft ? -8 : 8), Math.max(top - 4, chartArea.top + 12));
      ctx.restore();
    },
  };
}

function drawTimeline(section, data, categories) {
  const { events, live, pool } = data.timeline;
  const dragged = []; // the pixels between which the pointer is being dragged
  const points = (sizes) => sizes.map((size, index) => ({ x: events[index], y: size }));
  const datasets = categories.filter((category) => live[category]).map((category, index) => ({
    label: category,
    data: points(live[category]),
    backgroundColor: colour(category),
    borderWidth: 0,
    fill: index ? "-1" : "origin",
    stack: "live",
  }));
  if (pool) {
    // A greedy pool would flatten everything else, so it starts hidden with its size in view.
    const largest = Math.max(...pool);
    const offScale = largest > 4 * data.peak;
    datasets.push({
      label: offScale ? `pool (${mib(largest)}, click to show)` : "pool",
      data: points(pool),
      borderColor: colour("soft"),
      backgroundColor: "transparent",
      borderDash: [5, 4],
      borderWidth: 1.5,
      stepped: true,
      hidden: offScale,
      stack: "pool",
    });
  }
  Chart.defaults.color = colour("soft");
  const [canvas, parts] = [section.querySelector("canvas"), partsOfThePeak(data, categories)];
  const largest = parts.toSorted((a, b) => b[1] - a[1]).slice(0, 3).map(([name, bytes]) => `${name} ${size(bytes)}`);
  const said = [`Live memory peaks at ${size(Math.max(...totals(data.timeline)))}`, data.limit?.label, data.failing && `It ${data.failing}`];
  canvas.ariaLabel = `${said.filter(Boolean).join(". ")}. Its largest parts are ${largest.join("; ")}.`;
  const chart = new Chart(canvas, {
    type: "line",
    data: { datasets },
    plugins: [timelineMarks(data, dragged), partMarks(data, parts), ...(data.limit ? [limitMarks(data)] : [])],
    options: {
      animation: false,
      events: ["mousemove", "mouseout", "click"], // and no touches, which are for scrolling
      maintainAspectRatio: false,
      layout: { padding: { top: 18 } },
      interaction: { mode: "index", intersect: false },
      elements: { point: { radius: 0 } },
      scales: {
        x: {
          type: "linear",
          min: 0,
          max: events.at(-1),
          grid: { display: false },
          ticks: { display: false },
          title: { display: true, text: "allocations and frees, in order", padding: { top: data.failing ? 20 : 4 } },
        },
        y: {
          stacked: true,
          beginAtZero: true,
          grace: "5%",
          suggestedMax: data.limit?.bytes,
          grid: { color: colour("line") },
          ticks: { callback: data.peak < 4 * GIB ? mib : (bytes) => `${bytes / GIB} GiB`, stepSize: 2 ** Math.floor(Math.log2(data.peak / 4)), maxTicksLimit: 17, includeBounds: false },
        },
      },
      plugins: {
        legend: { position: "bottom", labels: { boxWidth: 12 } },
        tooltip: {
          filter: (item) => item.parsed.y > 0,
          callbacks: { title: () => "", label: (item) => `${item.dataset.label}: ${size(item.parsed.y)}` },
        },
      },
    },
  });
  makeZoomable(section, chart, data, dragged);
}

function treeOf(tensors, pathOf) {
  const newNode = () => ({ total: 0, sizes: {}, children: new Map() });
  const root = newNode();
  for (const tensor of tensors) {
    let node = root;
    for (const name of pathOf(tensor)) {
      if (!node.children.has(name)) node.children.set(name, newNode());
      node = node.children.get(name);
      node.total += tensor[SIZE];
      node.sizes[tensor[CATEGORY]] = (node.sizes[tensor[CATEGORY]] ?? 0) + tensor[SIZE];
    }
  }
  return root;
}

function drawFlames(section, { tensors, stacks, peak, limit }) {
  const [flame, buttons] = [section.querySelector(".flame"), section.querySelectorAll(".flame-by")];
  const paths = {
    layer: (tensor) => tensor[LAYER].split("/"),
    stack: (tensor) => (stacks[tensor[STACK]].length ? stacks[tensor[STACK]] : ["(no line of yours)"]),
  };

  function bar(name, node, onClick) {
    const [[category]] = Object.entries(node.sizes).sort((a, b) => b[1] - a[1]);
    const button = element("button", category, `${name} \u00b7 ${size(node.total)}`);
    button.title = [name, ...Object.entries(node.sizes).map(([each, bytes]) => `${each}: ${mib(bytes)}`)].join("\n");
    button.addEventListener("click", onClick);
    return button;
  }

  function branch(trail, least) {
    const [name, node] = trail.at(-1);
    const children = [...node.children].filter(([, child]) => child.total >= least).sort((a, b) => b[1].total - a[1].total);
    const below = children.map((child) => {
      const drawn = branch([...trail, child], least);
      drawn.style.width = `${(child[1].total / node.total) * 100}%`;
      return drawn;
    });
    return element("div", "", bar(name, node, () => show(trail)), element("div", "below", ...below));
  }

  function show(trail) {
    const above = trail.slice(0, -1).map(([name, node], depth) => bar(name, node, () => show(trail.slice(0, depth + 1))));
    const hadFocus = flame.contains(document.activeElement);
    flame.replaceChildren(...above, branch(trail, trail.at(-1)[1].total / 300));
    if (hadFocus) flame.querySelectorAll("button")[above.length].focus();
    if (limit && limit.bytes < peak && !above.length) {
      const line = element("div", limit.bytes > peak / 2 ? "limit late" : "limit", element("span", "", limit.label));
      flame.appendChild(line).style.left = `${(limit.bytes / peak) * 100}%`;
    }
  }

  for (const button of buttons) {
    button.addEventListener("click", () => {
      buttons.forEach((each) => (each.ariaPressed = each === button));
      if (peak) show([...treeOf(tensors, (tensor) => ["the peak", ...paths[button.value](tensor), tensor[OP].split("/").at(-1)]).children]);
    });
  }
  buttons[1].hidden = !stacks.some((stack) => stack.length);
  buttons[0].click();
}

function drawLayers(parent, node, depth, peak, categories) {
  const children = [...node.children].sort(([a], [b]) => byName(a, b));
  const numbered = children.filter(([name]) => /\d$/.test(name)).length > children.length / 2;
  if (!numbered) children.sort(([, a], [, b]) => b.total - a.total);
  for (const [name, child] of children) {
    const present = categories.filter((category) => child.sizes[category]);
    const bar = element("span", "bar");
    for (const category of present) {
      bar.appendChild(element("i", category)).style.width = `${(child.sizes[category] / peak) * 100}%`;
    }
    const cells = [element("span", "name", name), element("span", "size", mib(child.total)), bar];
    const row = element(child.children.size ? "summary" : "div", "row", ...cells);
    row.style.setProperty("--depth", depth);
    row.title = present.map((category) => `${category}: ${mib(child.sizes[category])}`).join("\n");
    if (!child.children.size) {
      parent.append(row);
      continue;
    }
    const branch = parent.appendChild(element("details", "", row));
    const fill = () => branch.children.length > 1 || drawLayers(branch, child, depth + 1, peak, categories);
    branch.addEventListener("toggle", fill);
    branch.open = child.total > peak / 2 || children.length === 1;
    if (branch.open) fill();
  }
}

function drawTensors(section, tensors) {
  const [body, search, more] = [".tensors tbody", "input", ".more"].map((s) => section.querySelector(s));
  const headers = [...section.querySelectorAll(".tensors th")];
  let [column, descending, limit] = [SIZE, true, ROWS_AT_A_TIME];

  function draw() {
    const words = search.value.toLowerCase().split(/\s+/);
    const matches = (text) => words.every((word) => text.includes(word));
    const order = column <= COUNT ? (a, b) => a - b : byName;
    const rows = tensors
      .filter((tensor) => matches(tensor.slice(CATEGORY, STACK).join(" ").toLowerCase()))
      .sort((a, b) => order(a[column], b[column]) * (descending ? -1 : 1));
    body.replaceChildren(
      ...rows.slice(0, limit).map((tensor) => {
        const key = [element("span", `key ${tensor[CATEGORY]}`), tensor[CATEGORY]];
        const cells = [[mib(tensor[SIZE])], [mib(tensor[SLACK])], [tensor[COUNT]], key, [tensor[OP]], [tensor[SHAPE]]];
        return element("tr", "", ...cells.map((parts) => element("td", "", ...parts)));
      }),
    );
    headers.forEach((header, index) => {
      header.ariaSort = index !== column ? null : descending ? "descending" : "ascending";
    });
    const total = rows.reduce((sum, tensor) => sum + tensor[SIZE], 0);
    const count = `${Math.min(limit, rows.length)} of ${rows.length.toLocaleString("en")}`;
    section.querySelector(".shown").textContent = `${count} rows, which come to ${mib(total)} in all.`;
    more.hidden = limit >= rows.length;
  }

  headers.forEach((header, index) => {
    header.addEventListener("click", () => {
      [column, descending] = [index, index === column ? !descending : index <= COUNT];
      draw();
    });
  });
  search.addEventListener("input", draw);
  more.addEventListener("click", () => {
    limit *= 4;
    draw();
  });
  draw();
}

for (const section of document.querySelectorAll(".device")) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const categories = section.dataset.categories.split(" ");
  if (data.timeline) drawTimeline(section, withXlaOpened(data), categories);
  drawFlames(section, data);
  const layers = treeOf(data.tensors, (tensor) => tensor[LAYER].split("/"));
  drawLayers(section.querySelector(".tree"), layers, 0, data.peak, categories);
  drawTensors(section, data.tensors);
}

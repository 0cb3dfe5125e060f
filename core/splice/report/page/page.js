
// The page is a tree of items: the model, its partitions and transfers, their nodes, and a node's bodies. A long list
// is cut into ranges, so that no group has many children and only what is open is drawn.
const MOST_CHILDREN = 40, MOST_LISTED = 100, OPEN_AT_START = 60, PAD = 14, WIDTH = 236;
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7b61c4"], GREY = "#7a8594";
const model = JSON.parse(document.getElementById("data").textContent);
const $ = id => document.getElementById(id);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const milliseconds = seconds => `${Number((seconds * 1e3).toPrecision(3))} ms`;
const providers = new Map(), nodes = [], totals = { partition: 0, transfer: 0 };
let selected = null, zoom = 1;

function html(parent, tag, text, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text ?? "" }, properties));
}

function svg(parent, tag, attributes = {}, text = "") {
  const element = parent.appendChild(document.createElementNS($("graph").namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// What was measured of a step, as a list of one line or none.
function costLines(step) {
  if (step.seconds === undefined) return [];
  const power = Math.min(Math.floor(Math.log2(step.bytes || 1) / 10), 3);
  const size = `${Number((step.bytes / 1024 ** power).toPrecision(4))} ${["bytes", "KiB", "MiB", "GiB"][power]}`;
  return [step.bytes === undefined ? milliseconds(step.seconds) : `${size} in ${milliseconds(step.seconds)}`];
}

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) groups.get(key(item))?.push(item) ?? groups.set(key(item), [item]);
  return [...groups].sort((a, b) => b[1].length - a[1].length);
}

// Building the tree

function group(properties, children, noun) {
  if (children.length > MOST_CHILDREN) {
    let size = MOST_CHILDREN;
    while (children.length > size * MOST_CHILDREN) size *= MOST_CHILDREN;
    size = Math.ceil(children.length / Math.ceil(children.length / size));
    const ranges = [];
    for (let first = 0; first < children.length; first += size) {
      const part = children.slice(first, first + size), base = properties.first ?? 0;
      const title = `${noun} ${base + first + 1}\u2013${base + first + part.length}`;
      ranges.push(group({ title, colour: properties.colour, first: base + first }, part, noun));
    }
    children = ranges;
  }
  const inside = children.flatMap(child => child.inside ?? []);
  const item = { ...properties, colour: properties.colour ?? GREY, children, inside };
  children.forEach((child, position) => Object.assign(child, { parent: item, position }));
  const kinds = grouped(inside, node => (item.colour === GREY ? node.provider.name : node.op));
  const declined = inside.filter(node => node.declined.length);
  const reasons = grouped(declined.flatMap(node => node.declined), ([by, reason]) => `${by}: ${reason}`);
  item.lines = [
    count(inside.length, "node") + commonScope(inside),
    kinds.slice(0, 4).map(([kind, each]) => `${each.length} ${kind}`).join(", "),
  ];
  if (reasons.length) item.reason = reasons[0][0] + (reasons.length > 1 ? `, and ${reasons.length - 1} more` : "");
  return item;
}

function commonScope(inside) {
  const scopes = grouped(inside, node => node.name.split("/").slice(0, -1).slice(0, 3).join("/"));
  const [scope, within] = scopes[0] ?? [];
  return scope && within.length > inside.length / 2 ? `${within.length < inside.length ? ", most" : ""} in ${scope}` : "";
}

function tensorsItem(title, names, plan) {
  const lines = [names.length === 1 ? plan.types[names[0]] ?? "" : names.join(", ")];
  return { title: names.length === 1 ? `${title} ${names[0]}` : `${names.length} ${title.toLowerCase()}s`, lines,
           colour: GREY, round: true, types: plan.types, reads: [], writes: [] };
}

function planItem(title, plan) {
  const makers = new Map(), steps = [];
  const link = (item, reads, writes, device) => {
    item.reads = reads.map(name => {
      const copies = makers.get(name), maker = copies?.get(device) ?? copies?.values().next().value;
      maker?.writes.find(each => each.name === name).readers.push(item);
      return { name, maker };
    });
    item.writes = writes.map(name => ({ name, readers: [] }));
    for (const name of writes) makers.set(name, (makers.get(name) ?? new Map()).set(device, item));
    return item;
  };
  if (plan.inputs.length) steps.push(link(tensorsItem("Input", plan.inputs, plan), [], plan.inputs, "cpu"));
  let number = 0;
  for (const step of plan.steps) {
    if ("tensor" in step) {
      totals.transfer++;
      const item = { title: `Transfer ${step.source} \u2192 ${step.target}`, colour: GREY, round: true, dashed: true,
                     lines: [`${step.tensor} ${plan.types[step.tensor] ?? ""}`, ...costLines(step)], types: plan.types };
      const fed = link(item, [step.tensor], [], step.source);
      fed.writes = [{ name: step.tensor, readers: [] }];
      makers.get(step.tensor)?.set(step.target, fed);
      steps.push(fed);
      continue;
    }
    const name = `${step.provider} on ${step.device}${step.precision ? ` in ${step.precision}` : ""}`;
    if (!providers.has(name)) {
      providers.set(name, { name, colour: COLOURS[model.providers.indexOf(step.provider) % COLOURS.length], nodes: 0, partitions: 0 });
    }
    const provider = providers.get(name);
    const children = step.nodes.map(node => {
      const bodies = Object.entries(node.bodies ?? {}).map(([attribute, body]) => planItem(attribute, body));
      const item = bodies.length ? group({}, bodies, "Bodies") : { inside: [] };
      Object.assign(item, { title: node.op_type, op: node.op_type, name: node.name, note: node.note, provider,
                            colour: provider.colour, lines: [node.name], types: plan.types, declined: node.declined });
      item.inside.push(item);
      item.reason = node.declined.map(([by, reason]) => `${by}: ${reason}`).join("; ");
      nodes.push(item);
      return link(item, node.reads, node.writes, step.device);
    });
    provider.nodes += children.length, provider.partitions++, totals.partition++;
    const partition = group({ title: `${++number}. ${name}`, colour: provider.colour }, children, "Nodes");
    partition.lines.push(...costLines(step));
    steps.push(partition);
  }
  steps.push(link(tensorsItem("Output", plan.outputs, plan), plan.outputs, [], "cpu"));
  return group({ title }, steps, "Steps");
}

function chain(item) {
  return item ? [...chain(item.parent), item] : [];
}

// An edge is drawn in the innermost group that holds both of its ends.
function gatherEdges(item) {
  for (const { maker } of item.reads ?? []) {
    const from = chain(maker), to = chain(item), depth = from.findIndex((each, i) => each !== to[i]);
    if (depth > 0 && to[depth]) {
      const edge = [from[depth].position, to[depth].position];
      (from[depth - 1].edges ??= new Map()).set(edge.join(), edge);
    }
  }
  item.children?.forEach(gatherEdges);
}

// Drawing

function measure(item) {
  item.head = 26 + 15 * (item.lines.length + Boolean(item.reason));
  Object.assign(item, { w: item.name && !item.reason ? WIDTH - 50 : WIDTH + 30 * Boolean(item.reason), h: item.head });
  if (item.open) {
    item.children.forEach(measure);
    item.pairs = [...(item.edges?.values() ?? [])];
    item.drawing = layered(item.children, item.pairs);
    if (!item.parent) item.head = 0;
    Object.assign(item, { w: Math.max(item.w, item.drawing.w + 2 * PAD), h: item.head + item.drawing.h + 2 * PAD });
  }
}

function fitted(text, width, size, keepEnd) {
  const most = Math.floor((width - 20) / size);
  return text.length <= most ? text : keepEnd ? `\u2026${text.slice(1 - most)}` : `${text.slice(0, most - 1)}\u2026`;
}

function draw(item, parent) {
  const g = svg(parent, "g", { transform: `translate(${item.x ?? 0} ${item.y ?? 0})` });
  if (item.parent) {
    const button = (item.element = svg(g, "g", { role: "button", tabindex: 0, class: item === selected ? "selected" : "" }));
    const fill = `color-mix(in srgb, ${item.colour} ${item.round ? 0 : item.open ? 6 : 18}%, white)`;
    const outline = { stroke: item.colour, "stroke-dasharray": item.dashed ? "5 3" : "none", rx: item.round ? 18 : 6 };
    svg(button, "rect", { width: item.w, height: item.h, style: `fill: ${fill}`, ...outline });
    svg(button, "title", {}, [item.title, ...item.lines, item.reason].filter(Boolean).join("\n"));
    const mark = item.children ? (item.open ? "\u25be " : "\u25b8 ") : "";
    const x = 12 + (item.open ? Math.max(item.w - WIDTH - 60, 0) / 2 : 0); // The middle of a wide group is what shows.
    svg(button, "text", { x, y: 18, class: "name" }, fitted(mark + item.title, item.w, 7.6));
    item.lines.forEach((line, i) => svg(button, "text", { x, y: 33 + 15 * i }, fitted(line, item.w - x + 12, 6.1, item.name)));
    if (item.reason) svg(button, "text", { x, y: item.head - 8, class: "reason" }, fitted(item.reason, item.w - x + 12, 6.1));
    button.onclick = () => press(item);
    button.onkeydown = event => event.key === "Enter" && press(item);
  }
  if (item.open) {
    const inner = svg(g, "g", { transform: `translate(${(item.w - item.drawing.w) / 2} ${item.head + PAD})` });
    item.drawing.paths.forEach((d, i) => {
      const near = item.pairs[i].some(position => item.children[position] === selected);
      svg(inner, "path", { d, class: near ? "edge near" : "edge" });
    });
    for (const child of item.children) draw(child, inner);
  }
}

function redraw() {
  const graph = $("graph");
  graph.replaceChildren();
  const arrow = { id: "arrow", markerWidth: 8, markerHeight: 8, refX: 7, refY: 4, orient: "auto", markerUnits: "userSpaceOnUse" };
  svg(svg(graph, "marker", arrow), "path", { d: "M0 0L8 4L0 8z", fill: GREY });
  measure(root);
  draw(root, graph);
  graph.setAttribute("viewBox", `0 0 ${root.w} ${root.h}`);
  setZoom(zoom);
}

function setZoom(factor) {
  const canvas = $("canvas"), grown = (factor = Math.min(Math.max(factor, 0.05), 3)) / zoom;
  const [x, y] = [canvas.scrollLeft + canvas.clientWidth / 2, canvas.scrollTop + canvas.clientHeight / 2];
  zoom = factor;
  Object.assign($("graph").style, { width: `${root.w * zoom}px`, height: `${root.h * zoom}px` });
  if (grown !== 1) canvas.scrollTo(x * grown - canvas.clientWidth / 2, y * grown - canvas.clientHeight / 2);
}

// What is pressed keeps its place on the screen.
function press(item) {
  const place = () => item.element.firstChild.getBoundingClientRect(), before = place();
  if (item.children) item.open = !item.open;
  if (item.reads) select(item);
  redraw();
  const after = place();
  $("canvas").scrollBy(after.left + after.width / 2 - before.left - before.width / 2, after.top - before.top);
  item.element.focus({ preventScroll: true });
}

function reveal(item) {
  for (const each of chain(item.parent)) each.open = true;
  select(item);
  redraw();
  item.element.firstChild.scrollIntoView({ block: "center", inline: "center" });
}

// The panels

function linkTo(parent, item, text) {
  html(parent, "button", text ?? (item.name ? `${item.name} (${item.op})` : item.title), { className: "link", onclick: () => reveal(item) });
}

function listOf(parent, items) {
  for (const item of items.slice(0, MOST_LISTED)) linkTo(parent, item);
  if (items.length > MOST_LISTED) html(parent, "p", `and ${items.length - MOST_LISTED} more`, { className: "quiet" });
}

function select(item) {
  const panel = Object.assign($("details"), { hidden: !(selected = item) });
  panel.replaceChildren();
  if (!item) return;
  html(panel, "h2", item.name ? `${item.op} ${item.name}` : item.title);
  if (item.provider) html(panel, "p", `Runs with ${item.provider.name}${item.note ? ` (${item.note})` : ""}.`);
  for (const [by, reason] of item.declined ?? []) html(panel, "p", `${by} declined it: ${reason}`);
  const columns = html(panel, "div", "", { className: "columns" });
  for (const [heading, tensors] of [["Reads", item.reads], ["Gives", item.writes]]) {
    const column = html(columns, "div");
    if (tensors.length) html(column, "b", heading);
    for (const { name, maker, readers } of tensors) {
      html(column, "div", `${name}  ${item.types[name] ?? ""}`);
      if (maker) linkTo(column, maker, `\u2190 ${maker.name ?? maker.title}`);
      for (const reader of readers?.slice(0, MOST_LISTED) ?? []) linkTo(column, reader, `\u2192 ${reader.name ?? reader.title}`);
    }
  }
}

function fillSidebar() {
  document.title = `${($("title").textContent = model.title || "Model")} \u00b7 Splice`;
  $("totals").textContent = [count(nodes.length, "node"), ...Object.entries(totals).map(([noun, n]) => count(n, noun))].join(", ");
  for (const provider of [...providers.values()].sort((a, b) => b.nodes - a.nodes)) {
    Object.assign(html($("shares"), "span").style, { flex: provider.nodes, background: provider.colour });
    const row = html($("providers"), "div");
    html(row, "span", "", { className: "swatch" }).style.background = provider.colour;
    html(row, "b", provider.name);
    html(row, "span", ` ${count(provider.nodes, "node")}, ${count(provider.partitions, "partition")}`, { className: "quiet" });
  }
  const declines = nodes.flatMap(node => node.declined.map(([by, reason]) => ({ node, text: `${by}: ${reason}` })));
  html($("declined"), "h2", declines.length ? "Declined" : "No node was declined");
  for (const [text, each] of grouped(declines, decline => decline.text)) {
    const entry = html($("declined"), "details");
    html(entry, "summary", `${text} (${count(each.length, "node")})`);
    listOf(entry, each.map(decline => decline.node));
  }
  if (model.placement.length) html($("warnings"), "h2", "Placement");
  for (const line of model.placement) html($("warnings"), "p", line);
  if (model.warnings.length) html($("warnings"), "h2", "Warnings");
  for (const warning of model.warnings) html($("warnings"), "p", warning);
}

function search() {
  const wanted = $("search").value.trim().toLowerCase();
  const matches = node => [node.name, node.op, ...node.writes.map(each => each.name)].some(text => text.toLowerCase().includes(wanted));
  $("found").replaceChildren();
  if (wanted) {
    const found = nodes.filter(matches);
    html($("found"), "p", count(found.length, "node"), { className: "quiet" });
    listOf($("found"), found);
  }
}

function setOpen(item, open) {
  item.open = Boolean(item.children) && (open || !item.parent);
  for (const child of item.children ?? []) setOpen(child, open);
}

const root = planItem("", model);
gatherEdges(root);
setOpen(root, nodes.length <= OPEN_AT_START);
for (const child of totals.partition === 1 ? root.children : []) child.open = Boolean(child.children);
fillSidebar();
redraw();
setZoom(Math.max(Math.min($("canvas").clientWidth / root.w, 1), 0.7));
$("canvas").scrollTo((root.w * zoom - $("canvas").clientWidth) / 2, 0);
$("search").oninput = search;
$("fold").onclick = () => (setOpen(root, false), select(null), redraw());
$("smaller").onclick = () => setZoom(zoom / 1.25);
$("larger").onclick = () => setZoom(zoom * 1.25);
$("fit").onclick = () => setZoom(Math.min(1, ($("canvas").clientWidth - 20) / root.w, $("canvas").clientHeight / root.h));

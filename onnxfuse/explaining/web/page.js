// Fills the page from its data. A model's text only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const saved = (group) => group.bytes_before - group.bytes_after;
const some = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function html(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children) made.append(child);
  return made;
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(Math.abs(bytes) || 1) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["bytes", "kB", "MB", "GB"][power]}`;
}

function showFigures() {
  const nodes = (ops) => sum(Object.values(ops), Number);
  const bytes = (key) => size(sum(data.groups, (group) => group[key]));
  const kernels = new Set(data.groups.map((group) => group.kernel)).size;
  const figures = [
    [`${nodes(data.ops_before)} → ${nodes(data.ops_after)}`, "nodes"],
    [some(data.groups.length, "group"), `with ${some(kernels, "kernel")}, for ${data.device.toUpperCase()}`],
    [`${bytes("bytes_before")} → ${bytes("bytes_after")}`, "read and written by the nodes that fuse"],
  ];
  byId("figures").append(...figures.map(([figure, what]) => html("div", "", html("b", "", figure), what)));
}

function showChart() {
  const before = new Map(Object.entries(data.ops_before)), after = new Map(Object.entries(data.ops_after));
  const most = Math.max(...before.values(), ...after.values());
  for (const op of new Set([...before.keys(), ...after.keys()])) {
    const counts = { before: before.get(op) ?? 0, after: after.get(op) ?? 0 };
    const bars = Object.entries(counts).map(([when, count]) => {
      const bar = html("div", `bar ${when}`);
      bar.style.width = `${(100 * count) / most}%`;
      return bar;
    });
    const figures = html("span", "dim", `${counts.before} → ${counts.after}`);
    byId("chart").append(html("div", "op", html("span", "", op), html("div", "", ...bars), figures));
  }
}

// A row's inside is made when it is first opened, which keeps a page of hundreds of groups quick.
function row(count, title, note, inside) {
  const cells = [html("span", "dim", `${count}×`), html("span", "", title), html("span", "dim", note)];
  const details = html("details", "", html("summary", "", ...cells));
  const fill = () => details.append(html("div", "inside", ...inside()));
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

function kernelRow(groups) {
  const ops = groups[0].steps.map((step) => step.op).join(" ");
  return row(groups.length, ops, `saves ${size(sum(groups, saved))}`, () => {
    const label = (g) =>
      `${g.name}: ${typed(g.outputs[0])}, saves ${size(saved(g))} of ${size(g.bytes_before)}`;
    const choice = html("select", "", ...groups.map((group) => new Option(label(group))));
    const drawing = html("div", "drawing");
    choice.ariaLabel = "Group";
    choice.onchange = () => {
      const group = groups[choice.selectedIndex];
      drawing.replaceChildren(html("div", "canvas", drawGraph(group)), names(group));
    };
    choice.onchange();
    return [choice, drawing];
  });
}

// What each box is called in the model.
function names(group) {
  const ends = (tensors) => tensors.map((tensor) => [tensor.id, tensor.name]);
  const steps = group.steps.map((step) => [step.op, step.node]);
  const pairs = [...ends(group.inputs), ...steps, ...ends(group.outputs)];
  return html("table", "", ...pairs.map(([a, b]) => html("tr", "", html("td", "", a), html("td", "dim", b))));
}

function reasonRow(entries) {
  const title = html("span", "", html("b", "", entries[0].op), ` ${entries[0].reason}`);
  return row(entries.length, title, "", () => {
    const list = html("ul", "");
    for (const entry of entries) list.append(html("li", "", entry.node));
    return [list];
  });
}

const reasons = {
  noun: "node",
  words: (entry) => [entry.node, entry.op, entry.reason],
  key: (entry) => `${entry.op} ${entry.reason}`,
  weight: () => 1,
  row: reasonRow,
};
const sections = {
  groups: {
    noun: "group",
    words: (group) => [group.name, group.kernel, ...group.steps.flatMap((step) => [step.op, step.node])],
    key: (group) => group.kernel,
    weight: saved,
    row: kernelRow,
  },
  respelt: reasons,
  left: reasons,
};

function showSections() {
  const wanted = byId("filter").value.toLowerCase().split(/\s+/);
  for (const [id, section] of Object.entries(sections)) {
    const found = data[id].filter((entry) => {
      const text = section.words(entry).join(" ").toLowerCase();
      return wanted.every((word) => text.includes(word));
    });
    const alike = [...Map.groupBy(found, section.key).values()];
    alike.sort((a, b) => sum(b, section.weight) - sum(a, section.weight));
    byId(id).replaceChildren(...alike.map(section.row));
    const all = some(data[id].length, section.noun);
    byId(`${id}-count`).textContent = found.length < data[id].length ? `${found.length} of ${all}` : all;
    byId(`${id}-count`).parentElement.hidden = id === "respelt" && !data[id].length;
  }
}

document.title = `${data.title}: onnxfuse`;
byId("title").textContent = data.title;
const shapes = Object.entries(data.inputs).map(([name, shape]) => `${name}:[${shape}]`);
byId("inputs").textContent = `Shapes and bytes are for ${shapes.join(", ") || "no inputs"}.`;
byId("filter").addEventListener("input", showSections);
showFigures();
showChart();
showSections();
byId("groups").firstElementChild?.setAttribute("open", "");

// Draws a group as a layered graph, from its inputs at the top to its outputs at the bottom.

const BOX_HEIGHT = 36, ROW_HEIGHT = 58, GAP = 14, LETTER = 7.3, MOST_LETTERS = 30;

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const typed = (tensor) => `${tensor.type ?? ""}[${tensor.shape ?? "?"}]`;
const shortened = (line) => (line.length > MOST_LETTERS ? `${line.slice(0, MOST_LETTERS - 1)}…` : line);

// The boxes in topological order, each with the boxes that it reads and its row.
function boxesOf(group) {
  const boxes = [], makers = new Map();
  function add(kind, lines, tip, sources, results) {
    const cut = lines.map(shortened);
    const width = 16 + LETTER * Math.max(...cut.map((line) => line.length));
    boxes.push({ kind, lines: cut, tip, width, sources: [...new Set(sources)], row: 0 });
    for (const result of results) makers.set(result.id, boxes.at(-1));
  }
  for (const input of group.inputs) add("memory", [input.id, typed(input)], input.name, [], [input]);
  for (const step of group.steps) {
    const constants = step.operands.filter((id) => !makers.has(id)).map(brief);
    const sources = step.operands.filter((id) => makers.has(id)).map((id) => makers.get(id));
    const lines = [[step.op, ...constants].join(" "), typed(step.results[0])];
    add("step", lines, step.node, sources, step.results);
  }
  for (const output of group.outputs) {
    add("memory", [output.id, typed(output)], output.name, [makers.get(output.id)], []);
  }
  // Each box goes as low as its readers allow, so that an input sits just above its first use.
  for (const box of boxes.toReversed()) {
    for (const source of box.sources) source.row = Math.min(source.row, box.row - 1);
  }
  const top = Math.min(...boxes.map((box) => box.row));
  for (const box of boxes) box.row -= top;
  return boxes;
}

function brief(constant) {
  return Number.isFinite(Number(constant)) ? String(Number(Number(constant).toPrecision(4))) : constant;
}

// An edge that passes rows gets a place in each, so that it never runs through a box.
function rowsOf(boxes) {
  const rows = [];
  const enter = (box) => (rows[box.row] ??= []).push(Object.assign(box, { readers: [] }));
  boxes.forEach(enter);
  for (const box of boxes) {
    for (let source of box.sources) {
      while (source.row < box.row - 1) {
        if (!source.lane) {
          enter((source.lane = { row: source.row + 1, width: 0 }));
          source.readers.push(source.lane);
        }
        source = source.lane;
      }
      source.readers.push(box);
    }
  }
  return rows;
}

// From the bottom up, each box goes above the middle of its readers, as far as its neighbours allow.
function place(rows) {
  const mean = (numbers) => numbers.reduce((a, b) => a + b, 0) / (numbers.length || 1);
  for (const row of rows.toReversed()) {
    for (const box of row) box.wish = mean(box.readers.map((reader) => reader.x));
    row.sort((a, b) => a.wish - b.wish);
    let edge = -Infinity;
    for (const box of row) {
      box.x = Math.max(box.wish, edge + box.width / 2);
      edge = box.x + box.width / 2 + GAP;
    }
    // Inputs and lanes give way, so that a chain of steps stays straight.
    const steps = row.filter((box) => box.kind === "step");
    const shift = mean((steps.length ? steps : row).map((box) => box.x - box.wish));
    for (const box of row) box.x -= shift;
  }
}

function drawGraph(group) {
  const boxes = boxesOf(group), rows = rowsOf(boxes), all = rows.flat();
  place(rows);
  const edges = all.flatMap((box) => {
    const top = box.row * ROW_HEIGHT, bottom = top + BOX_HEIGHT, next = top + ROW_HEIGHT;
    const middle = (bottom + next) / 2;
    return box.readers.map(({ x }) =>
      svg("path", { d: `M${box.x} ${top} V${bottom} C${box.x} ${middle} ${x} ${middle} ${x} ${next}` }),
    );
  });
  const drawn = boxes.map((box) =>
    svg(
      "g",
      { class: box.kind, transform: `translate(${box.x} ${box.row * ROW_HEIGHT})` },
      svg("title", {}, box.tip),
      svg("rect", {
        x: -box.width / 2,
        width: box.width,
        height: BOX_HEIGHT,
        rx: box.kind === "step" ? 8 : 0,
      }),
      ...box.lines.map((line, k) => svg("text", { y: 15 + 14 * k }, line)),
    ),
  );
  const left = Math.min(...all.map((box) => box.x - box.width / 2)) - 2;
  const width = Math.max(...all.map((box) => box.x + box.width / 2)) + 2 - left;
  const height = (rows.length - 1) * ROW_HEIGHT + BOX_HEIGHT + 4;
  return svg("svg", { width, height, viewBox: `${left} -2 ${width} ${height}` }, ...edges, ...drawn);
}

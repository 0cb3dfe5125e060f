"use strict";

// A layered drawing of a small acyclic graph. `boxes` have w and h, and get x and y. An edge is [from, to], by
// position, with from < to. Returns the size, and for each edge the points that it passes.
function layered(boxes, edges) {
  const ACROSS = 18, DOWN = 30, LANE = 8;
  const ranks = boxes.map(() => 0);
  edges.sort((a, b) => a[1] - b[1] || a[0] - b[0]);
  for (const [from, to] of edges) ranks[to] = Math.max(ranks[to], ranks[from] + 1);

  // A box sinks to just above its first reader, unless that stretches more edges than it shortens.
  for (let i = boxes.length - 1; i >= 0; i--) {
    const readers = edges.filter(edge => edge[0] === i).map(edge => ranks[edge[1]]);
    if (readers.length >= Math.max(edges.filter(edge => edge[1] === i).length, 1)) ranks[i] = Math.min(...readers) - 1;
  }

  // Boxes without edges would make one very wide row, so a row holds only so many.
  const counts = [];
  boxes.forEach((_, i) => {
    for (const [from, to] of edges) if (to === i) ranks[i] = Math.max(ranks[i], ranks[from] + 1);
    while (counts[ranks[i]] >= 3) ranks[i]++;
    counts[ranks[i]] = (counts[ranks[i]] ?? 0) + 1;
  });

  const rows = [];
  const add = (rank, cell) => ((rows[rank] ??= []).push(Object.assign(cell, { above: [], below: [], x: 0 })), cell);
  const cells = boxes.map((box, i) => add(ranks[i], { box, w: box.w + ACROSS }));
  const lanes = new Map(); // The edges that leave one box share their way down.
  const routes = edges.map(([from, to]) => {
    const route = [cells[from]];
    for (let rank = ranks[from] + 1; rank < ranks[to]; rank++) {
      const key = `${from} ${rank}`;
      if (!lanes.has(key)) lanes.set(key, add(rank, { w: LANE }));
      route.push(lanes.get(key));
    }
    route.push(cells[to]);
    route.slice(1).forEach((cell, i) => (cell.above.push(route[i]), route[i].below.push(cell)));
    return route;
  });

  const filled = rows.filter(Boolean);
  const mean = (near, cell) => (near.length ? near.reduce((sum, each) => sum + each.x, 0) / near.length : cell.x);
  for (let sweep = 0; sweep < 7; sweep++) {
    for (const row of sweep % 2 ? [...filled].reverse() : filled) {
      for (const cell of row) cell.wish = mean(sweep % 2 ? cell.below : cell.above, cell);
      row.sort((a, b) => a.wish - b.wish);
      pack(row);
    }
  }

  const all = filled.flat(), left = Math.min(...all.map(cell => cell.x - cell.w / 2));
  let y = 0;
  for (const row of filled) {
    const height = Math.max(0, ...row.map(cell => cell.box?.h ?? 0));
    for (const cell of row) {
      Object.assign(cell, { x: cell.x - left, top: y, end: y + (cell.box?.h ?? height), bottom: y + height });
      if (cell.box) Object.assign(cell.box, { x: cell.x - cell.box.w / 2, y });
    }
    y += height + DOWN;
  }
  const paths = routes.map(route => route.slice(1).map((cell, i) => {
    const from = route[i], middle = (from.bottom + cell.top) / 2;
    const start = i ? "" : `M${from.x} ${from.end}`;
    return `${start}V${from.bottom}C${from.x} ${middle} ${cell.x} ${middle} ${cell.x} ${cell.top - 4}v3`;
  }).join(""));
  return { w: Math.max(0, ...all.map(cell => cell.x + cell.w / 2)), h: Math.max(y - DOWN, 0), paths };
}

// Put the cells of a row as near to their wishes as they can be without overlapping. Boxes count more than lanes.
function pack(row) {
  const runs = [];
  let offset = 0;
  for (const cell of row) {
    cell.offset = offset + cell.w / 2;
    offset += cell.w;
    const weight = cell.box ? 3 : 1;
    let run = { cells: [cell], weight, sum: weight * (cell.wish - cell.offset) };
    while (runs.length && runs.at(-1).sum / runs.at(-1).weight > run.sum / run.weight) {
      const last = runs.pop();
      run = { cells: [...last.cells, ...run.cells], weight: last.weight + run.weight, sum: last.sum + run.sum };
    }
    runs.push(run);
  }
  for (const run of runs) for (const cell of run.cells) cell.x = run.sum / run.weight + cell.offset;
}

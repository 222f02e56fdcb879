"use strict";
const byId = (id) => document.getElementById(id);
const devices = JSON.parse(byId("data").textContent);
const perStage = devices.count / devices.stages;
const canvas = byId("mesh");

// Whole nodes side by side, in a grid that is about square.
const node = Math.min(devices.node, devices.count);
const across = Math.ceil(Math.sqrt(devices.count));
const columns = node > Math.max(2 * across, 16) ? 2 ** Math.ceil(Math.log2(across)) : node * 2 ** Math.max(0, Math.round(Math.log2(across / node)));
const pitch = Math.max(2, Math.floor(1040 / Math.max(columns, 8)));
canvas.width = Math.max(columns, 8) * pitch;
canvas.height = Math.ceil(devices.count / columns) * pitch;

// Axes count from the right of the device matrix. The result numbers a rank's position along `axes`, major first.
function position(view, axes, rank) {
  let found = 0;
  for (const axis of axes) {
    let rest = rank % perStage;
    for (let inner = 0; inner < axis; inner++) rest = Math.floor(rest / view.matrix.at(-1 - inner));
    found = found * view.matrix.at(-1 - axis) + (rest % view.matrix.at(-1 - axis));
  }
  return found;
}

function runs(ranks) {
  const found = [];
  for (const rank of ranks) {
    if (found.length && found.at(-1)[1] === rank - 1) found.at(-1)[1] = rank;
    else found.push([rank, rank]);
  }
  const parts = found.map(([first, last]) => (first === last ? `${first}` : `${first}-${last}`));
  return (parts.length > 8 ? [...parts.slice(0, 4), "...", parts.at(-1)] : parts).join(", ");
}

function describe(view, rank, members) {
  const who = `${members.length.toLocaleString("en")} ${members.length === 1 ? "rank" : "ranks"}: ${runs(members)}`;
  const matrix = `Device matrix ${view.matrix.join("x") || 1}.`;
  if (!view.cuts) return `The group has ${who}. ${matrix}`;
  const ranges = view.cuts.map((axes, dim) => {
    const start = position(view, axes, rank) * view.slice[dim];
    return `${view.names[dim] ? `${view.names[dim]} ` : ""}${start}:${start + view.slice[dim]}`;
  });
  return `The slice [${ranges.join(", ")}] is on ${who}. ${matrix}`;
}

function draw() {
  const view = devices.views[byId("view").value];
  if (!view) return;
  const chosen = Math.min(Math.max(Math.floor(byId("rank").value) || 0, 0), devices.count - 1);
  const own = position(view, view.same, chosen);
  const style = getComputedStyle(document.documentElement);
  const [accent, idle, text, card] = ["--accent", "--line", "--text", "--card"].map((name) => style.getPropertyValue(name));
  const pen = canvas.getContext("2d");
  pen.clearRect(0, 0, canvas.width, canvas.height);
  Object.assign(pen, { font: `${pitch * 0.32}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
  const gap = pitch < 6 ? 0 : Math.max(1, pitch * 0.07);
  const members = [];
  for (let rank = 0; rank < devices.count; rank++) {
    const key = view.stages.includes(Math.floor(rank / perStage)) ? position(view, view.same, rank) : null;
    const x = (rank % columns) * pitch, y = Math.floor(rank / columns) * pitch;
    if (key === own) members.push(rank);
    pen.fillStyle = key === own ? accent : key === null ? idle : `hsl(${(key * 137.5) % 360} 55% 62% / 0.3)`;
    pen.fillRect(x, y, pitch - gap * ((rank + 1) % node ? 1 : 2.5), pitch - gap);
    if (columns <= 16) {
      pen.fillStyle = key === own ? card : text;
      pen.fillText(rank, x + (pitch - gap) / 2, y + (pitch - gap) / 2);
    }
  }
  const elsewhere = members.includes(chosen) ? "" : `This runs on stage ${view.stages.join(" and ")}, where rank ${view.stages[0] * perStage + (chosen % perStage)} is in the place of rank ${chosen}. `;
  byId("caption").textContent = elsewhere + describe(view, chosen, members);
  for (const each of document.querySelectorAll("[data-view]")) each.classList.toggle("chosen", each.dataset.view === byId("view").value);
}

devices.views.forEach((view, number) => byId("view").children[view.cuts ? 1 : 0].append(new Option(view.label, number)));
// Open on a group that shows a pattern: one that is not a whole stage.
byId("view").value = Math.max(0, devices.views.findIndex((view) => !view.cuts && position(view, view.same, perStage - 1) > 0));
byId("view").addEventListener("change", draw);
byId("rank").addEventListener("input", draw);
canvas.addEventListener("click", (event) => {
  const cell = (pitch * canvas.clientWidth) / canvas.width;
  byId("rank").value = Math.min(Math.floor(event.offsetY / cell) * columns + Math.floor(event.offsetX / cell), devices.count - 1);
  draw();
});
for (const type of ["click", "focusin"]) {
  document.addEventListener(type, (event) => {
    const chosen = event.target.closest("[data-view]");
    if (!chosen) return;
    byId("view").value = chosen.dataset.view;
    draw();
  });
}
draw();

const rows = [...byId("operators").tBodies[0].rows];
const texts = rows.map((row) => [row.dataset.names, ...[...row.cells].map((cell) => cell.textContent)].join(" ").toLowerCase());
byId("filter").addEventListener("input", () => {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  rows.forEach((row, at) => (row.hidden = !words.every((word) => texts[at].includes(word))));
  byId("matches").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
});

// The devices by stage and node. In a large cluster a cell is a whole node, and the chosen one is shown enlarged.
const MOST_DEVICE_CELLS = 256, MOST_CELLS = 2048, LARGEST_NODE = 128, MOST_NUMBERED = 128;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// The ranks from `first` up to `end`, cut at each multiple of `size`.
function blocks(first, end, size) {
  const found = [];
  for (let start = first; start < end; start = found.at(-1)[1]) found.push([start, Math.min(end, start - (start % size) + size)]);
  return found;
}

let perCell = 1;
if (devices.count > MOST_DEVICE_CELLS) {
  perCell = devices.node <= LARGEST_NODE ? devices.node : 8;
  while (devices.count / perCell > MOST_CELLS) perCell *= 2;
}
const cellName = perCell === devices.node ? devices.nodeName : "block";

function cell([first, end], numbered) {
  const made = element("i", "cell", numbered ? first : "");
  Object.assign(made.dataset, { first, end });
  made.title = end - first > 1 ? `ranks ${first}-${end - 1}` : `rank ${first}`;
  return made;
}

function deviceCells(first, end, numbered) {
  const made = element("span", numbered ? "node numbered" : "node", ...blocks(first, end, 1).map((ranks) => cell(ranks, numbered)));
  made.style.setProperty("--across", Math.min(end - first, numbered ? 8 : 16));
  return made;
}

function buildMap() {
  for (const [first, end] of blocks(0, devices.count, perStage)) {
    const cells = perCell > 1
      ? element("span", "cells", ...blocks(first, end, perCell).map((ranks) => cell(ranks, false)))
      : element("span", "nodes", ...blocks(first, end, devices.node).map((ranks) => deviceCells(...ranks, devices.count <= MOST_NUMBERED)));
    const label = devices.stages > 1 ? [element("small", "", `stage ${stageOf(first)}`)] : [];
    byId("map").append(element("div", "stage", ...label, cells));
  }
}

function paint(target, { view, chosen, active, members }) {
  const first = Number(target.dataset.first), end = Number(target.dataset.end);
  let inside = 0;
  for (let rank = first; rank < end; rank++) inside += members.has(rank);
  let state = active.has(stageOf(first)) ? "other" : "idle";
  if (inside) state = inside === end - first ? "member" : "some";
  target.className = `cell ${state}${first <= chosen && chosen < end ? " chosen" : ""}`;
  const group = inPlaceOf(position(view, view.same, first), view.send ? 0 : stageOf(first));
  if (end - first === 1) target.style.setProperty("--hue", (group * 137.5) % 360);
}

function drawLegend({ view, rank, chosen }) {
  const own = view.cuts ? `the slice of rank ${rank}` : `the group of rank ${rank}`;
  const texts = {
    chosen: `rank ${chosen}`,
    member: own,
    some: `the same, on part of a ${cellName}`,
    other: view.cuts ? "other slices" : "other groups",
    idle: "no part in this",
  };
  const keys = Object.entries(texts).filter(([state]) => byId("picture").querySelector(`.${state}`));
  const scale = perCell > 1
    ? `A small cell is a ${cellName} of ${perCell} devices. Click one to enlarge it.`
    : `A frame is a ${devices.nodeName}${devices.stages > 1 && perStage % devices.node ? "'s part of a stage" : ""}. Click a device to choose it.`;
  byId("legend").replaceChildren(...keys.map(([state, text]) => element("span", "", element("i", `key ${state}`), ` ${text}`)), element("span", "", scale));
}

function drawMap(selection) {
  if (perCell > 1) {
    const start = stageOf(selection.chosen) * perStage;
    const [first, end] = blocks(start, start + perStage, perCell).find((ranks) => selection.chosen < ranks[1]);
    const title = element("small", "", `${cellName} ${Math.floor(first / perCell)}, enlarged`);
    byId("node").replaceChildren(title, deviceCells(first, end, end - first <= 16));
  }
  for (const each of byId("picture").querySelectorAll(".cell")) paint(each, selection);
  drawLegend(selection);
  const map = byId("map"), frame = map.getBoundingClientRect(), place = map.querySelector(".chosen").getBoundingClientRect();
  if (place.top < frame.top || place.bottom > frame.bottom) map.scrollTop += place.top - frame.top - frame.height / 2;
}

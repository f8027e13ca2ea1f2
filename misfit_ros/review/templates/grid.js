// The paged grid of entry cards, with its filter and the progress counts.
const CARDS_PER_PAGE = 120;
const FILTERS = {
  all: () => true,
  unmarked: (entry) => !entry.verdict,
  conflict: (entry) => entry.hasConflict,
  multiframe: (entry) => entry.isManual || entry.members.length > 1 || entry.bestTrack.frames > 1,
};
const cardCrops = new WeakMap();
let pageIndex = 0;

const passesFilter = (entry) => FILTERS[$("#filter").value]?.(entry) ?? entry.verdict === $("#filter").value;

function createCard(entry) {
  const { bestTrack, members } = entry;
  const sensors = listDistinct(members.map(({ track }) => track.sensor));
  const details = [
    entry.isManual ? "manual" : Math.max(...members.map(({ track }) => track.score ?? 0)).toFixed(2),
    sensors.length > 1 || sensors[0] === "both" ? "both cameras" : sensors[0],
    formatSize(bestTrack),
    formatDuration(bestTrack.video_s),
    members.length > 1 && `${members.length} tracks`,
    bestTrack.error_m !== null && `± ${Math.ceil(bestTrack.error_m)} m`,
    bestTrack.speed_m_s !== null && "moving",
    bestTrack.error_m === null && bestTrack.bearing_deg !== null && "bearing only",
  ];
  if (!cardCrops.has(members[0])) cardCrops.set(members[0], createCrops(members[0], { loading: "lazy" }));
  const selection = entry === getDisplayedEntry() ? " selected" : "";
  const card = createElement(
    "button",
    { id: `target-${entry.id}`, class: `card${selection}`, "data-mark": entry.verdict },
    cardCrops.get(members[0]),
    createElement(
      "span",
      {},
      createElement("b", {}, `#${entry.id} `),
      details
        .filter(Boolean)
        .map((text) => text.replaceAll(" ", "\u00a0"))
        .join(" · "),
      createElement("em", {}, VERDICT_LABELS[entry.verdict]),
    ),
    entry.hasConflict && createElement("strong", {}, "Conflict"),
    members[0].target && isMisaligned(bestTrack) && createElement("strong", {}, "Not aligned"),
  );
  return Object.assign(card, { onclick: () => openTarget(entry) });
}

function renderGrid() {
  const entries = listEntries().filter(passesFilter);
  const pageCount = Math.max(Math.ceil(entries.length / CARDS_PER_PAGE), 1);
  const focusedId = document.activeElement.closest(".card")?.id;
  pageIndex = Math.min(Math.max(pageIndex, 0), pageCount - 1);
  $("#grid").replaceChildren(
    ...entries
      .slice(pageIndex * CARDS_PER_PAGE)
      .slice(0, CARDS_PER_PAGE)
      .map(createCard),
  );
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true });
  $("#pager").hidden = pageCount === 1;
  $("#page-number").textContent = `Page ${pageIndex + 1} of ${pageCount}`;
  $("#previous-page").disabled = !pageIndex;
  $("#next-page").disabled = pageIndex === pageCount - 1;
}

function turnPage(step) {
  pageIndex += step;
  renderGrid();
  $("#toolbar").scrollIntoView();
}

// Update the counts, and the grid unless a dialog covers it, so that a mark's time is independent of the entry count.
function renderProgress() {
  const { pending, person, unsure, clue, conflict } = entryCounts;
  const progress = [
    `${pending} left to check, ${person} confirmed, ${unsure} unsure`,
    clue && `${clue} clue${clue > 1 ? "s" : ""}`,
    conflict && `${conflict} in conflict`,
  ];
  $("#detail-progress").textContent = progress.filter(Boolean).join(", ");
  for (const button of document.querySelectorAll(".undo")) button.disabled = !undoSteps.length;
  if ($("dialog[open]")) return;
  $("#progress").textContent = $("#detail-progress").textContent;
  $("#check-next").disabled = !pending;
  renderGrid();
}

document.addEventListener("marks", renderProgress);
for (const dialog of document.querySelectorAll("dialog")) dialog.addEventListener("close", () => updateMembers([]));
$("#filter").onchange = () => turnPage(-pageIndex);
$("#previous-page").onclick = () => turnPage(-1);
$("#next-page").onclick = () => turnPage(1);
createTrackEntries();
const storedMarksLoaded = loadStoredMarks();

// The printed sheet of the exported entries. It is rebuilt before every print, including one from the browser's menu.
const sheetCrops = new WeakMap();

// Return the element with an entry's crops. It is created when the entry is marked, because printing does not wait.
function getSheetCrops({ members: [member] }) {
  if (!sheetCrops.has(member)) sheetCrops.set(member, createCrops(member));
  return sheetCrops.get(member);
}

function renderPrintSheet() {
  const entries = listEntries().filter(isExported);
  const createArticle = (entry) =>
    createElement(
      "article",
      {},
      createElement("h2", {}, formatEntryName(entry) + (entry.hasConflict ? " (conflicting marks)" : "")),
      createElement("p", { class: "position" }, formatPosition(entry)),
      createElement("p", {}, `Picture: ${formatTime(entry.bestTrack.frame_time)} ${formatSource(entry.bestTrack)}`),
      createElement("p", {}, entry.note),
      getSheetCrops(entry),
    );
  const summary = entries.length
    ? "Each distance is the radius that holds the person 19 times in 20, at the time given. WGS 84."
    : "Nothing is marked as a person, as unsure or as a clue.";
  $("#print-sheet").replaceChildren(
    createElement("h1", {}, `People and clues in ${review.title}`),
    createElement("p", {}, `${summary} Entries left to check: ${entryCounts.pending}.`),
    ...entries.map(createArticle),
  );
}

addEventListener("beforeprint", renderPrintSheet);
document.addEventListener("marks", ({ detail: changedEntries }) => {
  for (const entry of changedEntries) if (exportedEntries.has(entry)) getSheetCrops(entry);
});
$("#print").onclick = async () => {
  renderPrintSheet();
  await Promise.allSettled([...exportedEntries].map(getSheetCrops).map((crops) => crops.ready ?? crops.decode()));
  print();
};

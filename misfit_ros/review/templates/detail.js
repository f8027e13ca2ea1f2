// The detail dialog of one entry, and its keyboard shortcuts for marking and navigation.
const detailDialog = $("#detail");
const SHORTCUT_SELECTORS = {
  p: "[data-verdict=person]",
  n: "[data-verdict=not]",
  u: "[data-verdict=unsure]",
  c: "[data-verdict=clue]",
  v: "#watch",
  f: "#detail-body .open-frame",
  enter: "#next-pending",
  arrowleft: "#previous",
  arrowright: "#next",
};
const MAX_JOIN_CANDIDATES = 24;
const FULL_FRAME_DELAY_MS = 250;
const FULL_FRAME_WIDTH_PX = 1280;
const MIN_SEEN_FRACTION = 0.9;
// `member` is a member of the displayed entry, which outlasts a split or a join. `seen` holds the members whose
// thumbnails have been on screen, and `openedMs` and `advancedMs` are the times of opening and of automatic advance.
const detail = { member: null, layoutKey: "", seen: new Set(), openedMs: -Infinity, advancedMs: -Infinity };

const getDisplayedEntry = () => detail.member?.entry;

function createButton(label, onclick, attributes = {}) {
  return Object.assign(createElement("button", attributes, label), { onclick });
}

// Fill `container` with the whole images of a member's frame. They are large, so quick marking skips them.
async function drawFullFrames(container, member) {
  await new Promise((resolve) => setTimeout(resolve, FULL_FRAME_DELAY_MS));
  if (!container.isConnected || !detailDialog.open) return;
  const record = await loadFrameRecord(member.track.frame_index);
  const boxes = getMemberBoxes(member, record);
  for (const camera of CAMERAS.filter((name) => boxes[name] && record[name])) {
    const [pixels, [width, height]] = [await loadFramePixels(record[camera]), record[camera].size];
    const size = { width: FULL_FRAME_WIDTH_PX, height: Math.round((FULL_FRAME_WIDTH_PX * height) / width) };
    const canvas = createElement("canvas", { ...size, role: "img", "aria-label": `The whole ${camera} frame` });
    const context = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
    context.drawImage(pixels, 0, 0, size.width, size.height);
    const box = boxes[camera].map((value, axis) => value * (axis % 2 ? size.height : size.width));
    drawBox(context, box, "#ff0", 2.5);
    container.append(Object.assign(canvas, { onclick: () => openViewer(member) }));
  }
}

function describeMember({ track, target, anchor, entry }) {
  if (!target) return anchor.isManual ? `Marked in the ${anchor.camera} image.` : "Detected only in an earlier run.";
  const otherNumbers = track.video_numbers.filter((number) => number !== entry.id).map((number) => `#${number}`);
  const frameRange =
    track.frames > 1
      ? `in ${track.frames} frames, ${formatDuration(track.first_s)} to ${formatDuration(track.last_s)}`
      : `in one frame, at ${formatDuration(track.first_s)}`;
  return [
    track.crop_panels.length && `Crops: ${track.crop_panels.join(", ")}.`,
    `Found by ${track.sensor === "both" ? "both cameras" : `the ${track.sensor} camera`} ${frameRange}.`,
    otherNumbers.length && `The video numbers it ${otherNumbers.join(" and ")} at times.`,
    track.temperature_c !== null && `${track.temperature_c} °C.`,
    formatSize(track) && `About ${formatSize(track)} long.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function createMemberSection(member, index) {
  const { track, entry } = member;
  const fullFrames = createElement("div", { class: "full-frames" });
  const hasFrame = review.storedFrameCount > 0;
  if (hasFrame && !index) drawFullFrames(fullFrames, member).catch((error) => fullFrames.append(`${error.message}.`));
  return createElement(
    "section",
    { class: "track" },
    entry.members.length > 1 && createElement("h3", {}, `Track ${index + 1} of ${entry.members.length}`),
    createCrops(member, { class: "crops", ...(index && { loading: "lazy" }) }),
    createElement(
      "p",
      { class: "muted" },
      `${describeMember(member)} ${formatTime(track.frame_time)} `,
      createElement("span", { class: "source" }, formatSource(track)),
      " ",
      member.target && createElement("strong", {}, getWarning(track)),
    ),
    createElement(
      "p",
      { class: "actions" },
      hasFrame && createButton("Zoom in the frame", () => openViewer(member), { class: "open-frame" }),
      !index && createButton("Same person as…", showJoinCandidates, { id: "same-person" }),
    ),
    !index && createElement("div", { id: "join-candidates", class: "thumbnails" }),
    fullFrames,
  );
}

// Create a row with every member's crops. One verdict applies to all of them, and each can be split off.
function createMemberOverview({ members }) {
  const createThumbnail = (member) => {
    const splitOff = () => {
      if (isRepeatedInput(detail.openedMs)) return;
      detail.member = members.find((other) => other !== member);
      splitMember(member);
      showDetailStatus(`Split off #${member.entry.id}, which now has its own entry.`);
    };
    const button = createButton("Split off", splitOff, { class: "split" });
    return Object.assign(createElement("figure", {}, createCrops(member), button), { member });
  };
  return createElement(
    "div",
    { id: "track-overview", class: "thumbnails" },
    createElement("strong", {}, `Your mark applies to all ${members.length} tracks.`),
    ...members.map(createThumbnail),
  );
}

// Show the nearest entries that are marked as a person, as unsure or as a clue. A click joins one to this entry.
function showJoinCandidates() {
  const entry = getDisplayedEntry();
  const measureDistanceM = ({ bestTrack: other }) => {
    const { latitude_deg: latitude, longitude_deg: longitude } = entry.bestTrack;
    if (latitude === null || other.latitude_deg === null) return Number.MAX_VALUE;
    const eastDeg = wrapLongitude(other.longitude_deg - longitude) * Math.cos(toRadians(latitude));
    return EARTH_RADIUS_M * toRadians(Math.hypot(eastDeg, other.latitude_deg - latitude));
  };
  const getFrameGap = (other) => Math.abs(other.bestTrack.frame_index - entry.bestTrack.frame_index);
  const candidates = [...exportedEntries]
    .filter((other) => other !== entry)
    .sort((a, b) => measureDistanceM(a) - measureDistanceM(b) || getFrameGap(a) - getFrameGap(b));
  const createCandidate = (other) => {
    const distance =
      measureDistanceM(other) < Number.MAX_VALUE ? `, ${Math.round(measureDistanceM(other))} m away` : "";
    const button = createButton(`Same as #${other.id}${distance}`, () => joinEntries(entry, other), { class: "join" });
    return createElement("figure", {}, createCrops(other.members[0]), button);
  };
  $("#join-candidates").replaceChildren(
    ...(candidates.length
      ? candidates.slice(0, MAX_JOIN_CANDIDATES).map(createCandidate)
      : ["Mark the other one first."]),
  );
  $("#join-candidates").scrollIntoView({ block: "nearest" });
}

function showDetailStatus(text) {
  $("#detail-status").textContent = text;
}

// Update the dialog for the displayed entry. Its body is rebuilt only if the entry's members have changed.
function renderDetail() {
  const entry = getDisplayedEntry();
  if (!entry) return detailDialog.close();
  const layoutKey = entry.members.map((member) => member.id).join();
  if (layoutKey !== detail.layoutKey) {
    Object.assign(detail, { layoutKey, seen: new Set(), openedMs: performance.now() });
    const score = Math.max(...entry.members.map((member) => member.track.score ?? 0));
    $("#detail-title").textContent = `#${entry.id}${entry.isManual ? "" : `, score ${score.toFixed(2)}`}`;
    $("#detail-body").replaceChildren(
      createElement("p", { class: "position" }, formatPosition(entry)),
      ...(entry.members.length > 1 ? [createMemberOverview(entry)] : []),
      ...entry.members.map(createMemberSection),
    );
    $("#detail-body").scrollTop = 0;
    $("#detail-body").focus();
    $("#note").placeholder = `Note on #${entry.id}`;
  }
  if ($("#note").value !== entry.note) $("#note").value = entry.note;
  const verdictNames = entry.verdicts.map((verdict) => VERDICT_LABELS[verdict]).join(" and ");
  $("#conflict").hidden = !entry.hasConflict;
  $("#conflict").textContent = [
    entry.verdicts.length > 1 && `Conflict: marked as ${verdictNames}. It counts as the first until you choose.`,
    entry.hasNoteConflict && `Conflicting notes: ${entry.note}. Edit the note, or choose a verdict to keep all.`,
  ]
    .filter(Boolean)
    .join(" ");
  for (const button of detailDialog.querySelectorAll("[data-verdict]")) {
    button.setAttribute("aria-pressed", entry.verdict === button.dataset.verdict);
  }
}

function openTarget(entry) {
  Object.assign(detail, { member: entry.members[0], layoutKey: "" });
  if (!detailDialog.open) detailDialog.showModal();
  showDetailStatus("");
  selectMapEntry(entry);
  renderDetail();
}

// Record which thumbnails are on screen, and return those that never have been.
function listUnseenThumbnails() {
  const view = $("#detail-body").getBoundingClientRect();
  return [...document.querySelectorAll("#track-overview figure")].filter(({ member, firstChild }) => {
    const { top, bottom, height } = firstChild.getBoundingClientRect();
    if (Math.min(bottom, view.bottom) - Math.max(top, view.top) >= MIN_SEEN_FRACTION * height) detail.seen.add(member);
    return !detail.seen.has(member);
  });
}

// Return the index of `entry` in `listEntries()`, by binary search.
function findEntryIndex(entry) {
  const entries = listEntries();
  let [low, high] = [0, entries.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (compareRanks(entries[middle], entry) < 0) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Open the nearest entry that passes the filter: the next if `direction` is 1, and the previous if it is -1.
function openAdjacentEntry(direction) {
  const entries = listEntries();
  for (let index = findEntryIndex(getDisplayedEntry()) + direction; entries[index]; index += direction) {
    if (passesFilter(entries[index])) return openTarget(entries[index]);
  }
}

// Open the first entry from `startIndex` on that has no verdict or has a conflict, wrapping around. If there is none,
// close the dialog.
function openNextPending(startIndex) {
  const entries = listEntries();
  for (let offset = 0; entryCounts.pending && offset < entries.length; offset++) {
    const entry = entries[(startIndex + offset) % entries.length];
    if (isPending(entry)) return openTarget(entry);
  }
  detailDialog.close();
}

function advanceToNextPending() {
  openNextPending(findEntryIndex(getDisplayedEntry()) + 1);
  detail.advancedMs = performance.now();
}

// Apply `verdict` to the displayed entry. A dismissal opens the next entry, and any other verdict stays for a note.
function chooseVerdict(verdict, event) {
  const entry = getDisplayedEntry();
  $("#detail-body").focus(); // otherwise Space or Enter would press this button again
  if (isRepeatedInput(event.detail ? detail.openedMs : detail.advancedMs)) return; // `detail` is 0 for a key
  const [unseen] = verdict === "not" ? listUnseenThumbnails() : [];
  if (unseen) {
    unseen.scrollIntoView({ block: "start" });
    detail.openedMs = detail.advancedMs = performance.now();
    return showDetailStatus("Not dismissed yet: check these tracks too.");
  }
  setMark(entry, { verdict, ...(entry.hasNoteConflict && { note: entry.note }) });
  if (verdict === "not") advanceToNextPending();
  else if (event.pointerType !== "touch") $("#note").focus(); // on a phone, the keyboard would cover the crops
  showDetailStatus(`#${entry.id}: ${VERDICT_LABELS[verdict]}.`);
}

// Undo the last step, and open the entry that it changed.
function undoAndOpenEntry() {
  const [mark] = undoLastStep();
  const entry = mark && membersByMarkKey.get(getMarkKey(mark))?.entry;
  if (!entry) return;
  openTarget(entry);
  showDetailStatus(`Undid the last change to #${entry.id}.`);
}

function handleDetailKey(event) {
  const [key, isInNote] = [event.key.toLowerCase(), event.target === $("#note")];
  if (isUndoShortcut(event) && !(isInNote && $("#note").value)) {
    event.preventDefault();
    return undoAndOpenEntry();
  }
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (key === "enter" ? event.target.matches("button") : isInNote) return;
  if (Object.hasOwn(SHORTCUT_SELECTORS, key)) {
    event.preventDefault();
    // Auto-repeat is ignored, except for arrows, so that a held key cannot mark entries that were never viewed.
    if (!event.repeat || key.startsWith("arrow")) $(SHORTCUT_SELECTORS[key])?.click();
  } else if (/^\S$/u.test(key)) $("#note").focus(); // the rest of a sentence must not act as shortcuts
}

for (const button of detailDialog.querySelectorAll("[data-verdict]")) {
  button.onclick = (event) => chooseVerdict(button.dataset.verdict, event);
}
$("#note").oninput = () => setMark(getDisplayedEntry(), { note: $("#note").value });
$("#previous").onclick = () => openAdjacentEntry(-1);
$("#next").onclick = () => openAdjacentEntry(1);
$("#next-pending").onclick = () => isRepeatedInput(detail.advancedMs) || advanceToNextPending();
$("#close").onclick = () => detailDialog.close();
$("#check-next").onclick = () => openNextPending(0);
$("#undo").onclick = $("#detail-undo").onclick = undoAndOpenEntry;
$("#detail-body").onscroll = listUnseenThumbnails;
detailDialog.onkeydown = handleDetailKey;
document.addEventListener("marks", () => detailDialog.open && renderDetail());
document.addEventListener("keydown", (event) => {
  if (isUndoShortcut(event) && !event.defaultPrevented && !$("dialog[open]")) undoAndOpenEntry();
});

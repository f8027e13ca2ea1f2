// The reviewer's marks: their format, merging, storage and undo. datasets/marks.py reads the same format.
//
// A mark is {source, camera, box, isManual, tracks, fields}. The first three are its anchor, which identifies it in any
// run: a frame's source key, and a box in that image as normalised [centre x, centre y, width, height], or null for the
// whole image. Each field is a multi-value register: a list of concurrent {value, clock} versions with vector clocks.
// An edit supersedes only the versions that its author saw, so merging loses no value and ignores the computers' time.
const VERDICT_LABELS = { person: "Person", unsure: "Unsure", clue: "Clue", not: "Not a person" }; // by precedence
const FIELD_VALIDATORS = {
  verdict: (value) => value === "" || Object.hasOwn(VERDICT_LABELS, value),
  note: (value) => typeof value === "string",
  group: (value) => typeof value === "string",
  scale: (value) => Number.isFinite(value) && value >= 0 && value < 100,
  checked: (value) => typeof value === "boolean",
};
const FIELD_DEFAULTS = { verdict: "", note: "", group: "", scale: 0, checked: false };
const MARKS_VERSION = 2;
const STORAGE_PREFIX = "misfit-mark ";
const VERSION_1_STORAGE_PREFIX = "misfit-review-";
const MAX_UNDO_STEPS = 1000;

const createRandomId = () => crypto.getRandomValues(new Uint32Array(1))[0].toString(36);
const authorId = createRandomId();
const marks = Object.create(null); // the marks whose frames are in this review, by key
const undoSteps = [];

const getMarkKey = ({ source, camera, box }) => `${source} ${camera} ${box ?? "all"}`;
const listValues = (mark, field) => (mark?.fields[field] ?? []).map((version) => version.value);
const isClockAtLeast = (clock, other) => Object.entries(other).every(([author, count]) => clock[author] >= count);

// Return the mark of `anchor`, and create it if necessary.
function getOrCreateMark({ source, camera, box, isManual }) {
  return (marks[getMarkKey({ source, camera, box })] ??= { source, camera, box, isManual, tracks: [], fields: {} });
}

function isValidMark(mark) {
  const isValidBox = (box) => box?.length === 4 && box.every?.(Number.isFinite) && box[2] > 0 && box[3] > 0;
  const isValidClock = (counts) => counts.length > 0 && counts.every((count) => Number.isFinite(count) && count > 0);
  const isValidField = ([field, versions]) =>
    Object.hasOwn(FIELD_VALIDATORS, field) &&
    Array.isArray(versions) &&
    versions.every((item) => FIELD_VALIDATORS[field](item?.value) && isValidClock(Object.values(item.clock ?? {})));
  return (
    typeof mark?.source === "string" &&
    ["visible", "thermal"].includes(mark.camera) &&
    (mark.box === null || isValidBox(mark.box)) &&
    mark.fields instanceof Object &&
    Object.entries(mark.fields).every(isValidField)
  );
}

// Add the versions in `fields` to `mark` and drop the superseded ones. Returns whether the mark changed.
function mergeFields(mark, fields) {
  let isChanged = false;
  for (const [field, versions] of Object.entries(fields)) {
    for (const { value, clock } of versions) {
      const current = mark.fields[field] ?? [];
      if (current.some((version) => isClockAtLeast(version.clock, clock))) continue;
      mark.fields[field] = [...current.filter((version) => !isClockAtLeast(clock, version.clock)), { value, clock }];
      isChanged = true;
    }
  }
  return isChanged;
}

// Replace all versions of a mark's `field` by one concurrent version for each of `values`, and store the mark.
function writeField(mark, field, values) {
  const clock = {};
  for (const [author, count] of (mark.fields[field] ?? []).flatMap((version) => Object.entries(version.clock))) {
    clock[author] = Math.max(clock[author] ?? 0, count);
  }
  mark.fields[field] = (values.length ? values : [FIELD_DEFAULTS[field]]).map((value, index) => {
    const author = index ? `${authorId}.${index}` : authorId;
    return { value, clock: { ...clock, [author]: (clock[author] ?? 0) + 1 } };
  });
  storeMark(mark);
}

// Apply `edits`, a list of [mark, field, value], as one undo step. Consecutive edits of the same notes share a step.
function applyEdits(edits) {
  const step = edits.map(([mark, field]) => [mark, field, listValues(mark, field)]);
  const describeStep = (items) => JSON.stringify(items?.map(([mark, field]) => [getMarkKey(mark), field]));
  const isTyping =
    edits.every(([, field]) => field === "note") && describeStep(step) === describeStep(undoSteps.at(-1));
  if (!isTyping && undoSteps.push(step) > MAX_UNDO_STEPS) undoSteps.shift();
  for (const [mark, field, value] of edits) writeField(mark, field, [value]);
  updateEntries(edits.map(([mark]) => mark));
}

// Restore the values from before the last step, and return the marks that it changed.
function undoLastStep() {
  const step = undoSteps.pop() ?? [];
  for (const [mark, field, values] of step) writeField(mark, field, values);
  const changedMarks = step.map(([mark]) => mark);
  updateEntries(changedMarks);
  return changedMarks;
}

function reportStorageError() {
  for (const element of document.querySelectorAll(".storage-warning")) element.hidden = false;
}

// Write one mark to localStorage, merged with any versions that another tab has stored.
function storeMark(mark) {
  try {
    const key = STORAGE_PREFIX + getMarkKey(mark);
    for (const stored of parseStoredMarks(key)) mergeFields(mark, stored.fields);
    localStorage.setItem(key, JSON.stringify({ ...mark, tracks: undefined }));
  } catch {
    reportStorageError();
  }
}

// Return the marks under one key of localStorage: none if it belongs to another application or is damaged.
function parseStoredMarks(key) {
  const isVersion1 = key.startsWith(VERSION_1_STORAGE_PREFIX);
  if (!isVersion1 && !key.startsWith(STORAGE_PREFIX)) return [];
  try {
    const stored = JSON.parse(localStorage.getItem(key));
    return (isVersion1 ? migrateVersion1(stored).marks : [stored]).filter(isValidMark);
  } catch {
    return [];
  }
}

// Convert a document of version 1, which names track IDs, using the anchors that `misfit review` found for them.
function migrateVersion1(saved) {
  if (!Object.hasOwn(version1Anchors, saved.review)) {
    throw new Error(
      "it holds version 1 marks of another review. If that was of this flight, " +
        "run misfit review again with --previous and that review's directory",
    );
  }
  const trackMarks = Object.values(saved.marks).flatMap(({ tracks, verdict, note, when }) => {
    const fields = Object.entries({ verdict, note }).filter(([, value]) => value);
    const versions = fields.map(([field, value]) => [field, [{ value, clock: { [`version 1 at ${when}`]: 1 } }]]);
    return tracks.map((id) => ({ ...version1Anchors[saved.review][id], fields: Object.fromEntries(versions) }));
  });
  return { marks: trackMarks.filter((mark) => mark.source), totalCount: trackMarks.length };
}

// Parse the text of a marks file into {marks, totalCount}. Throws an Error that names the cause if it is invalid.
function parseMarksFile(text) {
  const saved = JSON.parse(text);
  if (saved?.version > MARKS_VERSION) throw new Error(`its version, ${saved.version}, requires a newer release`);
  if (![1, MARKS_VERSION].includes(saved?.version) || !(saved.marks instanceof Object)) {
    throw new Error("it is not a file of marks");
  }
  const savedMarks = Object.values(saved.marks);
  const parsed = saved.version === 1 ? migrateVersion1(saved) : { marks: savedMarks, totalCount: savedMarks.length };
  if (!parsed.marks.every(isValidMark)) throw new Error("it holds an invalid mark");
  return parsed;
}

// Merge those of `savedMarks` whose frames are in this review, and return their number.
async function mergeMarks(savedMarks, { shouldStore = false } = {}) {
  const changedMarks = [];
  let mergedCount = 0;
  for (const saved of savedMarks.toSorted((first, second) => (first.source < second.source ? -1 : 1))) {
    const key = getMarkKey(saved);
    if (!membersByMarkKey.has(key) && !(await attachMark(saved))) continue;
    mergedCount++;
    const mark = getOrCreateMark(saved);
    if (mergeFields(mark, saved.fields) && shouldStore) storeMark(mark);
    changedMarks.push(mark);
  }
  updateEntries(changedMarks);
  return mergedCount;
}

function loadStoredMarks(keys) {
  try {
    return mergeMarks((keys ?? Object.keys(localStorage)).flatMap(parseStoredMarks)).catch((error) =>
      showMessage(`Some marks are not shown: ${error.message}.`),
    );
  } catch {
    reportStorageError();
  }
}

async function loadMarksFile(file) {
  try {
    const { marks: savedMarks, totalCount } = parseMarksFile(await file.text());
    const skippedCount = totalCount - (await mergeMarks(savedMarks, { shouldStore: true }));
    if (skippedCount && skippedCount === totalCount) throw new Error("it holds the marks of another review");
    return [
      `Loaded the marks in ${file.name}.`,
      skippedCount && `Left out ${skippedCount} of ${totalCount}, whose frames are not in this review.`,
      entryCounts.conflict && `Entries with conflicting marks: ${entryCounts.conflict}. Check next opens them.`,
    ]
      .filter(Boolean)
      .join(" ");
  } catch (error) {
    return `${file.name} was not loaded: ${error instanceof SyntaxError ? "it is not JSON" : error.message}.`;
  }
}

function downloadFile(name, type, content) {
  const url = URL.createObjectURL(new Blob([content], { type }));
  createElement("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60000);
}

addEventListener("storage", ({ key }) => key && loadStoredMarks([key]));
$("#save-marks").onclick = () => {
  const text = JSON.stringify({ version: MARKS_VERSION, review: review.id, marks });
  downloadFile(formatFileName("marks.json"), "application/json", text);
};
$("#load-marks").onclick = () => $("#marks-file").click();
$("#marks-file").onchange = async ({ target: input }) => {
  const messages = [];
  for (const file of [...input.files]) messages.push(await loadMarksFile(file));
  showMessage(messages.join(" "));
  input.value = "";
};

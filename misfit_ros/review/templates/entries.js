// The list's entries. A member is a track or a manual mark, and an entry is a group of members with one verdict: by
// default a target's tracks. Each change costs time in proportion to the entries that it touches, not to all entries.
const POSITION_FIELDS = [
  "latitude_deg",
  "longitude_deg",
  "error_m",
  "mgrs",
  "position_from",
  "speed_m_s",
  "course_deg",
];
const BEARING_FIELDS = [
  "bearing_deg",
  "bearing_error_deg",
  "bearing_from_latitude_deg",
  "bearing_from_longitude_deg",
  "bearing_time",
];
const ID_LETTERS = "ACDEFGHJKLNPQRTUVWXYZ"; // none that resembles a digit
const membersByMarkKey = new Map(); // null for a mark of a whole image
const membersByTrackId = new Map();
const manualMembersBySource = new Map();
const entriesByGroup = new Map();
const exportedEntries = new Set();
const entryCounts = { pending: 0, conflict: 0, "": 0, person: 0, unsure: 0, clue: 0, not: 0 };
let sortedEntries = null;

const getVerdict = (entry) => entry.verdict;
const getNote = (entry) => entry.note;
const isPending = (entry) => !entry.verdict || entry.hasConflict;
const listDistinct = (values) => [...new Set(values)].filter(Boolean);
const listMemberValues = (member, field) => member.marks.flatMap((mark) => listValues(mark, field));
const compareRanks = (first, second) => first.rank - second.rank || String(first.id).localeCompare(second.id);

// Return all entries, best first, with the manual marks before the detector's.
function listEntries() {
  return (sortedEntries ??= [...entriesByGroup.values()].sort(compareRanks));
}

// Return the member's group, or null for a manual mark that is deleted or a dismissed detection of an earlier run.
function getGroup(member) {
  const [chosenGroup] = listDistinct(listMemberValues(member, "group")).sort();
  if (member.target) return chosenGroup ?? `target ${member.target.id}`;
  const verdicts = listDistinct(listMemberValues(member, "verdict"));
  const isListed = verdicts.some((verdict) => verdict !== "not" || member.anchor.isManual);
  return isListed || listMemberValues(member, "note").some(Boolean) ? (chosenGroup ?? getMarkKey(member.anchor)) : null;
}

// Return the best member's fields with the latest position among `members`, and with any bearing that is later still.
function combinePositions(members) {
  const getOrder = (track) => Date.parse(track.time) / 1000 || (track.position_stamp_s ?? track.stamp_s ?? 0);
  const tracks = members.map(({ track }) => track.own ?? track).sort((a, b) => getOrder(a) - getOrder(b));
  const located = tracks.findLast((track) => track.latitude_deg !== null);
  const latest = tracks.findLast((track) => track === located || track.bearing_deg !== null) ?? tracks[0];
  const pick = (track, names) => Object.fromEntries(names.map((name) => [name, track[name]]));
  return {
    ...members[0].track,
    ...pick(located ?? latest, [...POSITION_FIELDS, "time"]),
    ...pick(latest, [...BEARING_FIELDS, "bearing_lines"]),
  };
}

function countEntry(entry, step) {
  entryCounts[entry.verdict] += step;
  entryCounts.pending += step * isPending(entry);
  entryCounts.conflict += step * entry.hasConflict;
}

// Derive an entry's fields from its members and their marks.
function deriveEntry(entry) {
  const members = entry.members.sort((first, second) => !first.target - !second.target || compareRanks(first, second));
  const [{ target, rank, id, track }] = members;
  const ownTrackCount = members.filter((member) => target && member.target === target).length;
  const hasWholeTarget = ownTrackCount === target?.tracks.length;
  const verdictsByMember = members.map((member) => listDistinct(listMemberValues(member, "verdict")));
  const verdicts = Object.keys(VERDICT_LABELS).filter((verdict) => verdictsByMember.flat().includes(verdict));
  // A dismissal covers only the tracks that the reviewer saw, which matters when a later run adds another.
  const isPartlyDismissed = verdicts[0] === "not" && verdictsByMember.some((list) => !list.length);
  const hasNoteConflict = members.some((member) => listDistinct(listMemberValues(member, "note")).length > 1);
  const bestTrack = hasWholeTarget && members.length === ownTrackCount ? track : combinePositions(members);
  Object.assign(entry, {
    id: hasWholeTarget || entry.group === `target ${target?.id}` ? target.id : id,
    rank,
    isManual: members.every((member) => !member.target),
    bestTrack,
    bearing_lines: bestTrack.bearing_lines,
    verdicts,
    verdict: isPartlyDismissed ? "" : (verdicts[0] ?? ""),
    note: listDistinct(members.flatMap((member) => listMemberValues(member, "note"))).join(" | "),
    hasNoteConflict,
    hasConflict: verdicts.length > 1 || hasNoteConflict,
  });
  const { track_id } = members.find((member) => member.target)?.track ?? {};
  entry.loadCrop = () => (track_id === undefined ? Promise.reject(new Error("no crop file")) : loadTrackCrop(track_id));
}

// Move `members` to the entries of their groups, derive those entries, and dispatch "marks" with them as its detail.
function updateMembers(members) {
  const changedEntries = new Set();
  const touchEntry = (entry) => {
    if (!changedEntries.has(entry) && entry.members.length) countEntry(entry, -1);
    changedEntries.add(entry);
  };
  for (const member of members) {
    const group = getGroup(member);
    if (member.entry) touchEntry(member.entry);
    if (group === (member.entry?.group ?? null)) continue;
    member.entry?.members.splice(member.entry.members.indexOf(member), 1);
    [member.entry, sortedEntries] = [null, null];
    if (group === null) continue;
    if (!entriesByGroup.has(group)) entriesByGroup.set(group, { group, members: [] });
    touchEntry((member.entry = entriesByGroup.get(group)));
    member.entry.members.push(member);
  }
  for (const entry of changedEntries) {
    if (entry.members.length) {
      deriveEntry(entry);
      countEntry(entry, 1);
    } else entriesByGroup.delete(entry.group);
    if (entry.members.length && isExported(entry)) exportedEntries.add(entry);
    else exportedEntries.delete(entry);
  }
  document.dispatchEvent(new CustomEvent("marks", { detail: changedEntries }));
}

// Link each of `changedMarks` to its member, and update the entries that they affect.
function updateEntries(changedMarks) {
  const members = new Set();
  for (const mark of changedMarks) {
    const member = membersByMarkKey.get(getMarkKey(mark));
    if (!member) continue;
    if (!member.marks.includes(mark)) member.marks.push(mark);
    mark.tracks = member.target ? [member.track.track_id] : [];
    members.add(member);
  }
  updateMembers(members);
}

// Return the edits that set `changes`, an object of field values, on all marks of `members`.
function buildEdits(members, changes) {
  return members
    .flatMap((member) => (member.marks.length ? member.marks : [getOrCreateMark(member.anchor)]))
    .flatMap((mark) => Object.entries(changes).map(([field, value]) => [mark, field, value]));
}

function setMark(entry, changes) {
  applyEdits(buildEdits(entry.members, changes));
}

// Give `member` an entry of its own. A dismissal is withdrawn, since the member is a different object.
function splitMember(member) {
  const changes = member.entry.verdict === "not" ? { verdict: "" } : {};
  applyEdits(buildEdits([member], { group: createRandomId(), ...changes }));
}

// Combine two entries into one, which takes the verdict of higher precedence.
function joinEntries(first, second) {
  const verdict = Object.keys(VERDICT_LABELS).find((name) => [first.verdict, second.verdict].includes(name)) ?? "";
  applyEdits(buildEdits([...first.members, ...second.members], { group: createRandomId(), verdict }));
}

// Register a member without a track at `anchor`, in the frame `record`.
function addManualMember(anchor, record) {
  const { source, camera, box, isManual } = anchor;
  const image = record[camera];
  const track = {
    ...Object.fromEntries([...POSITION_FIELDS, ...BEARING_FIELDS].map((name) => [name, null])),
    ...{ track_id: null, size_m: null, temperature_c: null, aircraft_latitude_deg: null, bearing_lines: [] },
    ...{ sensor: camera, source: image.name, file_time_s: image.file_time_s, frame_index: record.index },
    ...{ time: record.time, frame_time: record.time, stamp_s: record.index, video_s: record.video_s },
    ...(image.grid && locatePoint(image.grid, box, record.time)),
  };
  const member = { anchor: { source, camera, box, isManual }, track, marks: [], rank: -1 / (record.index + 1) };
  const siblings = manualMembersBySource.get(source) ?? [];
  manualMembersBySource.set(source, [...siblings, member]);
  // The letters derive from the box, so that every reviewer sees the same ID whatever the order of loading.
  const letters = [0, 1].map((axis) => ID_LETTERS.at(Math.round(1e5 * box[axis]) % ID_LETTERS.length)).join("");
  member.id = `M${record.index + 1}${letters}`;
  while (siblings.some(({ id }) => id === member.id)) member.id += letters[0];
  membersByMarkKey.set(getMarkKey(anchor), member);
  return member;
}

// Find the member of a mark from any run. Returns false if the mark's frame is not in this review.
// The detector's mark goes to the nearest track that has the same box in that frame. Without one, it is listed like a
// manual mark, so that a person is never lost because a later run detects less.
async function attachMark(mark) {
  const [record, key] = [await findFrameRecord(mark.source), getMarkKey(mark)];
  if (!record?.[mark.camera]) return false;
  if (membersByMarkKey.has(key)) return true;
  if (!mark.box) return Boolean(membersByMarkKey.set(key, null));
  const measureOffset = (box) =>
    Math.max(
      ...[0, 1].map((axis) => Math.abs(box[axis] - mark.box[axis]) / Math.min(box[axis + 2], mark.box[axis + 2])),
    );
  const [nearest] = Object.entries(record.detections)
    .filter(([trackId, boxes]) => membersByTrackId.has(Number(trackId)) && boxes[mark.camera] && !mark.isManual)
    .map(([trackId, boxes]) => ({ trackId: Number(trackId), offset: measureOffset(boxes[mark.camera]) }))
    .sort((first, second) => first.offset - second.offset);
  if (nearest?.offset <= 0.5) membersByMarkKey.set(key, membersByTrackId.get(nearest.trackId));
  else addManualMember(mark, record);
  return true;
}

function createTrackEntries() {
  for (const [targetIndex, target] of targets.entries()) {
    for (const [index, track] of target.tracks.entries()) {
      const [id, rank] = [`${target.id}.${index + 1}`, targetIndex + index / target.tracks.length];
      const member = { anchor: track.anchor, track, target, id, rank, marks: [] };
      membersByTrackId.set(track.track_id, member);
      membersByMarkKey.set(getMarkKey(track.anchor), member);
    }
  }
  updateMembers(membersByTrackId.values());
}

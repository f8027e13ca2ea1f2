// The downloads of the marked entries and of the gaps in the search. formats.js serialises them.
const EXPORT_LABELS = { person: "Person", unsure: "Unsure", clue: "Clue" };

const isExported = (entry) => Object.hasOwn(EXPORT_LABELS, getVerdict(entry));
const isGap = (properties) => properties.layer.endsWith("gaps");
const hasPosition = (entry) => Number.isFinite(entry.bestTrack.latitude_deg);
const getCoordinates = ({ bestTrack }) => [bestTrack.longitude_deg, bestTrack.latitude_deg];
const getBearingLines = (entry) => entry.bearing_lines ?? [];
const formatEntryName = (entry) => `${EXPORT_LABELS[getVerdict(entry)]} #${entry.id}`;
const formatFileName = (suffix) => `${exportConfig.flightName}_${suffix}`;

// Return an entry's value for each export column.
const buildExportRow = (entry) => ({
  ...entry.bestTrack,
  name: formatEntryName(entry),
  note: getNote(entry).toWellFormed(),
  verdict: getVerdict(entry),
  found_by: entry.isManual ? "reviewer" : "detector",
});

// Return an entry's point and bearing lines. A bearing is never a point, so nobody is sent to the aircraft's position.
function buildEntryItems(entry) {
  const row = buildExportRow(entry);
  const sentences = [
    row.verdict === "unsure" && "Not confirmed as a person.",
    entry.isManual && "Marked by the reviewer.",
    formatPosition(entry),
    row.note,
  ];
  const item = { ...row, entry, kind: row.verdict, description: sentences.filter(Boolean).join(" ") };
  return [
    ...(hasPosition(entry) ? [{ ...item, geometry: { type: "Point", coordinates: getCoordinates(entry) } }] : []),
    ...getBearingLines(entry).map((coordinates) => ({
      ...item,
      name: `Bearing to ${row.verdict} #${entry.id}, distance unknown`,
      time: row.bearing_time,
      geometry: { type: "LineString", coordinates },
    })),
  ];
}

function buildGapItem(feature) {
  const { title, description } = feature.properties;
  return { name: title, description, kind: "gaps", geometry: feature.geometry, feature };
}

// Return the JPEG of a track's crops as a Blob, from its script. Rejects if the script is missing.
async function loadTrackCrop(trackId) {
  const script = createElement("script", { src: `${exportConfig.cropScriptsDirectory}/${trackId}.js` });
  await new Promise((onload, onerror) => document.head.append(Object.assign(script, { onload, onerror }))).finally(() =>
    script.remove(),
  );
  return new Blob([Uint8Array.from(atob(script.dataset.jpeg), (character) => character.charCodeAt(0))]);
}

// Return a Map from each of `entries` whose crop can be loaded to its JPEG Blob.
async function loadCrops(entries) {
  const results = await Promise.allSettled(entries.map((entry) => entry.loadCrop()));
  return new Map(results.flatMap(({ value }, index) => (value ? [[entries[index], value]] : [])));
}

const MAP_SERIALIZERS = { gpx: serializeGpx, kml: serializeKml, geojson: fillGeoJsonTemplate };
const downloadExport = (title, format, content) =>
  downloadFile(`${title}.${format}`, "application/octet-stream", content);

async function exportEntries(format) {
  const [entries, title] = [listEntries().filter(isExported), formatFileName("people")];
  showMessage(entries.length ? "" : "Nothing is marked as a person, as unsure or as a clue yet.");
  if (!entries.length) return;
  if (format === "csv") return downloadExport(title, format, fillCsvTemplate(entries.map(buildExportRow)));
  const items = entries.flatMap(buildEntryItems);
  const located = new Set(items.map((item) => item.entry));
  const crops = format === "kmz" ? await loadCrops([...located]) : null;
  const formatWarning = (prefix, subset, suffix = "") =>
    subset.length ? `${prefix}: ${subset.map(formatEntryName).join(", ")}.${suffix} ` : "";
  const unlocated = entries.filter((entry) => !located.has(entry));
  showMessage(
    formatWarning("Left out for lack of a position", unlocated, " The CSV and the sheet include them.") +
      formatWarning("Exported without a crop", crops ? [...located].filter((entry) => !crops.has(entry)) : []),
  );
  if (!items.length) return;
  downloadExport(title, format, crops ? await createKmz(items, title, crops) : MAP_SERIALIZERS[format](items, title));
}

function exportGaps(format) {
  const items = mapFeatures.filter(({ properties }) => isGap(properties)).map(buildGapItem);
  downloadExport(formatFileName("gaps"), format, MAP_SERIALIZERS[format](items, formatFileName("gaps")));
}

for (const button of document.querySelectorAll("[data-export]")) {
  button.onclick = () => exportEntries(button.dataset.export);
}
for (const button of document.querySelectorAll("[data-export-gaps]")) {
  button.onclick = () => exportGaps(button.dataset.exportGaps);
}

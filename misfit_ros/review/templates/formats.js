// Serialisers of the download formats. An item is {name, description, kind, geometry, time, cropUrl}, where `kind` is a
// key of exportConfig.colours and `geometry` is a GeoJSON Point, LineString or Polygon.
const KML_ICON_URL = "https://maps.google.com/mapfiles/kml/shapes/placemark_circle.png"; // white, so it takes a colour
const MAX_GPX_LONGITUDE_DEG = 179.9999999; // the schema excludes 180

// Serialise an XML tree whose elements are [name, attributes, ...children]. Characters invalid in XML become spaces.
function serializeXml(namespace, root) {
  const xmlDocument = document.implementation.createDocument(namespace, null);
  const buildNode = (item) => {
    if (!Array.isArray(item)) return String(item).replace(/[^\t\n\r -\ud7ff\ue000-\ufffd\u{10000}-\u{10ffff}]/gu, " ");
    const element = xmlDocument.createElementNS(namespace, item[0]);
    for (const [name, value] of Object.entries(item[1])) element.setAttribute(name, value);
    for (const child of item.slice(2)) element.append(buildNode(child));
    return element;
  };
  return `<?xml version="1.0" encoding="UTF-8"?>\n${new XMLSerializer().serializeToString(buildNode(root))}\n`;
}

// Return `time` in UTC as a list of one, or an empty list if it has no zone. GPX and KML times are instants.
const convertToUtc = (time) => (/[+-]\d\d:\d\d$/.test(time) ? [new Date(time).toISOString()] : []);

// Serialise points as waypoints, and lines and the rings of polygons as tracks, since GPX has no areas.
function serializeGpx(items, title) {
  const buildPoint = (tag, [longitude, latitude], ...children) => [
    tag,
    { lat: latitude.toFixed(7), lon: Math.min(longitude, MAX_GPX_LONGITUDE_DEG).toFixed(7) },
    ...children,
  ];
  const buildLabels = (item) => [
    ["name", {}, item.name],
    ["desc", {}, item.description],
    ["type", {}, item.kind],
  ];
  const [waypoints, tracks] = [[], []];
  for (const item of items) {
    const { type, coordinates } = item.geometry;
    if (type === "Point") {
      const times = convertToUtc(item.time).map((utc) => ["time", {}, utc]);
      waypoints.push(buildPoint("wpt", coordinates, ...times, ...buildLabels(item)));
    } else {
      const lines = type === "Polygon" ? coordinates : [coordinates];
      const segments = lines.map((line) => ["trkseg", {}, ...line.map((point) => buildPoint("trkpt", point))]);
      tracks.push(["trk", {}, ...buildLabels(item), ...segments]);
    }
  }
  return serializeXml("http://www.topografix.com/GPX/1/1", [
    "gpx",
    { version: "1.1", creator: "misfit_ros" },
    ["metadata", {}, ["name", {}, title]],
    ...waypoints,
    ...tracks,
  ]);
}

function buildKmlGeometry({ type, coordinates }) {
  const buildCoordinates = (points) => [
    "coordinates",
    {},
    points.map((point) => point.map((degrees) => degrees.toFixed(7))).join(" "),
  ];
  if (type === "Point") return [type, {}, buildCoordinates([coordinates])];
  const children =
    type === "LineString"
      ? [buildCoordinates(coordinates)]
      : coordinates.map((ring, index) => [
          index ? "innerBoundaryIs" : "outerBoundaryIs",
          {},
          ["LinearRing", {}, buildCoordinates(ring)],
        ]);
  return [type, {}, ["tessellate", {}, 1], ...children];
}

function buildKmlStyle(kind) {
  const blueGreenRed = exportConfig.colours[kind].match(/\w\w/g).reverse().join("");
  const buildColour = (opacity) => ["color", {}, Math.round(255 * opacity).toString(16) + blueGreenRed];
  return [
    "Style",
    { id: kind },
    ["IconStyle", {}, buildColour(1), ["scale", {}, 1.4], ["Icon", {}, ["href", {}, KML_ICON_URL]]],
    ["LineStyle", {}, buildColour(1), ["width", {}, 2]],
    ["PolyStyle", {}, buildColour(exportConfig.fillOpacity)],
  ];
}

function serializeKml(items, title) {
  // Viewers parse a description as HTML, and replace $[name] entities in it.
  const formatDescription = ({ description, cropUrl }) =>
    createElement("p", {}, description).innerHTML.replaceAll("$", "&#36;") +
    (cropUrl ? `<br><img src="${cropUrl}" style="max-width: 600px">` : "");
  const buildPlacemark = (item) => [
    "Placemark",
    {},
    ["name", {}, item.name],
    ["description", {}, formatDescription(item)],
    ...convertToUtc(item.time).map((utc) => ["TimeStamp", {}, ["when", {}, utc]]),
    ["styleUrl", {}, `#${item.kind}`],
    buildKmlGeometry(item.geometry),
  ];
  const styles = [...new Set(items.map((item) => item.kind))].map(buildKmlStyle);
  return serializeXml("http://www.opengis.net/kml/2.2", [
    "kml",
    {},
    ["Document", {}, ["name", {}, title], ...styles, ...items.map(buildPlacemark)],
  ]);
}

// Return a KMZ as a Blob. `crops` maps an item's `entry` to its JPEG Blob.
function createKmz(items, title, crops) {
  const urls = new Map([...crops.keys()].map((entry, index) => [entry, `files/${index + 1}.jpg`]));
  const kml = serializeKml(
    items.map((item) => ({ ...item, cropUrl: urls.get(item.entry) })),
    title,
  );
  return createZip([["doc.kml", new Blob([kml])], ...[...crops].map(([entry, jpeg]) => [urls.get(entry), jpeg])]);
}

// Replace each placeholder in a record template of the Python writers by `formatLiteral` of its value.
const fillTemplate = (template, values, formatLiteral) =>
  template.replace(/"\$\{(\w+)\}"/g, (_, key) => formatLiteral(values[key] ?? null));

function fillCsvTemplate(rows) {
  const { header, record, formulaPattern } = exportConfig.csv;
  const formatLiteral = (value) =>
    typeof value === "string"
      ? `"${value.replace(new RegExp(formulaPattern), "'").replaceAll('"', '""')}"`
      : (value ?? "");
  return header + rows.map((row) => fillTemplate(record, row, formatLiteral)).join("");
}

// An item either has a complete `feature` from the Python writer, or has the values for a record template.
function fillGeoJsonTemplate(items) {
  const { header, records, separator, footer } = exportConfig.geojson;
  const formatRecord = (item) =>
    item.feature
      ? JSON.stringify(item.feature)
      : fillTemplate(records[item.geometry.type], { ...item, colour: exportConfig.colours[item.kind] }, JSON.stringify);
  return header + items.map(formatRecord).join(separator) + footer;
}

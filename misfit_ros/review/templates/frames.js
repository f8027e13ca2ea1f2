// Access to the stored frames, and the position of a point in one. review/frame_store.py writes them.
const CAMERAS = ["visible", "thermal"];
const MAX_CACHED_CHUNKS = 8;
const CROP_SIDE_PX = 320;
const CROP_TO_BOX_RATIO = 4;
const chunkPromises = new Map();
let frameIndicesPromise = null;
let segmentVideo = null;
let segmentQueue = Promise.resolve();

// Load a list from a script, which unlike `fetch` works on a page that was opened from file://.
function loadListScript(filename) {
  return new Promise((resolve, reject) => {
    const script = createElement("script", { src: `frames/${filename}` });
    script.onload = () => (script.remove(), resolve(script.items));
    script.onerror = () => (script.remove(), reject(new Error(`frames/${filename} could not be loaded`)));
    document.head.append(script);
  });
}

async function loadFrameRecord(index) {
  const chunkIndex = Math.floor(index / review.framesPerChunk);
  if (!chunkPromises.has(chunkIndex)) chunkPromises.set(chunkIndex, loadListScript(`records_${chunkIndex}.js`));
  const promise = chunkPromises.get(chunkIndex);
  promise.catch(() => chunkPromises.delete(chunkIndex));
  if (chunkPromises.size > MAX_CACHED_CHUNKS) chunkPromises.delete(chunkPromises.keys().next().value);
  return { ...(await promise)[index % review.framesPerChunk], index };
}

// Return the record of the first frame that has an image with the key `source`, or null if there is none.
async function findFrameRecord(source) {
  if (!review.storedFrameCount) return null;
  frameIndicesPromise ??= loadListScript("sources.js").then(
    (sources) => new Map(sources.flatMap((keys, index) => keys.map((key) => [key, index])).reverse()),
  );
  const index = (await frameIndicesPromise).get(source);
  return index === undefined ? null : loadFrameRecord(index);
}

// Resolve when `element` fires `eventName`, and reject if it fails to load `url`.
const waitForMedia = (element, eventName, url) =>
  new Promise((resolve, reject) => {
    element[`on${eventName}`] = resolve;
    element.onerror = () => reject(new Error(`${url} could not be loaded`));
  });

async function decodeSegmentFrame(url, timeS, [width, height]) {
  if (segmentVideo?.dataset.url !== url) {
    const element = (segmentVideo ??= Object.assign(createElement("video"), { muted: true, preload: "auto" }));
    delete element.dataset.url;
    URL.revokeObjectURL(element.src);
    // A blob is seekable even if the server ignores Range requests.
    element.src = location.protocol === "file:" ? url : URL.createObjectURL(await (await fetch(url)).blob());
    await waitForMedia(element, "loadeddata", url);
    element.dataset.url = url;
  }
  segmentVideo.currentTime = timeS;
  await waitForMedia(segmentVideo, "seeked", url);
  const canvas = createElement("canvas", { width, height });
  canvas.getContext("2d").drawImage(segmentVideo, 0, 0, width, height);
  return canvas;
}

// Return the pixels of one camera's `image` in a frame record, as an element that a canvas can draw.
async function loadFramePixels(image) {
  const url = `frames/${image.file}`;
  if (image.seek_s) {
    return (segmentQueue = segmentQueue.catch(() => {}).then(() => decodeSegmentFrame(url, image.seek_s, image.size)));
  }
  const element = createElement("img", { src: url });
  await waitForMedia(element, "load", url);
  return element;
}

// Map a normalised point from `camera` to the other camera of the frame `record`.
function mapToOtherCamera(record, camera, [x, y]) {
  const [[a, b, c], [d, e, f], [g, h, i]] = record.homography;
  const matrix = new DOMMatrix([a, d, 0, g, b, e, 0, h, 0, 0, 1, 0, c, f, 0, i]);
  const point = (camera === "visible" ? matrix : matrix.inverse()).transformPoint({ x, y });
  return [point.x / point.w, point.y / point.w];
}

// Return a normalised `box` of `camera` in the other camera, or null if the frame has only one.
function mapBoxToOtherCamera(record, camera, [x, y, width, height]) {
  if (!record.homography) return null;
  const [centre, right, below] = [
    [x, y],
    [x + width, y],
    [x, y + height],
  ].map((point) => mapToOtherCamera(record, camera, point));
  return [...centre, ...[0, 1].map((axis) => Math.hypot(right[axis] - centre[axis], below[axis] - centre[axis]))];
}

function getManualBox({ anchor: { box }, marks: [mark] }) {
  const scale = Math.max(0, ...listValues(mark, "scale")) || 1;
  return [box[0], box[1], box[2] * scale, box[3] * scale];
}

// Return a member's box in each camera of the frame `record` that sees it.
function getMemberBoxes(member, record) {
  if (member.target) return record.detections[member.track.track_id] ?? {};
  const [{ camera }, box] = [member.anchor, getManualBox(member)];
  const otherBox = record.aligned && mapBoxToOtherCamera(record, camera, box);
  const isInView = otherBox && otherBox.slice(0, 2).every((value) => value >= 0 && value < 1);
  return { [camera]: box, ...(isInView && { [CAMERAS.find((name) => name !== camera)]: otherBox }) };
}

function drawBox(context, [x, y, width, height], colour, pixelRatio = 1) {
  const margin = 4 * pixelRatio;
  for (const [strokeStyle, lineWidth] of [
    ["#000", 4],
    [colour, 2],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth: lineWidth * pixelRatio });
    context.strokeRect(x - width / 2 - margin, y - height / 2 - margin, width + 2 * margin, height + 2 * margin);
  }
}

// Return a canvas with a manual mark's crops. Its `ready` property is a promise that resolves once they are drawn.
function createManualCrops(member) {
  const canvas = createElement("canvas", { width: CROP_SIDE_PX, height: CROP_SIDE_PX, role: "img" });
  const drawCrops = async () => {
    const record = await loadFrameRecord(member.track.frame_index);
    const boxes = getMemberBoxes(member, record);
    const cameras = CAMERAS.filter((camera) => boxes[camera]);
    const elements = await Promise.all(cameras.map((camera) => loadFramePixels(record[camera])));
    canvas.width = CROP_SIDE_PX * cameras.length;
    const context = canvas.getContext("2d");
    for (const [index, camera] of cameras.entries()) {
      const [x, y, width, height] = boxes[camera].map((value, axis) => value * record[camera].size[axis % 2]);
      const [span, left] = [CROP_TO_BOX_RATIO * Math.max(width, height), index * CROP_SIDE_PX];
      context.drawImage(elements[index], x - span / 2, y - span / 2, span, span, left, 0, CROP_SIDE_PX, CROP_SIDE_PX);
      const [centre, scale] = [CROP_SIDE_PX / 2, CROP_SIDE_PX / span];
      drawBox(context, [left + centre, centre, width * scale, height * scale], "#ff0");
    }
  };
  canvas.ready = drawCrops().catch((error) => showMessage(`${error.message}.`));
  return canvas;
}

// Return an element that shows a member's crops.
function createCrops(member, attributes = {}) {
  return member.target
    ? createElement("img", { ...attributes, src: `crops/${member.track.track_id}.jpg`, alt: "Crops" })
    : Object.assign(createManualCrops(member), { className: attributes.class ?? "", ariaLabel: "Crops" });
}

// Interpolate a grid of review/position_grid.py at a normalised point. Returns the ray's `offsetM`, east and north,
// which is null without a position, and its `direction`, `errorM`, `bearingErrorDeg` and `method`.
function interpolateGrid({ columns, nodes, methods }, [x, y]) {
  const [[column, xWeight], [row, yWeight]] = [
    [x, columns],
    [y, nodes.length / columns],
  ].map(([value, count]) => {
    const index = Math.min(Math.max(Math.floor(value * (count - 1)), 0), count - 2);
    return [index, value * (count - 1) - index];
  });
  const corners = [0, 1, columns, columns + 1].map((offset) => nodes[row * columns + column + offset]);
  const weights = [1 - yWeight, yWeight].flatMap((weight) => [weight * (1 - xWeight), weight * xWeight]);
  const [east, north, inverseDepth, errorM, bearingErrorDeg] = [0, 1, 2, 3, 4].map((field) =>
    corners.reduce((sum, node, index) => sum + weights[index] * node[field], 0),
  );
  return {
    offsetM: corners.every((node) => node[2]) ? [east, north].map((value) => (1000 * value) / inverseDepth) : null,
    direction: [east, north].map((value) => value / (Math.hypot(east, north) || 1)),
    errorM,
    bearingErrorDeg,
    method: methods[corners[weights.indexOf(Math.max(...weights))][5]],
  };
}

// Return the MGRS reference of a point `offsetM` from the grid's origin, or null if no stored square contains it.
function formatMgrs({ mgrsSquares }, [east, north]) {
  for (const { prefix, matrix } of mgrsSquares) {
    const metres = matrix.map((row) => Math.floor(row[0] * east + row[1] * north + row[2]));
    if (metres.every((value) => value >= 0 && value < 1e5)) {
      return prefix + metres.map((value) => String(value).padStart(5, "0")).join("");
    }
  }
  return null;
}

// Return the CSV fields of a normalised point's position, or of its bearing if the distance is unknown.
function locatePoint(grid, point, time) {
  const { offsetM, direction, errorM, bearingErrorDeg, method } = interpolateGrid(grid, point);
  const round = (value, digits) => Number(value.toFixed(digits));
  const [latitude, longitude] = grid.origin.map((degrees) => round(degrees, 7));
  const convertToDegrees = ([east, north]) => [
    round(wrapLongitude(longitude + east * grid.degreesPerMetre[0]), 7),
    round(latitude + north * grid.degreesPerMetre[1], 7),
  ];
  const aircraft = { aircraft_latitude_deg: latitude, aircraft_longitude_deg: longitude };
  if (offsetM) {
    const [longitude_deg, latitude_deg] = convertToDegrees(offsetM);
    const mgrs = formatMgrs(grid, offsetM);
    return { ...aircraft, latitude_deg, longitude_deg, error_m: round(errorM, 1), mgrs, position_from: method };
  }
  const end = convertToDegrees(direction.map((value) => value * review.bearingLineLengthM));
  const line = [[longitude, latitude], end];
  const edge = 180 * Math.sign(longitude);
  const cutLatitude = latitude + ((end[1] - latitude) * (edge - longitude)) / wrapLongitude(end[0] - longitude);
  return {
    ...aircraft,
    bearing_deg: round((Math.atan2(...direction) / toRadians(1) + 360) % 360, 1),
    bearing_error_deg: round(bearingErrorDeg, 1),
    bearing_from_latitude_deg: latitude,
    bearing_from_longitude_deg: longitude,
    bearing_time: time,
    bearing_lines:
      Math.abs(end[0] - longitude) > 180
        ? [
            [line[0], [edge, cutLatitude]],
            [[-edge, cutLatitude], end],
          ]
        : [line],
  };
}

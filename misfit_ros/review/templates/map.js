// The SVG map. It loads no tiles, so no position is sent to a server. Map units are Mercator metres east and south of
// the first feature, and the overlay of pins, labels and graticule is redrawn in pixels for each view.
const EARTH_RADIUS_M = 6371008.8;
const COURSE_LINE_DURATION_S = 10;
const MIN_METRES_PER_PIXEL = 0.02;
const MIN_FITTED_EXTENT_M = 40;
const PIN_HIT_RADIUS_PX = 22;
const LABEL_CELL_PX = 8;
const MAX_MAP_LABELS = 300;
const MAP_REDRAW_DELAY_MS = 200;
const PIN_KINDS = ["person", "unsure", "clue", "unchecked", "not"]; // by descending priority

const toRadians = (degrees) => (degrees * Math.PI) / 180;
const wrapLongitude = (degrees) => ((((degrees + 180) % 360) + 360) % 360) - 180;
const getPinKind = (entry) => getVerdict(entry) || "unchecked";
const formatPathData = (lines) =>
  lines.map((line) => `M${line.map((point) => point.map((value) => value.toFixed(2))).join(" ")}`).join("");

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A spherical Mercator projection whose scale is true at its origin.
class MercatorProjection {
  constructor([longitude, latitude]) {
    this.longitude = longitude;
    this.radiusM = EARTH_RADIUS_M * Math.cos(toRadians(latitude));
    this.northing = Math.asinh(Math.tan(toRadians(latitude)));
  }

  project([longitude, latitude]) {
    const northing = Math.asinh(Math.tan(toRadians(latitude)));
    return [
      toRadians(wrapLongitude(longitude - this.longitude)) * this.radiusM,
      (this.northing - northing) * this.radiusM,
    ];
  }

  unproject([x, y]) {
    const latitude = Math.atan(Math.sinh(this.northing - y / this.radiusM));
    return [wrapLongitude(this.longitude + x / this.radiusM / toRadians(1)), latitude / toRadians(1)];
  }

  getUnitsPerMetre(latitude) {
    return this.radiusM / EARTH_RADIUS_M / Math.cos(toRadians(latitude));
  }
}

// Return the largest of 1, 2 or 5 times a power of ten that does not exceed `limit`.
function roundDownToStep(limit) {
  const power = 10 ** Math.floor(Math.log10(limit));
  return power * ([5, 2].find((factor) => factor * power <= limit) ?? 1);
}

// Return the distance from `point` to the segment from `start` to `end`.
function measureSegmentDistance([x, y], [start, end]) {
  const [dx, dy] = [end[0] - start[0], end[1] - start[1]];
  const fraction = Math.min(Math.max(((x - start[0]) * dx + (y - start[1]) * dy) / (dx * dx + dy * dy || 1), 0), 1);
  return Math.hypot(x - start[0] - fraction * dx, y - start[1] - fraction * dy);
}

class MapView {
  constructor(svg, features) {
    this.svg = svg;
    const getLines = ({ type, coordinates }) => (type === "Polygon" ? coordinates : [coordinates]);
    this.projection = new MercatorProjection(getLines(features[0].geometry)[0][0]);
    this.shapes = features.map(({ geometry, properties }) => {
      const lines = getLines(geometry).map((line) => line.map((point) => this.projection.project(point)));
      const className = geometry.type === "Polygon" ? "map-area" : "map-line";
      const attributes = { class: className, color: properties.stroke, "data-layer": properties.layer };
      const element = createSvgElement("path", { ...attributes, d: formatPathData(lines) });
      $("#map-layers").append(element);
      return { properties, lines, element };
    });
    this.selectedEntry = this.cursor = null;
    this.isFitted = true;
    this.pins = [];
    this.bearings = [];
  }

  convertToPixels([x, y]) {
    return [
      (x - this.centre[0]) / this.unitsPerPixel + this.width / 2,
      (y - this.centre[1]) / this.unitsPerPixel + this.height / 2,
    ];
  }

  convertToMapUnits([x, y]) {
    return [
      this.centre[0] + (x - this.width / 2) * this.unitsPerPixel,
      this.centre[1] + (y - this.height / 2) * this.unitsPerPixel,
    ];
  }

  isInView([x, y]) {
    return x >= 0 && y >= 0 && x <= this.width && y <= this.height;
  }

  // Read the entries and the element's size again, and redraw.
  refresh() {
    ({ width: this.width, height: this.height } = this.svg.getBoundingClientRect());
    [this.pins, this.bearings] = [[], []];
    for (const entry of listEntries()) {
      const kind = getPinKind(entry);
      if (hasPosition(entry)) this.pins.push({ entry, kind, point: this.projection.project(getCoordinates(entry)) });
      for (const line of getBearingLines(entry)) {
        this.bearings.push({ entry, kind, line: line.map((point) => this.projection.project(point)) });
      }
    }
    this.pins.sort((first, second) => PIN_KINDS.indexOf(first.kind) - PIN_KINDS.indexOf(second.kind));
    if (this.isFitted) this.fitView();
    else this.draw();
  }

  // Show all shapes and pins. Bearings are left out, because their length is arbitrary.
  fitView() {
    const points = [...this.shapes.flatMap((shape) => shape.lines.flat()), ...this.pins.map((pin) => pin.point)];
    const [min, max] = [Math.min, Math.max].map((select) =>
      points.reduce((bound, point) => [select(bound[0], point[0]), select(bound[1], point[1])]),
    );
    const [width, height] = [0, 1].map((axis) => Math.max(max[axis] - min[axis], MIN_FITTED_EXTENT_M));
    this.centre = [(min[0] + max[0]) / 2, (min[1] + max[1]) / 2];
    this.unitsPerPixel = this.fittedUnitsPerPixel = 1.25 * Math.max(width / this.width, height / this.height);
    this.isFitted = true;
    this.draw();
  }

  // Zoom in by `factor`, and move the ground that was at the pixel `from` to the pixel `to`.
  moveView(from, to, factor = 1) {
    const [x, y] = this.convertToMapUnits(from);
    this.unitsPerPixel = Math.min(
      Math.max(this.unitsPerPixel / factor, MIN_METRES_PER_PIXEL),
      20 * this.fittedUnitsPerPixel,
    );
    this.centre = [
      x - (to[0] - this.width / 2) * this.unitsPerPixel,
      y - (to[1] - this.height / 2) * this.unitsPerPixel,
    ];
    this.isFitted = false;
    this.pendingFrame ??= requestAnimationFrame(() => {
      this.pendingFrame = null;
      this.draw();
    });
  }

  // Zoom about the selected entry if it is in view, and otherwise about the centre.
  zoomView(factor) {
    const pin = this.pins.find(({ entry }) => entry.id === this.selectedEntry?.id);
    const centre = [this.width / 2, this.height / 2];
    this.moveView(
      pin && this.isInView(this.convertToPixels(pin.point)) ? this.convertToPixels(pin.point) : centre,
      centre,
      factor,
    );
  }

  draw() {
    if (!this.width || !this.height) return;
    const camera = $("[name=map-camera]:checked").value;
    for (const { properties, element } of this.shapes) {
      element.toggleAttribute("hidden", (properties.camera ?? camera) !== camera);
    }
    $("#map-layers").setAttribute(
      "transform",
      `translate(${this.convertToPixels([0, 0])}) scale(${1 / this.unitsPerPixel})`,
    );
    const pins = this.pins
      .map((pin) => ({ ...pin, pixel: this.convertToPixels(pin.point) }))
      .filter((pin) => this.isInView(pin.pixel));
    this.drawGraticule();
    this.drawPins(pins);
    this.drawLabels(pins);
    if (this.cursor) this.describeCursor();
  }

  // Draw lines of latitude and longitude with their values, and the scale bar.
  drawGraticule() {
    const [longitude, latitude] = this.projection.unproject(this.centre);
    const metresPerPixel = this.unitsPerPixel / this.projection.getUnitsPerMetre(latitude);
    const elements = [];
    for (const [axis, centreDeg, radiusM, spacingPx] of [
      [0, longitude, EARTH_RADIUS_M * Math.cos(toRadians(latitude)), 200],
      [1, latitude, EARTH_RADIUS_M, 150],
    ]) {
      const stepDeg = roundDownToStep((spacingPx * metresPerPixel) / radiusM / toRadians(1));
      for (let index = -8; index <= 8; index++) {
        const degrees = (Math.round(centreDeg / stepDeg) + index) * stepDeg;
        const [x, y] = this.convertToPixels(this.projection.project(axis ? [longitude, degrees] : [degrees, latitude]));
        if (!this.isInView([x, y]) || (axis && Math.abs(degrees) >= 90)) continue;
        elements.push(createSvgElement("path", { d: axis ? `M0 ${y}H${this.width}` : `M${x} 0V${this.height}` }));
        const label = `${wrapLongitude(degrees).toFixed(Math.max(Math.ceil(-Math.log10(stepDeg) - 1e-6), 0))}°`;
        if (axis ? y > 30 : x < this.width - 7 * label.length) {
          elements.push(createSvgElement("text", axis ? { x: 3, y: y - 3 } : { x: x + 3, y: 12 }, label));
        }
      }
    }
    $("#map-graticule").replaceChildren(...elements);
    const scaleM = roundDownToStep((metresPerPixel * this.width) / 3);
    $("#scale").textContent = scaleM < 1000 ? `${scaleM} m` : `${scaleM / 1000} km`;
    $("#scale").style.width = `${scaleM / metresPerPixel}px`;
  }

  // Draw the bearings and `pins`, with one path for each style and kind, so that thousands remain quick.
  drawPins(pins) {
    const elements = [];
    for (const kind of PIN_KINDS.toReversed()) {
      const attributes = { color: exportConfig.colours[kind], "data-kind": kind };
      const [dots, courses] = [[], []];
      for (const { entry, pixel } of pins.filter((pin) => pin.kind === kind)) {
        const { latitude_deg, error_m, speed_m_s, course_deg } = entry.bestTrack;
        const pixelsPerMetre = this.projection.getUnitsPerMetre(latitude_deg) / this.unitsPerPixel;
        const isSelected = entry.id === this.selectedEntry?.id;
        const circle = { ...attributes, cx: pixel[0], cy: pixel[1] };
        dots.push([pixel, pixel]);
        if (isSelected || isExported(entry)) {
          elements.push(createSvgElement("circle", { ...circle, class: "map-error", r: error_m * pixelsPerMetre }));
        }
        if (isSelected) elements.push(createSvgElement("circle", { ...circle, class: "map-selection", r: 10 }));
        if (speed_m_s) {
          const [length, angle] = [COURSE_LINE_DURATION_S * speed_m_s * pixelsPerMetre, toRadians(course_deg)];
          courses.push([pixel, [pixel[0] + length * Math.sin(angle), pixel[1] - length * Math.cos(angle)]]);
        }
      }
      const bearings = this.bearings
        .filter((bearing) => bearing.kind === kind)
        .map(({ line }) => line.map((point) => this.convertToPixels(point)));
      const linesByClass = { "map-bearing": bearings, "map-line": courses, "map-dot-outline": dots, "map-dot": dots };
      for (const [className, lines] of Object.entries(linesByClass)) {
        if (lines.length)
          elements.push(createSvgElement("path", { ...attributes, class: className, d: formatPathData(lines) }));
      }
    }
    if (this.cursor) {
      elements.push(
        createSvgElement("path", { class: "map-cursor", d: `M${this.convertToPixels(this.cursor)}m-8 0h16m-8 -8v16` }),
      );
    }
    $("#map-pins").replaceChildren(...elements);
  }

  // Number the selected entry, the other `pins`, the bearings and the gaps, in that order, wherever there is room.
  drawLabels(pins) {
    const candidates = [
      ...[...pins.filter(({ entry }) => entry.id === this.selectedEntry?.id), ...pins].map(({ entry, pixel }) => [
        entry,
        pixel,
      ]),
      ...this.bearings.map(({ entry, line }) => {
        const [start, end] = line.map((point) => this.convertToPixels(point));
        const fraction = Math.min(60 / Math.hypot(end[0] - start[0], end[1] - start[1]), 1);
        return [entry, start.map((value, axis) => value + fraction * (end[axis] - value))];
      }),
    ].map(([entry, pixel]) => ({ text: `#${entry.id}`, pixel, className: "map-entry-label" }));
    for (const { properties } of this.listDisplayedGaps()) {
      const pixel = this.convertToPixels(this.projection.project([properties.longitude_deg, properties.latitude_deg]));
      candidates.push({ text: `Gap ${properties.number}`, pixel, className: "map-gap-label" });
    }
    const [occupiedCells, labels] = [new Set(), new Map()];
    for (const { text, pixel, className } of candidates) {
      if (labels.size >= MAX_MAP_LABELS) break;
      if (labels.has(text) || !this.isInView(pixel)) continue;
      const [width, y] = [LABEL_CELL_PX * text.length, pixel[1] + 4];
      for (const x of className === "map-gap-label" ? [pixel[0] - width / 2] : [pixel[0] + 12, pixel[0] - 12 - width]) {
        const [column, row] = [x, y].map((value) => Math.round(value / LABEL_CELL_PX));
        const cells = [row - 1, row].flatMap((cellRow) =>
          Array.from({ length: text.length + 1 }, (_, index) => `${column + index},${cellRow}`),
        );
        if (x < 0 || x + width > this.width || cells.some((cell) => occupiedCells.has(cell))) continue;
        for (const cell of cells) occupiedCells.add(cell);
        labels.set(text, createSvgElement("text", { x, y, class: className }, text));
        break;
      }
    }
    $("#map-labels").replaceChildren(...labels.values());
  }

  listDisplayedGaps() {
    return this.shapes.filter(({ properties, element }) => isGap(properties) && !element.hasAttribute("hidden"));
  }

  // Return the entry whose pin, or else whose bearing, is nearest to `pixel` and within PIN_HIT_RADIUS_PX; else null.
  findEntry(pixel) {
    const point = this.convertToMapUnits(pixel);
    for (const candidates of [this.pins, this.bearings]) {
      let [nearest, minDistance] = [null, PIN_HIT_RADIUS_PX * this.unitsPerPixel];
      for (const candidate of candidates) {
        const distance = measureSegmentDistance(point, candidate.line ?? [candidate.point, candidate.point]);
        if (distance < minDistance) [nearest, minDistance] = [candidate.entry, distance];
      }
      if (nearest) return nearest;
    }
    return null;
  }

  // Open the entry at `pixel`, or else move the cursor there.
  handleTap(pixel) {
    const entry = this.findEntry(pixel);
    if (entry) return openTarget(entry);
    this.cursor = this.convertToMapUnits(pixel);
    this.draw();
  }

  // Show the cursor's coordinates, and describe the displayed gap that contains it.
  describeCursor() {
    const [longitude, latitude] = this.projection.unproject(this.cursor);
    const gap = this.listDisplayedGaps().find(({ element }) => element.isPointInFill(new DOMPoint(...this.cursor)));
    const gapText = gap ? ` ${gap.properties.title}: ${gap.properties.description}` : "";
    const text = `${latitude.toFixed(6)}, ${longitude.toFixed(6)} (WGS 84).${gapText}`;
    if ($("#map-position").textContent !== text) $("#map-position").textContent = text; // it is a live region
  }
}

// Pan `view` with one pointer or the arrow keys, and zoom it with two pointers, the wheel, or + and -.
function bindMapGestures(view) {
  const { svg } = view;
  bindPanZoom(svg, view);
  svg.onkeydown = (event) => {
    const shift = { ArrowLeft: [60, 0], ArrowRight: [-60, 0], ArrowUp: [0, 60], ArrowDown: [0, -60] }[event.key];
    const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
    if (!(shift || factor) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (shift) view.moveView([0, 0], shift);
    else view.zoomView(factor);
  };
  for (const button of document.querySelectorAll("#map-tools [data-zoom]")) {
    button.onclick = () => view.zoomView(Number(button.dataset.zoom));
  }
  $("#map-fit").onclick = () => view.fitView();
  $("#map-cameras").onchange = () => view.draw();
}

const mapView = mapFeatures.length ? new MapView($("#map"), mapFeatures) : null;
let mapRefreshTimer = null;

// Refresh the map once changes have paused, so that the time of a mark does not grow with the number of pins.
// An open dialog hides the map, and dispatches "marks" when it closes.
function scheduleMapRefresh() {
  clearTimeout(mapRefreshTimer);
  mapRefreshTimer = setTimeout(() => $("dialog[open]") || mapView.refresh(), MAP_REDRAW_DELAY_MS);
}

function selectMapEntry(entry) {
  if (!mapView) return;
  mapView.selectedEntry = entry;
  scheduleMapRefresh();
}

if (mapView) {
  bindMapGestures(mapView);
  new ResizeObserver(() => mapView.refresh()).observe($("#map-frame"));
  document.addEventListener("marks", scheduleMapRefresh);
}

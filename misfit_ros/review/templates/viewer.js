// The frame viewer: both cameras of any frame with linked zoom, where a click adds a manual mark.
const viewerDialog = $("#viewer");
const MAX_SCREEN_PX_PER_PIXEL = 16;
const MIN_HIT_RADIUS_PX = 12;
const PERSON_SIZE_M = 1.5;
const UNLOCATED_BOX_SCREEN_PX = 28;
const BOX_SCALE_STEP = 1.25;

// The state of the viewer. The `leader` camera shows the normalised `centre` at `zoom` times the scale at which its
// whole image fits, and the other camera follows it.
const viewer = { index: 0, record: null, leader: "visible", centre: [0.5, 0.5], zoom: 1, selected: null };

class FramePane {
  constructor(camera) {
    this.camera = camera;
    this.canvas = $(`#${camera}-pane canvas`);
    this.pixels = null;
    bindPanZoom(this.canvas, this);
    new ResizeObserver(drawViewer).observe(this.canvas);
  }

  get image() {
    return viewer.record?.[this.camera];
  }

  get size() {
    return [this.canvas.clientWidth, this.canvas.clientHeight];
  }

  get fitScale() {
    return Math.min(...this.size.map((length, axis) => length / this.image.size[axis]));
  }

  // Return the normalised `centre`, and the `extent` of the whole image in screen pixels.
  getView() {
    let [centre, scale] = [[0.5, 0.5], this.fitScale];
    if (viewer.leader === this.camera) [centre, scale] = [viewer.centre, scale * viewer.zoom];
    else if (viewer.zoom > 1 && viewer.record.homography) {
      const { extent } = panes[viewer.leader].getView();
      const box = mapBoxToOtherCamera(viewer.record, viewer.leader, [...viewer.centre, 1 / extent[0], 1 / extent[1]]);
      [centre, scale] = [box.slice(0, 2), 1 / Math.sqrt(box[2] * box[3] * this.image.size[0] * this.image.size[1])];
    }
    return { centre, extent: this.image.size.map((length) => length * scale) };
  }

  convertToImage(pixel) {
    const { centre, extent } = this.getView();
    return pixel.map((value, axis) => centre[axis] + (value - this.size[axis] / 2) / extent[axis]);
  }

  convertBoxToScreen(box) {
    const { centre, extent } = this.getView();
    return box.map((value, axis) =>
      axis < 2 ? (value - centre[axis]) * extent[axis] + this.size[axis] / 2 : value * extent[axis - 2],
    );
  }

  // Zoom in by `factor`, and move the point that was at the pixel `from` to the pixel `to`.
  moveView(from, to, factor = 1) {
    if (!this.image) return;
    const [point, scale] = [this.convertToImage(from), this.getView().extent[0] / this.image.size[0]];
    viewer.leader = this.camera;
    viewer.zoom = Math.max(Math.min(scale * factor, MAX_SCREEN_PX_PER_PIXEL) / this.fitScale, 1);
    if (viewer.zoom < 1.001) viewer.zoom = 1;
    const { extent } = this.getView();
    viewer.centre = point.map((value, axis) =>
      viewer.zoom > 1 ? Math.min(Math.max(value - (to[axis] - this.size[axis] / 2) / extent[axis], 0), 1) : 0.5,
    );
    viewer.pendingDraw ??= requestAnimationFrame(drawViewer);
  }

  // Return the listed members that this camera sees in the frame, each with its box on the screen.
  listBoxes() {
    const { record } = viewer;
    const members = [
      ...Object.keys(record.detections).map((trackId) => membersByTrackId.get(Number(trackId))),
      ...CAMERAS.flatMap((camera) => manualMembersBySource.get(record[camera]?.source) ?? []),
    ];
    return members
      .map((member) => ({ member, box: member?.entry && getMemberBoxes(member, record)[this.camera] }))
      .filter(({ box }) => box)
      .map(({ member, box }) => ({ member, box: this.convertBoxToScreen(box) }));
  }

  draw() {
    [this.canvas.width, this.canvas.height] = this.size.map((length) => Math.round(length * devicePixelRatio));
    if (!this.image || !this.pixels) return;
    const context = this.canvas.getContext("2d");
    Object.assign(context, { imageSmoothingQuality: "high", font: "700 14px system-ui", lineJoin: "round" });
    context.scale(devicePixelRatio, devicePixelRatio);
    context.drawImage(this.pixels, ...this.convertBoxToScreen([0, 0, 1, 1]));
    for (const { member, box } of this.listBoxes()) {
      const colour = exportConfig.colours[member.entry.verdict || "unchecked"];
      const label = [`#${member.entry.id}`, box[0] + box[2] / 2 + 8, box[1] - box[3] / 2];
      drawBox(context, box, member === viewer.selected ? "#ff0" : colour);
      Object.assign(context, { strokeStyle: "#000", lineWidth: 3, fillStyle: colour }).strokeText(...label);
      context.fillText(...label);
    }
  }

  // Select the box at `pixel`, or else add a manual mark there.
  handleTap(pixel) {
    if (!this.image || !this.pixels || viewer.isLoading || isRepeatedInput(viewer.openedMs)) return;
    const point = this.convertToImage(pixel);
    const isHit = ({ box }) =>
      pixel.every((value, axis) => Math.abs(value - box[axis]) < Math.max(box[axis + 2] / 2, MIN_HIT_RADIUS_PX));
    viewer.selected = this.listBoxes().find(isHit)?.member;
    if (!viewer.selected && point.every((value) => value >= 0 && value <= 1)) {
      const sidePx = this.estimatePersonSizePx(point);
      const box = [...point, ...this.image.size.map((length) => sidePx / length)].map((value) => +value.toFixed(5));
      const anchor = { source: this.image.source, camera: this.camera, box, isManual: true };
      viewer.selected = membersByMarkKey.get(getMarkKey(anchor)) ?? addManualMember(anchor, viewer.record);
      applyEdits(buildEdits([viewer.selected], { verdict: $("[name=mark-kind]:checked").value }));
    }
    drawViewer();
  }

  // Return a person's size in image pixels at a normalised point: from the range if known, and else from the zoom.
  estimatePersonSizePx([x, y]) {
    const [width] = this.image.size;
    const [here, beside] = [x, x + 1 / width].map(
      (column) => this.image.grid && interpolateGrid(this.image.grid, [column, y]).offsetM,
    );
    return here && beside
      ? Math.min(Math.max(PERSON_SIZE_M / Math.hypot(beside[0] - here[0], beside[1] - here[1]), 6), width / 2)
      : (UNLOCATED_BOX_SCREEN_PX * width) / this.getView().extent[0];
  }
}

const getCheckedAnchor = () => ({ source: viewer.record.thermal.source, camera: "thermal", box: null });

function drawViewer() {
  cancelAnimationFrame(viewer.pendingDraw);
  viewer.pendingDraw = null;
  if (!viewerDialog.open || !viewer.record) return;
  const [{ record }, entry] = [viewer, viewer.selected?.entry];
  $("#selection").hidden = !entry;
  $("#viewer-hint").hidden = Boolean(entry);
  if (entry) {
    $("#selection-text").textContent =
      `${VERDICT_LABELS[entry.verdict] ?? "Not checked"} #${entry.id}: ${formatPosition(entry)}`;
    for (const button of $("#selection").querySelectorAll(".manual-only"))
      button.hidden = Boolean(viewer.selected.target);
  }
  const checkedValues = record.thermal ? listValues(marks[getMarkKey(getCheckedAnchor())], "checked") : [];
  $("#frame-checked").checked = checkedValues.length > 0 && checkedValues.every(Boolean);
  $("#frame-checked").disabled = !record.thermal;
  for (const pane of Object.values(panes)) pane.draw();
}

async function displayFrame(index) {
  const record = await loadFrameRecord(index);
  const pixels = await Promise.all(CAMERAS.map((camera) => record[camera] && loadFramePixels(record[camera])));
  if (!record[viewer.leader]) {
    Object.assign(viewer, { leader: CAMERAS.find((camera) => record[camera]), centre: [0.5, 0.5], zoom: 1 });
  }
  viewer.record = record;
  for (const [cameraIndex, camera] of CAMERAS.entries()) {
    const [image, figure] = [record[camera], $(`#${camera}-pane`)];
    panes[camera].pixels = pixels[cameraIndex];
    figure.hidden = !image;
    if (!image) continue;
    const warnings = [!image.searched && "Not searched.", record.homography && !record.aligned && "Not aligned."];
    figure.querySelector(".source").textContent = formatSource({ ...image, source: image.name });
    figure.querySelector("strong").textContent = warnings.filter(Boolean).join(" ");
  }
  $("#viewer-message").textContent = record.visible || record.thermal ? "" : "Neither camera has an image.";
}

// Show the frame `index`. Requests that arrive while a frame is loading are coalesced into the last one.
async function showFrame(index) {
  viewer.index = Math.min(Math.max(index, 0), review.storedFrameCount - 1);
  $("#frame-slider").value = viewer.index;
  if (viewer.isLoading) return;
  viewer.isLoading = true;
  for (let displayedIndex = null; displayedIndex !== viewer.index;) {
    displayedIndex = viewer.index;
    await displayFrame(displayedIndex).catch((error) => {
      viewer.record = null;
      for (const pane of Object.values(panes)) pane.draw();
      $("#viewer-message").textContent = `${error.message}.`;
    });
    $("#viewer-title").textContent = `Frame ${displayedIndex + 1} of ${review.storedFrameCount}`;
    drawViewer();
  }
  viewer.isLoading = false;
}

function stepFrame(step) {
  viewer.selected = null;
  showFrame(viewer.index + step);
}

// Open the viewer at the frame in which `member` is clearest, zoomed in on it, or else at the last frame viewed.
async function openViewer(member = null) {
  Object.assign(viewer, { selected: member, zoom: 1, centre: [0.5, 0.5], openedMs: performance.now() });
  detailDialog.close();
  if (!viewerDialog.open) viewerDialog.showModal();
  $("#panes").focus();
  await showFrame(member?.track.frame_index ?? viewer.index);
  const pane = panes[member?.anchor.camera];
  if (!pane?.image) return;
  const [x, y, width, height] = pane.convertBoxToScreen(member.anchor.box);
  const centre = pane.size.map((length) => length / 2);
  pane.moveView([x, y], centre, Math.min(...centre) / (CROP_TO_BOX_RATIO * Math.max(width, height)));
}

// Zoom by `factor` and pan by `shift` screen pixels.
function moveLeaderView(factor, shift = [0, 0]) {
  const pane = panes[viewer.leader];
  const centre = pane?.size.map((length) => length / 2);
  pane?.moveView(centre, [centre[0] + shift[0], centre[1] + shift[1]], factor);
}

function handleViewerKey(event) {
  const shift = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] }[event.key];
  const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
  const pane = panes[viewer.leader];
  if (isUndoShortcut(event)) undoInViewer();
  else if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("[type=radio]")) return;
  else if (shift && (event.shiftKey || !shift[0])) moveLeaderView(1, shift);
  else if (shift) stepFrame(-Math.sign(shift[0]));
  else if (factor) moveLeaderView(factor);
  else if (event.key.toLowerCase() === "m" && !event.repeat) pane?.handleTap(pane.size.map((length) => length / 2));
  else return;
  event.preventDefault();
}

// Undo the last step, and show the frame that it changed.
async function undoInViewer() {
  const [mark] = undoLastStep();
  const record = mark && (await findFrameRecord(mark.source));
  if (record && viewer.record?.[mark.camera]?.source !== mark.source) showFrame(record.index);
}

const panes = Object.fromEntries(CAMERAS.map((camera) => [camera, new FramePane(camera)]));
viewerDialog.onkeydown = handleViewerKey;
$("#open-viewer").onclick = () => openViewer();
$("#viewer-close").onclick = () => viewerDialog.close();
$("#viewer-undo").onclick = undoInViewer;
$("#previous-frame").onclick = () => stepFrame(-1);
$("#next-frame").onclick = () => stepFrame(1);
$("#frame-slider").oninput = ({ target }) => stepFrame(Number(target.value) - viewer.index);
$("#frame-checked").onchange = ({ target }) =>
  viewer.record && applyEdits([[getOrCreateMark(getCheckedAnchor()), "checked", target.checked]]);
$("#open-selection").onclick = () => openTarget(viewer.selected.entry);
$("#delete-selection").onclick = () => applyEdits(buildEdits([viewer.selected], { verdict: "", note: "" }));
for (const button of document.querySelectorAll("[data-viewer-zoom]")) {
  button.onclick = () => moveLeaderView(Number(button.dataset.viewerZoom));
}
for (const button of document.querySelectorAll("[data-resize]")) {
  button.onclick = () => {
    const scale =
      (getManualBox(viewer.selected)[2] / viewer.selected.anchor.box[2]) * BOX_SCALE_STEP ** button.dataset.resize;
    applyEdits(buildEdits([viewer.selected], { scale: +Math.min(Math.max(scale, 0.05), 20).toFixed(3) }));
  };
}
document.addEventListener("marks", drawViewer);

// The video player, its timeline, and the ring overlay that follows the selected entry.
const video = $("video");
const PREROLL_S = 1.5;
let selectedTracks = [];
let videoDownload = null;

const waitForVideoEvent = (name) => new Promise((resolve) => video.addEventListener(name, resolve, { once: true }));
// Build SVG path data with a timeline bar for a track's member, at a height given by its rank.
const buildTimelineBar = ({ track, rank }) =>
  `M${track.first_s} ${(0.85 * (Math.floor(rank) + 1)) / (targets.length + 1)}H${track.last_s + review.framePeriodS}`;

// Download the whole video into a blob. Seeking is otherwise impossible if the server ignores Range requests.
async function downloadVideo() {
  $("#video-message").textContent = "This server cannot skip within the video, so all of it is being loaded.";
  const response = await fetch(video.currentSrc);
  if (!response.ok) throw new Error(response.statusText);
  video.src = URL.createObjectURL(await response.blob());
  await waitForVideoEvent("loadedmetadata");
  $("#video-message").textContent = "";
}

async function seekVideo(timeS) {
  if (!video.readyState) await waitForVideoEvent("loadedmetadata");
  if (videoDownload || !video.seekable.length || video.seekable.end(0) < video.duration - review.framePeriodS) {
    videoDownload ??= downloadVideo();
    await videoDownload.catch(reportVideoError);
  }
  video.currentTime = timeS;
}

function reportVideoError() {
  $("#video-message").textContent = "The video could not be loaded, so it does not show the chosen moment.";
}

function selectVideoEntry(entry) {
  const members = entry.members.filter((member) => member.target);
  selectedTracks = members.map((member) => member.track);
  $("#selected-bar").setAttribute("d", members.map(buildTimelineBar).join(""));
  return seekVideo(entry.bestTrack.video_s + review.framePeriodS / 2); // mid-frame, or rounding may show the previous frame
}

async function playEntry(entry) {
  await selectVideoEntry(entry);
  $("#player").scrollIntoView({ block: "nearest" });
  await seekVideo(
    Math.max(Math.min(...entry.members.map(({ track }) => track.first_s ?? track.video_s)) - PREROLL_S, 0),
  );
  video.focus();
  video.play().catch(() => {}); // play() rejects if the reviewer pauses immediately
}

// Interpolate the selected entry's trajectory linearly at `timeS`. Returns [time, x, y, radius], with lengths in
// units of the video height, or undefined if the entry is not shown at that time.
function interpolateRing(timeS) {
  const frameTimeS = Math.floor(timeS / review.framePeriodS + 0.01) * review.framePeriodS + 0.002;
  for (const { trajectory } of selectedTracks) {
    const index = trajectory.findLastIndex((row) => row[0] <= frameTimeS);
    if (index < 0 || frameTimeS - trajectory[index][0] > 0.2 + review.framePeriodS / 2) continue;
    const [before, after] = [trajectory[index], trajectory[index + 1]];
    const weight = after && after[0] - before[0] < 0.5 ? (frameTimeS - before[0]) / (after[0] - before[0]) : 0;
    return before.map((value, column) => value + (weight && weight * (after[column] - value)));
  }
}

function drawPlayer() {
  const ring = interpolateRing(video.currentTime);
  $("#playhead").setAttribute("d", `M${video.currentTime} 0V1`);
  $("#timeline").setAttribute("aria-valuenow", video.currentTime.toFixed(1));
  $("#ring").setAttribute("visibility", ring && video.videoHeight ? "visible" : "hidden");
  if (ring && video.videoHeight) {
    $("#overlay").setAttribute("viewBox", `0 0 ${video.videoWidth / video.videoHeight} 1`);
    for (const circle of $("#ring").children) {
      Object.entries({ cx: ring[1], cy: ring[2], r: 1.5 * ring[3] + 0.04 }).forEach((pair) =>
        circle.setAttribute(...pair),
      );
    }
  }
}

function drawWhilePlaying() {
  drawPlayer();
  if (!video.paused) requestAnimationFrame(drawWhilePlaying);
}

$("#bars").setAttribute("d", [...membersByTrackId.values()].map(buildTimelineBar).join(""));
$("#watch").onclick = () => detailDialog.close("play");
detailDialog.addEventListener("toggle", () => detailDialog.open && video.pause());
detailDialog.addEventListener("close", () => {
  const [entry, shouldPlay] = [getDisplayedEntry(), detailDialog.returnValue === "play"];
  detailDialog.returnValue = "";
  if (entry && shouldPlay) $("#viewer")?.close();
  if (entry) (shouldPlay ? playEntry : selectVideoEntry)(entry);
});
for (const name of ["seeking", "seeked", "pause"]) video.addEventListener(name, drawPlayer);
video.addEventListener("play", drawWhilePlaying);
video.addEventListener("error", reportVideoError);
$("#timeline").onclick = (event) => {
  const box = $("#timeline").getBoundingClientRect();
  seekVideo(((event.clientX - box.left) / box.width) * review.durationS);
};
$("#timeline").onkeydown = (event) => {
  const stepS = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (stepS) seekVideo(video.currentTime + stepS);
};
for (const button of document.querySelectorAll("[data-time]")) {
  button.onclick = () => seekVideo(Number(button.dataset.time) + review.framePeriodS / 2);
}

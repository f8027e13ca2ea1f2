// DOM construction and text formatting. Strings are inserted only as text nodes, never parsed as HTML.
const $ = (selector) => document.querySelector(selector);
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const REPEATED_INPUT_MS = 450;

// Return whether an input comes so soon after the display changed at `changedMs` that it is part of a double tap.
const isRepeatedInput = (changedMs) => performance.now() - changedMs < REPEATED_INPUT_MS;
const isUndoShortcut = (event) => (event.ctrlKey || event.metaKey) && !event.shiftKey && event.key === "z";

// Create an HTML element. Falsy children are skipped.
function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child));
  return element;
}

function showMessage(text) {
  $("#message").textContent = text;
}

// Format seconds as M:SS.s.
function formatDuration(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

const formatTime = (time) => time.replace("T", " ").replace(/\.\d+/, "").replace("+00:00", " UTC");
const formatSource = (track) =>
  track.source + (track.file_time_s === null ? "" : ` at ${formatDuration(track.file_time_s)}`);

const formatSize = ({ size_m, size_px }) => (size_m ? `${size_m.toFixed(1)} m` : size_px ? `${size_px} px` : "");
const formatAzimuth = (degrees) => `${String(Math.round(degrees) % 360).padStart(3, "0")}°`;
const formatTimeSuffix = (time) => (time ? `, at ${formatTime(time)}` : "");

function formatBearing(track) {
  const aircraft = `${track.bearing_from_latitude_deg.toFixed(6)}, ${track.bearing_from_longitude_deg.toFixed(6)}`;
  const direction = `${formatAzimuth(track.bearing_deg)} true, within ${Math.ceil(track.bearing_error_deg)}°`;
  return `${direction}, from the aircraft at ${aircraft}${formatTimeSuffix(track.bearing_time)}. The distance is unknown.`;
}

// Describe a target's position with the time at which it held, its motion, and any later bearing.
function formatPosition({ bestTrack }) {
  if (bestTrack.latitude_deg === null) {
    if (bestTrack.bearing_deg !== null) return `No position. Bearing ${formatBearing(bestTrack)}`;
    return bestTrack.aircraft_latitude_deg === null
      ? "No position."
      : `No position. The aircraft was at ${bestTrack.aircraft_latitude_deg}, ${bestTrack.aircraft_longitude_deg}.`;
  }
  const degrees = `${bestTrack.latitude_deg.toFixed(6)}, ${bestTrack.longitude_deg.toFixed(6)}`;
  const gridReference = bestTrack.mgrs?.replace(/^(\d*[A-Z])([A-Z]{2})(\d{5})(\d{5})$/, " ($1 $2 $3 $4)") ?? "";
  const accuracy = `within ${Math.ceil(bestTrack.error_m)} m, from ${bestTrack.position_from}`;
  return [
    `${degrees}${gridReference}, ${accuracy}${formatTimeSuffix(bestTrack.time)}.`,
    bestTrack.speed_m_s !== null &&
      `Moving towards ${formatAzimuth(bestTrack.course_deg)} true at ${bestTrack.speed_m_s.toFixed(1)} m/s.`,
    bestTrack.bearing_deg !== null && `Seen later on bearing ${formatBearing(bestTrack)}`,
  ]
    .filter(Boolean)
    .join(" ");
}

const isMisaligned = (track) => !track.aligned && track.crop_panels.length > 1;

function getWarning(track) {
  if (!track.in_visible_view) return "The visible camera did not see this place.";
  return isMisaligned(track) ? "Not aligned: the crops may show different ground." : "";
}

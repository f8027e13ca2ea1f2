// Pointer and wheel gestures, for the map and the frame viewer.
const TAP_TOLERANCE_PX = 8;

// Call `view.moveView(from, to, factor)` when one pointer drags `element`, two pinch it or the wheel turns, and
// `view.handleTap(pixel)` for a click or tap. Pixels are relative to `element`.
function bindPanZoom(element, view) {
  const pointers = new Map();
  let travelPx = 0;
  const getPixel = (event) => {
    const { left, top } = element.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  };
  const measurePointers = () => {
    const [first, second = first] = pointers.values();
    const centre = [(first[0] + second[0]) / 2, (first[1] + second[1]) / 2];
    return { centre, spread: Math.hypot(first[0] - second[0], first[1] - second[1]) || 1 };
  };
  element.onpointerdown = (event) => {
    if (event.button) return;
    element.setPointerCapture(event.pointerId);
    travelPx = pointers.size ? Infinity : 0;
    pointers.set(event.pointerId, getPixel(event));
  };
  element.onpointermove = (event) => {
    if (!pointers.has(event.pointerId)) return;
    const before = measurePointers();
    pointers.set(event.pointerId, getPixel(event));
    const after = measurePointers();
    travelPx += Math.hypot(after.centre[0] - before.centre[0], after.centre[1] - before.centre[1]);
    view.moveView(before.centre, after.centre, after.spread / before.spread);
  };
  element.onpointerup = element.onpointercancel = (event) => pointers.delete(event.pointerId);
  // A tap acts on "click", because after "pointerup" that click would land on the dialog that the tap opened.
  element.onclick = (event) => travelPx <= TAP_TOLERANCE_PX && view.handleTap(getPixel(event));
  element.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      view.moveView(getPixel(event), getPixel(event), 2 ** -(event.deltaY / (event.deltaMode ? 6 : 200)));
    },
    { passive: false },
  );
}

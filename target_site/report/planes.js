// The slice views. A plane's overlay is a sprite of filled structures, whose boundaries are traced at the screen's resolution.
const OPAQUE_BLACK = new Uint32Array(Uint8Array.of(0, 0, 0, 255).buffer)[0];
const MIN_SIDE_FOR_THICK_LINES_PX = 240;

// Replace filled RGBA pixels by outlines. Black separates structures that touch, so their colors never blend.
function traceOutlines(pixels, width, height, lineWidth) {
  const colors = pixels.slice();
  const getColor = (column, row) => (column < 0 || row < 0 || column >= width || row >= height ? 0 : colors[row * width + column]);
  const listNeighbors = (column, row, distance) => [
    getColor(column + distance, row),
    getColor(column, row + distance),
    getColor(column - distance, row),
    getColor(column, row - distance),
  ];
  for (let index = 0; index < colors.length; index++) {
    if (!colors[index]) continue;
    const [right, below] = listNeighbors(index % width, Math.floor(index / width), 1);
    if ((right && right !== colors[index]) || (below && below !== colors[index])) colors[index] = OPAQUE_BLACK;
  }
  colors.forEach((color, index) => {
    if (!color) return;
    const isNearBoundary = (distance) =>
      distance > 0 &&
      (listNeighbors(index % width, Math.floor(index / width), distance).some((neighbor) => neighbor !== color) ||
        isNearBoundary(distance - 1));
    pixels[index] = isNearBoundary(lineWidth) ? color : 0;
  });
}

function drawOutlines(canvas, sprite, plane, sliceIndex) {
  const { width, height } = canvas;
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.clearRect(0, 0, width, height);
  if (!sprite?.complete || !sprite.naturalWidth || !width || !height) return;
  context.imageSmoothingEnabled = false;
  context.drawImage(sprite, 0, sliceIndex * plane.height, plane.width, plane.height, 0, 0, width, height);
  if (!plane.slice_fractions.length) return; // An older overlay holds boundaries already.
  const imageData = context.getImageData(0, 0, width, height);
  const lineWidth = Math.max(width, height) < MIN_SIDE_FOR_THICK_LINES_PX ? 1 : 2;
  traceOutlines(new Uint32Array(imageData.data.buffer), width, height, lineWidth);
  context.putImageData(imageData, 0, 0);
}

// `getLayer` returns the key of the overlay to show, or "off".
function createPlaneView(plane, getLayer) {
  const figure = document.querySelector("#plane").content.firstElementChild.cloneNode(true);
  const [scanImage, canvas, slider, frame] = ["img", "canvas", "input", ".frame"].map((selector) => figure.querySelector(selector));
  const maxSide = Math.max(plane.width, plane.height);
  const sliceCount = plane.places.length;
  const sprites = new Map();
  figure.querySelector(".title").textContent = plane.title;
  figure.querySelectorAll("b").forEach((edgeLabel, index) => (edgeLabel.textContent = plane.edges[index] ?? ""));
  Object.assign(canvas.parentElement.style, {
    width: `${(100 * plane.width) / maxSide}%`,
    height: `${(100 * plane.height) / maxSide}%`,
  });
  Object.assign(slider, {
    max: sliceCount - 1,
    value: plane.start,
    hidden: sliceCount === 1,
    ariaLabel: `${plane.title} slice`,
  });
  scanImage.src = plane.scan;

  function redraw() {
    const uri = plane[getLayer()];
    if (uri && !sprites.has(uri)) sprites.set(uri, Object.assign(new Image(), { onload: redraw, src: uri }));
    const { width, height } = canvas.getBoundingClientRect();
    Object.assign(canvas, { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) });
    drawOutlines(canvas, sprites.get(uri), plane, slider.valueAsNumber);
    figure.ariaBusy = Boolean(uri) && !sprites.get(uri).complete;
    Object.assign(scanImage.style, { height: `${100 * sliceCount}%`, top: `${-100 * slider.value}%` });
    figure.querySelector(".position").textContent = plane.places[slider.value];
  }

  function stepSlice(offset) {
    slider.stepUp(offset);
    redraw();
  }

  function handleWheel(event) {
    if (sliceCount === 1) return;
    event.preventDefault();
    stepSlice(Math.sign(event.deltaY));
  }

  slider.addEventListener("input", redraw);
  frame.addEventListener("wheel", handleWheel, { passive: false });
  return { figure, redraw, stepSlice };
}

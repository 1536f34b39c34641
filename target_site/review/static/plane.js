// One plane on screen: its drawing, and the pointer's actions on it.

import { clamp, getElement } from "./dom.js";
import { getInPlaneAxes } from "./mask.js";

const WHEEL_STEP_PIXELS = 40;
const FILL_OPACITY = 0.35;

export class Plane {
  #viewer;
  #case;
  #viewport;
  #slider;
  #axes;
  #size;
  #spacing;
  #wheelPixels = 0;
  #drag = null;
  #pointerEvent = null;
  #isRendering = false;
  #isOutdated = false;
  /** The slice and the layer on the canvas. They lag behind the viewer's state while a slice loads. */
  #shown = null;

  /** `description` is an element of the case's `planes`. */
  constructor(viewer, description) {
    this.#viewer = viewer;
    this.#case = viewer.openCase;
    this.description = description;
    this.axis = description.axis;
    this.#axes = getInPlaneAxes(this.axis);
    this.#size = this.#axes.map((axis) => this.#case.details.shape[axis]);
    this.#spacing = this.#axes.map((axis) => this.#case.details.spacing[axis]);
    this.element = getElement("plane-template").content.firstElementChild.cloneNode(true);
    this.element.querySelectorAll(".edge").forEach((edge, index) => (edge.textContent = description.edge_labels[index]));
    this.#slider = this.element.querySelector("input");
    this.#slider.max = description.slice_positions.length - 1;
    this.#slider.hidden = description.slice_positions.length === 1;
    this.#slider.ariaLabel = `${description.title} slice`;
    this.#slider.oninput = () => viewer.setSlice(this.axis, this.#slider.valueAsNumber);
    this.element.querySelector("button").onclick = () => this.element.classList.toggle("enlarged");
    this.element.onpointerenter = this.#slider.onfocus = () => viewer.setActivePlane(this);
    this.#viewport = this.element.querySelector(".viewport");
    this.#viewport.onpointerdown = (event) => this.#startDrag(event);
    this.#viewport.onpointermove = (event) => this.#movePointer(event);
    this.#viewport.onlostpointercapture = () => this.#finishDrag();
    this.#viewport.onpointerleave = () => this.renderBrushOutline(null);
    this.#viewport.oncontextmenu = (event) => event.preventDefault();
    this.#viewport.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    new ResizeObserver(() => this.#shown !== null && this.render()).observe(this.#viewport);
  }

  get isDrawn() {
    return this.#shown !== null;
  }

  /** Draw the viewer's state. Calls during a draw are merged into one more draw. */
  async render() {
    this.#isOutdated = true;
    if (this.#isRendering) return;
    this.#isRendering = true;
    this.element.ariaBusy = "true";
    try {
      while (this.#isOutdated && this.#viewer.openCase === this.#case) {
        await new Promise(requestAnimationFrame);
        this.#isOutdated = false;
        await this.#drawState();
      }
    } catch (error) {
      if (this.#viewer.openCase === this.#case) this.#viewer.showNotice(error.message);
    } finally {
      this.#isRendering = false;
      this.element.ariaBusy = "false";
    }
  }

  async #drawState() {
    const viewer = this.#viewer;
    const { layer, showsUncertainty, channel } = viewer;
    const sliceIndex = viewer.cursor[this.axis];
    const [image, scan, uncertainty, readOnlyLabels] = await Promise.all([
      viewer.renderer.prepareImage(this.#size, this.#spacing),
      this.#case.getSlice("scan", this.axis, sliceIndex, channel),
      showsUncertainty ? this.#case.getSlice("uncertainty", this.axis, sliceIndex) : null,
      ["current", "none"].includes(layer) ? null : this.#case.getSlice(layer, this.axis, sliceIndex),
    ]);
    const { width, height } = this.#viewport.getBoundingClientRect();
    if (viewer.openCase !== this.#case || !width || !height) return;
    const settings = {
      window: viewer.window,
      fillOpacity: viewer.isFilled ? FILL_OPACITY : 0,
      zoom: viewer.zoom,
      offset: this.#axes.map((axis, i) => (viewer.center[axis] - this.#size[i] / 2) * this.#spacing[i]),
    };
    const canvasSize = { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) };
    const { mask } = this.#case;
    const key = JSON.stringify([sliceIndex, channel, layer, showsUncertainty, mask.changeCount, settings, canvasSize]);
    if (key !== this.#shown?.key) { // A move of the crosshair alone needs no drawing.
      const canvas = Object.assign(this.element.querySelector("canvas"), canvasSize);
      const labels = layer === "current" ? mask.getSlice(this.axis, sliceIndex) : readOnlyLabels;
      viewer.renderer.drawSlice(canvas, image, { scan, uncertainty, labels, ...settings });
      this.#shown = { sliceIndex, layer, key };
    }

    const { title, slice_positions: positions } = this.description;
    const sliceNumber = positions.length > 1 ? ` ${sliceIndex + 1}/${positions.length}` : "";
    const caption = this.element.querySelector(".caption");
    // The slice number precedes ", oblique", since a narrow caption loses its end.
    caption.textContent = caption.title = [title.replace(/(?=,|$)/, sliceNumber), positions[sliceIndex]].filter(Boolean).join(" · ");
    this.element.querySelector(".layer-label").textContent = layer === "current" ? "" : viewer.getLayerTitle(layer);
    this.#slider.value = viewer.cursor[this.axis];
    const [y, x] = this.#axes.map(
      (axis, i) => [height, width][i] / 2 + (viewer.cursor[axis] + 0.5 - viewer.center[axis]) * this.#spacing[i] * this.#scale,
    );
    this.#viewport.style.setProperty("--x", `${x}px`);
    this.#viewport.style.setProperty("--y", `${y}px`);
    this.renderBrushOutline();
  }

  /** CSS pixels for each unit of the spacing. At zoom 1, the slice fits the viewport. */
  get #scale() {
    const { width, height } = this.#viewport.getBoundingClientRect();
    const [extentY, extentX] = this.#size.map((count, i) => count * this.#spacing[i]);
    return this.#viewer.zoom * Math.min(height / extentY, width / extentX);
  }

  /** Return the pointer's [row, column]. Voxel n spans n to n + 1. */
  #locatePointer(event) {
    const { left, top, width, height } = this.#viewport.getBoundingClientRect();
    const offsets = [event.clientY - top - height / 2, event.clientX - left - width / 2];
    return this.#axes.map((axis, i) => this.#viewer.center[axis] + offsets[i] / this.#scale / this.#spacing[i]);
  }

  #startDrag(event) {
    if (this.#shown === null || this.#drag) return;
    const tool = event.button === 2 ? "window" : event.button === 1 || event.shiftKey ? "pan" : this.#viewer.tool;
    if (isPaintTool(tool) && !this.#viewer.prepareEdit(this.#shown.layer)) return;
    this.#viewport.setPointerCapture(event.pointerId);
    const voxel = this.#locatePointer(event).map(Math.floor);
    this.#drag = { tool, voxel, x: event.clientX, y: event.clientY, sliceIndex: this.#shown.sliceIndex };
    this.#movePointer(event);
  }

  #movePointer(event) {
    const viewer = this.#viewer;
    this.renderBrushOutline(event);
    const drag = this.#drag;
    if (!drag || viewer.openCase !== this.#case) return;
    const voxel = this.#locatePointer(event).map(Math.floor);
    const [dy, dx] = [event.clientY - drag.y, event.clientX - drag.x];
    if (drag.tool === "window") {
      const { level, width } = viewer.window;
      viewer.setWindow(level + (dy * width) / 300, width * Math.exp(dx / 200));
    } else if (drag.tool === "pan") {
      this.#axes.forEach((axis, i) => (viewer.center[axis] -= [dy, dx][i] / this.#scale / this.#spacing[i]));
      viewer.renderPlanes();
    } else if (drag.tool === "crosshair") {
      this.#axes.forEach((axis, i) => viewer.setSlice(axis, voxel[i]));
    } else if (drag.sliceIndex === this.#shown.sliceIndex) {
      const classIndex = drag.tool === "brush" ? viewer.classIndex : 0;
      const { mask, details } = this.#case;
      mask.paintSegment(this.axis, drag.sliceIndex, drag.voxel, voxel, viewer.brushDiameter / 2, details.spacing, classIndex);
      this.render();
    }
    Object.assign(drag, { voxel, x: event.clientX, y: event.clientY });
  }

  #finishDrag() {
    if (isPaintTool(this.#drag?.tool)) this.#viewer.finishEdit();
    this.#drag = null;
  }

  /** Show the brush's extent at the position of a pointer event, by default the latest. Null hides it. */
  renderBrushOutline(event = this.#pointerEvent) {
    this.#pointerEvent = event;
    const brush = this.element.querySelector(".brush");
    brush.hidden = !event || !isPaintTool(this.#viewer.tool);
    if (brush.hidden) return;
    const { left, top } = this.#viewport.getBoundingClientRect();
    const diameter = `${this.#viewer.brushDiameter * this.#scale}px`;
    Object.assign(brush.style, { left: `${event.clientX - left}px`, top: `${event.clientY - top}px`, width: diameter, height: diameter });
  }

  #handleWheel(event) {
    event.preventDefault();
    const viewer = this.#viewer;
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : event.deltaY * WHEEL_STEP_PIXELS;
    if (event.ctrlKey || event.metaKey || this.#slider.hidden) {
      const anchor = [...viewer.center];
      this.#locatePointer(event).forEach((position, i) => (anchor[this.#axes[i]] = position));
      viewer.zoomBy(Math.exp(-clamp(pixels, -50, 50) / 200), anchor);
    } else if (Math.abs((this.#wheelPixels += pixels)) >= WHEEL_STEP_PIXELS) {
      viewer.setSlice(this.axis, viewer.cursor[this.axis] + Math.sign(this.#wheelPixels));
      this.#wheelPixels = 0;
    }
  }
}

const isPaintTool = (tool) => tool === "brush" || tool === "eraser";

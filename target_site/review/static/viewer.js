// The display state of the open case: cursor, zoom, window, layers and tool. The controls are drawn from this state.

import { clamp, createElement, getElement, setListItems } from "./dom.js";
import { Plane } from "./plane.js";

const MAX_ZOOM = 32;
const CUSTOM_WINDOW = "Custom";

export class Viewer {
  openCase = null;
  renderer = null;
  tool = "crosshair";
  classIndex = 1;
  isFilled = false;
  #planes = [];
  #activePlane = null;
  #requestedLayer = "current";
  #isUncertaintyRequested = false;
  #windowPreset = null;
  #callbacks;

  /** `callbacks.canEdit` returns whether the mask may change now, and `callbacks.saveEdit` runs after it has. */
  constructor(callbacks) {
    this.#callbacks = callbacks;
    getElement("window-preset").onchange = (event) => this.#applyWindowPreset(event.target.value);
    getElement("channel").onchange = (event) => this.#setChannel(event.target.selectedIndex);
    getElement("window-width").oninput = getElement("window-level").oninput = () =>
      this.setWindow(getElement("window-level").valueAsNumber, getElement("window-width").valueAsNumber);
  }

  /** The contours on screen. A requested layer is shown once the server has computed it. */
  get layer() {
    const isReady = this.#requestedLayer === "none" || this.openCase?.layerVoxelCounts.has(this.#requestedLayer);
    return isReady ? this.#requestedLayer : "current";
  }

  get showsUncertainty() {
    return this.#isUncertaintyRequested && this.openCase.layerVoxelCounts.has("uncertainty");
  }

  get brushDiameter() {
    const { valueAsNumber, min, max } = getElement("brush-size");
    return clamp(valueAsNumber || 1, min, max);
  }

  /** Whether the case has been drawn. A decision before that would be about contours that nobody saw. */
  isDrawn = false;

  closeCase(notice) {
    this.openCase = null;
    this.isDrawn = false;
    this.#planes = [];
    getElement("planes").replaceChildren();
    this.showNotice(notice);
    this.renderControls();
  }

  async showCase(openCase) {
    const { details } = openCase;
    this.openCase = openCase;
    this.cursor = [...details.initial_position];
    this.#requestedLayer = "current";
    this.classIndex = Math.min(this.classIndex, details.structures.length);
    this.renderer.setColors(details.structures.map((structure) => structure.color));
    this.#planes = details.planes.map((description) => new Plane(this, description));
    getElement("planes").replaceChildren(...this.#planes.map((plane) => plane.element));
    this.setActivePlane(this.#planes[0]);
    getElement("channel").replaceChildren(...details.channels.map((channel) => new Option(channel.name)));
    getElement("channel").hidden = details.channels.length < 2;
    getElement("brush-unit").textContent = details.voxel_ml === null ? "px" : "mm";
    this.#fillDetails();
    this.showNotice("");
    this.renderControls();
    const drawings = this.#planes.map((plane) => plane.render());
    this.resetZoom();
    this.#setChannel(0);
    await Promise.all(drawings);
    if (this.openCase !== openCase) return;
    this.isDrawn = this.#planes.some((plane) => plane.isDrawn);
    this.renderControls();
    if (this.#isUncertaintyRequested) this.#prepareLayer("uncertainty");
  }

  showNotice(text) {
    Object.assign(getElement("notice"), { textContent: text, hidden: !text });
  }

  renderPlanes() {
    for (const plane of this.#planes) plane.render();
  }

  setActivePlane(activePlane) {
    this.#activePlane = activePlane;
    for (const plane of this.#planes) plane.element.classList.toggle("active", plane === activePlane);
  }

  toggleEnlargement() {
    this.#activePlane.element.classList.toggle("enlarged");
  }

  setSlice(axis, sliceIndex) {
    this.cursor[axis] = clamp(sliceIndex, 0, this.openCase.details.shape[axis] - 1);
    this.renderPlanes();
  }

  moveSlice(sliceCount) {
    this.setSlice(this.#activePlane.axis, this.cursor[this.#activePlane.axis] + sliceCount);
  }

  resetZoom() {
    this.zoom = 1;
    this.center = this.openCase.details.shape.map((size) => size / 2);
    this.renderPlanes();
  }

  /** Multiply the zoom, and keep the voxel position `anchor` where it is on screen. */
  zoomBy(factor, anchor = this.cursor.map((index) => index + 0.5)) {
    const zoom = clamp(this.zoom * factor, 1, MAX_ZOOM);
    if (zoom < 1.001) return this.resetZoom();
    this.center = this.center.map((position, axis) => anchor[axis] + ((position - anchor[axis]) * this.zoom) / zoom);
    this.zoom = zoom;
    this.renderPlanes();
  }

  setWindow(level, width, preset = CUSTOM_WINDOW) {
    if (!Number.isFinite(level) || !(width > 0)) return;
    this.window = { level, width };
    getElement("window-preset").value = this.#windowPreset = preset;
    const decimalCount = clamp(2 - Math.floor(Math.log10(width)), 0, 20);
    for (const [id, value] of [["window-level", level], ["window-width", width]]) {
      const input = getElement(id);
      if (input !== document.activeElement || preset !== CUSTOM_WINDOW) input.value = Number(value.toFixed(decimalCount));
    }
    this.renderPlanes();
  }

  setTool(tool) {
    this.tool = tool;
    this.renderControls();
  }

  scaleBrush(factor) {
    const round = factor > 1 ? Math.ceil : Math.floor;
    getElement("brush-size").value = clamp(round(this.brushDiameter * factor), 1, getElement("brush-size").max);
    this.renderControls();
  }

  /** Select the structure to paint. Unless a paint tool is in use, also move the crosshair to it. */
  selectStructure(classIndex) {
    const structure = this.openCase.details.structures[classIndex - 1];
    if (!structure) return;
    this.classIndex = classIndex;
    if (this.tool === "eraser") this.tool = "brush";
    if (this.tool !== "brush" && structure.position) this.#moveCursor(structure.position);
    this.renderControls();
  }

  setLayer(layer) {
    if (!this.#hasLayer(layer)) return;
    this.#requestedLayer = layer;
    this.showNotice("");
    if (["prediction", "baseline"].includes(layer)) this.#prepareLayer(layer);
    this.#render();
  }

  toggleLayer(layer) {
    this.setLayer(this.#requestedLayer === layer ? "current" : layer);
  }

  getLayerTitle(layer) {
    const { summary, baseline_model_number: baselineModelNumber } = this.openCase.details;
    return {
      current: "Current contours",
      prediction: `Unedited (model\u00a0${summary.model_number})`,
      baseline: `Before adaptation (model\u00a0${baselineModelNumber})`,
      none: "Contours hidden",
    }[layer];
  }

  toggleUncertainty() {
    this.#isUncertaintyRequested = !this.#isUncertaintyRequested;
    if (this.#isUncertaintyRequested) this.#prepareLayer("uncertainty");
    this.#render();
  }

  toggleFill() {
    this.isFilled = !this.isFilled;
    this.#render();
  }

  /** Return whether the mask may be changed or decided on. If `shownLayer` hides it, show it and return false. */
  prepareEdit(shownLayer = this.layer) {
    if (!this.isDrawn || !this.#callbacks.canEdit()) return false;
    this.setLayer("current");
    if (shownLayer === "current") return true;
    this.showNotice("Nothing was changed: edits and decisions apply to the current contours, which are now shown.");
    return false;
  }

  finishEdit() {
    if (!this.openCase) return;
    this.openCase.mask.finishStroke();
    this.#callbacks.saveEdit();
    this.#render();
  }

  /** Call the mask's "undo" or "redo". If no plane shows the change, move the crosshair to it. */
  revertEdit(methodName) {
    if (!this.prepareEdit()) return;
    const position = this.openCase.mask[methodName]();
    if (position?.every((index, axis) => index !== this.cursor[axis])) this.#moveCursor(position);
    this.finishEdit();
  }

  renderControls() {
    const { openCase } = this;
    const setPressed = (button, isPressed) => (button.ariaPressed = String(isPressed));
    const getButton = (action) => document.querySelector(`[data-action=${action}]`);
    getElement("planes").hidden = getElement("details").hidden = !openCase;
    getElement("planes").dataset.activeTool = this.tool;
    for (const control of getElement("toolbar").elements) control.disabled = !openCase;
    getButton("accept").disabled = getButton("reject").disabled = !this.isDrawn;
    for (const button of document.querySelectorAll("[data-tool]")) setPressed(button, button.dataset.tool === this.tool);
    setPressed(getButton("toggleFill"), this.isFilled);
    setPressed(getButton("toggleUncertainty"), this.#isUncertaintyRequested);
    if (!openCase) return;
    for (const plane of this.#planes) plane.renderBrushOutline();
    for (const button of document.querySelectorAll("[data-layer]")) {
      setPressed(button, button.dataset.layer === this.#requestedLayer);
      button.disabled = !this.#hasLayer(button.dataset.layer);
    }
    getButton("undo").disabled = !openCase.mask.undoStack.length;
    getButton("redo").disabled = !openCase.mask.redoStack.length;
    getElement("uncertainty-legend").hidden = !this.showsUncertainty;

    const { voxel_ml: voxelMl } = openCase.details;
    const voxelCounts = openCase.layerVoxelCounts.get(this.layer) ?? openCase.mask.voxelCounts;
    getElement("layer-title").textContent = this.getLayerTitle(this.layer === "none" ? "current" : this.layer);
    getElement("size-heading").textContent = voxelMl === null ? "Pixels" : "mL";
    [...getElement("structures").tBodies[0].rows].forEach((row, index) => {
      setPressed(row.querySelector("button"), index + 1 === this.classIndex);
      row.cells[1].textContent = voxelMl === null ? voxelCounts[index + 1] : formatVolume(voxelCounts[index + 1] * voxelMl);
    });
  }

  #render() {
    this.renderControls();
    this.renderPlanes();
  }

  #hasLayer(layer) {
    const { details } = this.openCase;
    return { baseline: details.baseline_model_number !== null, prediction: details.has_prediction && details.revision > 0 }[layer] ?? true;
  }

  #moveCursor(position) {
    this.cursor = [...position];
    if (this.zoom > 1) this.center = position.map((index) => index + 0.5);
    this.renderPlanes();
  }

  async #prepareLayer(layer) {
    const { openCase } = this;
    if (openCase.layerVoxelCounts.has(layer)) return;
    if (layer !== "prediction") this.showNotice("Running the model on this scan…");
    const error = await openCase.prepareLayer(layer).catch((reason) => reason);
    if (this.openCase !== openCase) return;
    if (error && layer === "uncertainty") this.#isUncertaintyRequested = false;
    else if (error) this.#requestedLayer = "current";
    this.showNotice(error?.message ?? "");
    this.#render();
  }

  #setChannel(channel) {
    this.channel = channel;
    const options = Object.keys(this.openCase.details.channels[channel].windows).map((name) => new Option(name));
    getElement("window-preset").replaceChildren(...options, Object.assign(new Option(CUSTOM_WINDOW), { hidden: true }));
    this.#applyWindowPreset(this.#windowPreset);
  }

  /** A preset stays selected from case to case. A custom window does not, since MR intensities have no fixed scale. */
  #applyWindowPreset(name) {
    const { windows } = this.openCase.details.channels[this.channel];
    const preset = name in windows ? name : Object.keys(windows)[0];
    this.setWindow(...windows[preset], preset);
  }

  #fillDetails() {
    const { structures, summary, quality_note: qualityNote } = this.openCase.details;
    const rows = structures.map((structure, index) => {
      const swatch = createElement("span", "", "swatch");
      swatch.style.background = structure.color;
      const button = createElement("button");
      button.append(swatch, structure.name, createElement("kbd", index < 9 ? index + 1 : ""));
      button.onclick = () => this.selectStructure(index + 1);
      const row = createElement("tr");
      row.append(createElement("td"), createElement("td", "", "number"));
      row.cells[0].append(button);
      return row;
    });
    getElement("structures").tBodies[0].replaceChildren(...rows);
    getElement("quality-title").textContent = `Model ${summary.model_number}, before any edit`;
    getElement("quality").textContent = summary.quality;
    getElement("quality-note").textContent = qualityNote;
    setListItems(getElement("reasons"), summary.reasons);
    setListItems(getElement("structure-quality"), structures.filter(({ quality }) => quality).map(({ name, quality }) => `${name}: ${quality}`));
  }
}

const formatVolume = (volumeMl) => (volumeMl && volumeMl < 1 ? volumeMl.toPrecision(2) : volumeMl.toFixed(1));

// The review workflow: opening cases, saving, deciding, and recovering from a failed save.

import { postJson } from "./api.js";
import { CaseList } from "./case_list.js";
import { getElement, waitForPaint } from "./dom.js";
import { listenToKeys } from "./keyboard.js";
import { OpenCase } from "./open_case.js";
import { SliceRenderer } from "./renderer.js";
import { Viewer } from "./viewer.js";

const READER_STORAGE_KEY = "segbridge-reader";
const REFRESH_INTERVAL_MS = 30_000;
const HTTP_CONFLICT = 409;
const ZOOM_FACTOR = 1.5;
const BRUSH_FACTOR = 1.25;

const caseList = new CaseList();
const viewer = new Viewer({ canEdit, saveEdit: () => saveCase("edited") });
let reader = localStorage.getItem(READER_STORAGE_KEY) ?? "";
let navigationCount = 0;
let isDeciding = false;
let rendererPromise = null;
let loadingPromise = null;

function canEdit() {
  if (!reader) askForReader();
  return Boolean(reader) && !isDeciding && !viewer.openCase.saveError;
}

function askForReader() {
  getElement("reader-name").value = reader;
  getElement("reader-dialog").showModal();
}

function renderHeader(summary = viewer.openCase?.details.summary) {
  const { openCase } = viewer;
  const error = openCase?.saveError;
  getElement("reader").textContent = reader ? `Reader: ${reader}` : "Enter your name";
  if (summary) {
    getElement("case-name").textContent = summary.name;
    getElement("case-identity").textContent = [summary.patient, summary.study].filter(Boolean).join(" · ");
    getElement("case-status").textContent = summary.status_description;
    getElement("case-status").dataset.status = summary.status;
  }
  getElement("save-state").textContent = error ? "Not saved" : openCase?.isSaving ? "Saving…" : openCase?.details.revision ? "Saved" : "";
  getElement("alert").hidden = !error;
  getElement("alert-text").textContent = error ? `Your last change was not saved. ${error.message}` : "";
  const isConflict = error?.status === HTTP_CONFLICT;
  document.querySelector("[data-action=retry]").hidden = isConflict;
  document.querySelector("[data-action=merge]").hidden = !isConflict || !openCase.mask.unsavedIndices.size;
  document.querySelector("[data-action=discard]").textContent = isConflict ? "Load theirs, and discard mine" : "Discard it";
}

async function saveCase(status) {
  const { openCase } = viewer;
  const promise = openCase.save(status, reader);
  renderHeader();
  const isSaved = await promise;
  caseList.updateCase(openCase.details.summary);
  renderHeader();
  viewer.renderControls();
  return isSaved;
}

async function decideCase(status) {
  if (!viewer.prepareEdit()) return;
  const startCount = navigationCount;
  isDeciding = true;
  const isSaved = await saveCase(status).finally(() => (isDeciding = false));
  if (!isSaved || navigationCount !== startCount) return;
  const caseId = caseList.findUndecided();
  if (caseId === undefined) viewer.showNotice("Every case in the list has a decision.");
  else goToCase(caseId);
}

function goToCase(caseId) {
  if (caseId === undefined) return;
  history.pushState(null, "", `#${caseId}`);
  openCaseInAddress();
}

/** Open the case that the address names. The open case stays if its changes cannot be saved. */
async function openCaseInAddress() {
  const navigationNumber = ++navigationCount;
  const isSuperseded = () => navigationNumber !== navigationCount;
  const previousCase = viewer.openCase;
  while (previousCase?.hasUnsavedChanges) { // The reader may paint again during a save.
    const isSaved = await saveCase("edited");
    if (isSuperseded()) return;
    if (!isSaved) return history.replaceState(null, "", `#${previousCase.id}`);
  }
  const summary = caseList.getSummary(location.hash.slice(1));
  if (!summary) return openFirstCase();
  viewer.closeCase("Loading the scan…");
  caseList.selectCase(summary.id);
  renderHeader(summary);
  try {
    await loadingPromise?.catch(() => {}); // The server never reads the cases that the reader skips meanwhile.
    if (isSuperseded()) return;
    loadingPromise = OpenCase.load(summary.id);
    // NiiVue compiles its shaders after the list is painted, while the server reads the first scan.
    rendererPromise ??= waitForPaint().then(SliceRenderer.create);
    const [openCase, renderer] = await Promise.all([loadingPromise, rendererPromise]);
    if (isSuperseded()) return;
    viewer.renderer = renderer;
    caseList.updateCase(openCase.details.summary);
    renderHeader(openCase.details.summary);
    await viewer.showCase(openCase);
    if (isSuperseded()) return;
    renderHeader();
    const nextId = caseList.findUndecided();
    if (nextId !== undefined) postJson(`cases/${nextId}/prefetch`, {}).catch(() => {}); // Opening it reports any error.
  } catch (error) {
    if (!isSuperseded()) viewer.closeCase(`This case cannot be shown. ${error.message}`);
  }
}

function openFirstCase() {
  caseList.selectCase(null);
  const caseId = caseList.findUndecided() ?? caseList.findNeighbor(1);
  if (caseId === undefined) {
    getElement("case-name").textContent = "No results";
    return viewer.closeCase("There is no result to review yet. New results appear here as they are made.");
  }
  history.replaceState(null, "", `#${caseId}`);
  return openCaseInAddress();
}

/** Replace the open case with its stored revision. With `keepsEdits`, paint the unsaved voxels on it and save them. */
async function reloadCase(keepsEdits) {
  const staleCase = viewer.openCase;
  try {
    const openCase = await OpenCase.load(staleCase.id);
    if (viewer.openCase !== staleCase) return;
    if (keepsEdits) {
      for (const index of staleCase.mask.unsavedIndices) openCase.mask.setVoxel(index, staleCase.mask.voxels[index]);
    }
    const { cursor } = viewer;
    const drawing = viewer.showCase(openCase);
    viewer.cursor = cursor;
    viewer.finishEdit();
    await drawing;
  } catch (error) {
    if (keepsEdits) return viewer.showNotice(error.message);
    viewer.closeCase(`This case cannot be shown. ${error.message}`);
    renderHeader();
  }
}

async function refreshList() {
  try {
    await caseList.refresh();
    if (!location.hash) openFirstCase();
    else if (!navigationCount) openCaseInAddress();
    await caseList.refreshProblems();
  } catch (error) {
    viewer.showNotice(error.message);
  }
}

const globalActions = {
  next: () => goToCase(caseList.findNeighbor(1)),
  previous: () => goToCase(caseList.findNeighbor(-1)),
  changeReader: askForReader,
  showHelp: () => getElement("help-dialog").showModal(),
};
const caseActions = {
  accept: () => decideCase("accepted"),
  reject: () => decideCase("rejected"),
  retry: () => {
    viewer.openCase.saveError = null;
    saveCase(viewer.openCase.failedStatus);
  },
  merge: () => reloadCase(true),
  discard: () => reloadCase(false),
  undo: () => viewer.revertEdit("undo"),
  redo: () => viewer.revertEdit("redo"),
  setTool: (tool) => viewer.setTool(tool),
  useCrosshair: () => viewer.setTool("crosshair"),
  usePan: () => viewer.setTool("pan"),
  useBrush: () => viewer.setTool("brush"),
  useEraser: () => viewer.setTool("eraser"),
  growBrush: () => viewer.scaleBrush(BRUSH_FACTOR),
  shrinkBrush: () => viewer.scaleBrush(1 / BRUSH_FACTOR),
  selectStructure: (classIndex) => viewer.selectStructure(classIndex),
  setLayer: (layer) => viewer.setLayer(layer),
  toggleBaseline: () => viewer.toggleLayer("baseline"),
  togglePrediction: () => viewer.toggleLayer("prediction"),
  toggleContours: () => viewer.toggleLayer("none"),
  toggleUncertainty: () => viewer.toggleUncertainty(),
  toggleFill: () => viewer.toggleFill(),
  toggleEnlargement: () => viewer.toggleEnlargement(),
  moveSlice: (sliceCount) => viewer.moveSlice(sliceCount),
  zoomIn: () => viewer.zoomBy(ZOOM_FACTOR),
  zoomOut: () => viewer.zoomBy(1 / ZOOM_FACTOR),
  resetZoom: () => viewer.resetZoom(),
};

function runAction(name, argument) {
  if (name in globalActions) globalActions[name]();
  else if (viewer.openCase) caseActions[name](argument);
}

listenToKeys(runAction);
addEventListener("click", (event) => {
  const { action, tool, layer } = event.target.closest("button")?.dataset ?? {};
  if (action) runAction(action);
  else if (tool) runAction("setTool", tool);
  else if (layer) runAction("setLayer", layer);
  // A button that kept the focus after a click would run again at Space or Enter, on another case.
  if (event.detail) event.target.closest("button")?.blur();
});
addEventListener("submit", (event) => event.target.method === "dialog" || event.preventDefault());
getElement("reader-dialog").onsubmit = () => {
  reader = getElement("reader-name").value.trim();
  localStorage.setItem(READER_STORAGE_KEY, reader);
  renderHeader();
};
addEventListener("hashchange", openCaseInAddress);
addEventListener("beforeunload", (event) => viewer.openCase?.hasUnsavedChanges && event.preventDefault());
document.addEventListener("visibilitychange", () => document.hidden || refreshList());
setInterval(() => document.hidden || refreshList(), REFRESH_INTERVAL_MS);

viewer.renderControls();
renderHeader();
if (!reader) askForReader();
refreshList();

// Text from the report's data is only ever inserted as text. Its property names are the stored keys of schema.py.
const findElement = (selector) => document.querySelector(selector);
const report = JSON.parse(findElement("#report").textContent);
const display = JSON.parse(findElement("#display").textContent);
const caseTableBody = findElement("#cases tbody");
const caseRows = [...caseTableBody.rows];
const searchInput = findElement("#search");
const flagCheckbox = findElement("#only-flagged");
const LAYER_CAPTIONS = { after: "The model's result", before: "Before adaptation", corrected: "Corrected" };
const LAYERS_BY_KEY = { b: "before", c: "corrected", o: "off" };
let selectedRow = null;
// The layer that the reader last chose. Without a choice, a case shows its correction if it has one.
let chosenLayer = null;
let planeViews = [];
let activePlaneIndex = 0;

const getLayerInput = (layer) => [...document.getElementsByName("layer")].find((input) => input.value === layer);
const getSelectedLayer = () => findElement("[name=layer]:checked").value;
const isLayerOffered = (layer) => getLayerInput(layer)?.parentElement.hidden === false;
const getDefaultLayer = () => (isLayerOffered("corrected") ? "corrected" : "after");
const redrawPlanes = () => planeViews.forEach((view) => view.redraw());
const capitalizeText = (text) => text.charAt(0).toUpperCase() + text.slice(1);

// Case, accents and the kind of separator are ignored, so "left atrium" matches "Left_Atrium".
function normalizeText(text) {
  return text.normalize("NFKD").replace(/\p{Diacritic}/gu, "").replace(/[\s_-]+/g, " ").trim().toLowerCase();
}

function formatIdentity(identity) {
  if (!identity) return "";
  const fields = [
    ["Patient ID", identity.patient_id],
    ["Accession number", identity.accession_number],
    ["Study date", identity.study_date.replace(/^(\d{4})(\d\d)(\d\d)$/, "$1-$2-$3")],
    ["Series", identity.series_description],
    ["Scanner", `${identity.manufacturer} ${identity.scanner_model}`.trim()],
    ["Study UID", identity.study_uid],
    ["Series UID", identity.series_uid],
  ];
  return fields.flatMap(([heading, value]) => (value ? `${heading}: ${value}` : [])).join(" · ");
}

function getAdjacentRow(offset) {
  const visibleRows = [...caseTableBody.rows].filter((row) => !row.hidden);
  return visibleRows[visibleRows.indexOf(selectedRow) + offset];
}

function updateButtons() {
  findElement("#previous").disabled = !getAdjacentRow(-1);
  findElement("#next").disabled = !getAdjacentRow(1);
}

function scrollToRow(row) {
  const container = findElement(".scroll");
  const minScrollTop = row.offsetTop + row.offsetHeight - container.clientHeight;
  const maxScrollTop = row.offsetTop - findElement("#cases thead").offsetHeight;
  container.scrollTop = Math.min(Math.max(container.scrollTop, minScrollTop), maxScrollTop);
}

function describeEstimate(quality) {
  const estimate = quality.expected_dice;
  if (estimate) {
    const [value, lower, upper] = [estimate.value, estimate.lower, estimate.upper].map(formatScore);
    return `Expected Dice of the model's result: an estimate of ${value} (80% interval ${lower} to ${upper}).`;
  }
  return quality.score == null ? "" : `Quality score ${formatScore(quality.score)}, from an uncalibrated model.`;
}

function showLayer() {
  const caseEntry = report.cases[selectedRow.dataset.index];
  const layer = getSelectedLayer() === "off" ? getDefaultLayer() : getSelectedLayer();
  // Another model can come from another cohort.
  const ranges = new Map(caseEntry.model === report.model ? display.ranges : []);
  const columns = listColumns(caseEntry, layer, ranges, getOwnValue(report.scores?.cases, caseEntry.name));
  const query = normalizeText(searchInput.value);
  const isMatch = (name) => query !== "" && normalizeText(name).includes(query);
  fillStructureTable(findElement("#structures"), display.cases[selectedRow.dataset.index].legend, columns, isMatch);
  findElement("#structures caption").textContent = LAYER_CAPTIONS[layer];
  findElement("#range-note").hidden = !ranges.size || !Object.keys(caseEntry.quality.volumes_ml).length;
  findElement("#overlay-notice").hidden = layer !== "corrected" || caseEntry.planes.every((plane) => plane.corrected);
  redrawPlanes();
}

function chooseLayer() {
  chosenLayer = getSelectedLayer() === getDefaultLayer() ? null : getSelectedLayer();
  showLayer();
}

function describeFlag({ reasons, needsReview }) {
  if (!reasons.length) return needsReview ? "▲ Needs review." : "No flag.";
  return needsReview ? `▲ ${capitalizeText(reasons.join("; "))}.` : `The model's result was flagged: ${reasons.join("; ")}.`;
}

function selectCase(row) {
  if (!row) return;
  selectedRow?.removeAttribute("aria-current");
  selectedRow = row;
  row.setAttribute("aria-current", "true");
  const caseEntry = report.cases[row.dataset.index];
  const caseDisplay = display.cases[row.dataset.index];
  const modelSuffix = caseEntry.model === report.model ? "" : ` (model ${caseEntry.model})`;
  findElement("#case-name").textContent = caseEntry.name + modelSuffix;
  findElement("#identity").textContent = formatIdentity(caseEntry.identity);
  findElement("#identity").hidden = !caseEntry.identity;
  findElement("#review").textContent = caseDisplay.review && `${caseDisplay.review}.`;
  findElement("#reasons").textContent = describeFlag(caseDisplay);
  findElement("#reasons").className = caseDisplay.needsReview ? "flag" : "muted";
  findElement("#case-estimate").textContent = describeEstimate(caseEntry.quality);

  const hasBaseline = caseEntry.planes.some((plane) => plane.before);
  findElement("#baseline-option").hidden = !hasBaseline;
  findElement("#baseline-shortcut").hidden = !hasBaseline;
  const hasCorrection = ["corrected", "edited"].includes(caseEntry.review?.status);
  findElement("#corrected-option").hidden = !hasCorrection;
  findElement("#corrected-shortcut").hidden = !hasCorrection;
  getLayerInput(isLayerOffered(chosenLayer) ? chosenLayer : getDefaultLayer()).checked = true;

  planeViews = caseEntry.planes.map((plane) => createPlaneView(plane, getSelectedLayer));
  planeViews.forEach((view, index) => view.figure.addEventListener("pointerdown", () => (activePlaneIndex = index)));
  findElement("#planes").replaceChildren(...planeViews.map((view) => view.figure));
  const hasSliceStacks = caseEntry.planes.some((plane) => plane.places.length > 1);
  findElement("#size-limit-notice").hidden = caseEntry.planes.length === 1 || hasSliceStacks;
  showLayer();
  scrollToRow(row);
  updateButtons();
}

// With "Needs review", a structure's name matches only the cases that are flagged for that structure.
function listSearchTexts(index) {
  const { name, quality, identity } = report.cases[index];
  const { reasons, review } = display.cases[index];
  const foundNames = Object.keys(quality.structures).filter((key) => quality.structures[key] != null && quality.volumes_ml[key] !== 0);
  return [name, review, ...reasons, ...(flagCheckbox.checked ? [] : foundNames), ...Object.values(identity ?? {})];
}

function filterCases() {
  const query = normalizeText(searchInput.value);
  for (const row of caseRows) {
    const isMatch = !query || listSearchTexts(row.dataset.index).some((text) => normalizeText(text).includes(query));
    row.hidden = !isMatch || (flagCheckbox.checked && !display.cases[row.dataset.index].needsReview);
  }
  const visibleCount = caseRows.filter((row) => !row.hidden).length;
  const conditions = [flagCheckbox.checked && "need review", query && `match “${searchInput.value.trim()}”`].filter(Boolean);
  findElement("#filter-summary").textContent = `${visibleCount} of ${caseRows.length} cases ${conditions.join(" and ")}.`;
  findElement("#filter-summary").hidden = !conditions.length;
  findElement("#viewer").hidden = !visibleCount;
  if (selectedRow.hidden) selectCase(getAdjacentRow(1));
  showLayer();
  updateButtons();
}

function sortCases(button, order) {
  const sign = order === "ascending" ? 1 : -1;
  const key = button.dataset.key;
  const collator = new Intl.Collator(undefined, { numeric: true });
  const compareValues = key === "name" ? collator.compare : (first, second) => first - second;
  const compareRows = (first, second) => sign * compareValues(first.dataset[key], second.dataset[key]);
  findElement("[aria-sort]").removeAttribute("aria-sort");
  button.parentElement.ariaSort = order;
  caseTableBody.append(...[...caseRows].sort(compareRows));
  updateButtons();
}

// The controls have autocomplete="off", since a browser would restore their values without an event.
function saveState() {
  const state = {
    query: searchInput.value,
    isFlaggedOnly: flagCheckbox.checked,
    layer: chosenLayer,
    fileName: report.cases[selectedRow.dataset.index].file,
    sortKey: findElement("[aria-sort] button").dataset.key,
    sortOrder: findElement("[aria-sort]").ariaSort,
  };
  if (JSON.stringify(state) !== JSON.stringify(history.state)) history.replaceState(state, "");
}

// The page may have been rewritten since `state` was saved, so its case or its column can be absent.
function restoreState(state) {
  searchInput.value = state.query ?? "";
  flagCheckbox.checked = state.isFlaggedOnly ?? false;
  chosenLayer = state.layer ?? null;
  const sortButton = [...document.querySelectorAll("[data-key]")].find((button) => button.dataset.key === state.sortKey);
  if (sortButton) sortCases(sortButton, state.sortOrder);
  selectCase(caseRows.find((row) => report.cases[row.dataset.index].file === state.fileName) ?? caseTableBody.rows[0]);
  filterCases();
}

function handleKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === searchInput) {
    if (event.key === "Enter") searchInput.blur();
    return;
  }
  const key = event.key.toLowerCase();
  if (key === "n" || key === "p") selectCase(getAdjacentRow(key === "n" ? 1 : -1));
  const layer = LAYERS_BY_KEY[key];
  const otherLayer = layer === "off" ? getDefaultLayer() : "after";
  if (isLayerOffered(layer)) getLayerInput(layer === getSelectedLayer() ? otherLayer : layer).click();
  // A focused slider steps its own plane. Up and down scroll the page, except where they would change the outlines.
  const verticalOffsets = event.target.type === "radio" ? { arrowup: 1, arrowdown: -1 } : {};
  const offset = { arrowright: 1, arrowleft: -1, ...verticalOffsets }[key];
  if (offset && event.target.type !== "range") {
    event.preventDefault();
    (planeViews[activePlaneIndex] ?? planeViews[0])?.stepSlice(offset);
  }
}

function initializePage() {
  caseTableBody.addEventListener("click", (event) => selectCase(event.target.closest("tr")));
  findElement("#previous").addEventListener("click", () => selectCase(getAdjacentRow(-1)));
  findElement("#next").addEventListener("click", () => selectCase(getAdjacentRow(1)));
  findElement("#list .controls").addEventListener("input", filterCases);
  findElement("fieldset").addEventListener("change", chooseLayer);
  for (const button of document.querySelectorAll("[data-key]")) {
    const getNextOrder = () => (button.parentElement.ariaSort === "ascending" ? "descending" : "ascending");
    button.addEventListener("click", () => sortCases(button, getNextOrder()));
  }
  document.addEventListener("keydown", handleKeyDown);
  for (const eventType of ["click", "input", "change", "keyup"]) document.addEventListener(eventType, saveState);
  new ResizeObserver(redrawPlanes).observe(findElement("#planes"));
  restoreState(history.state ?? {});
}

if (caseRows.length) initializePage();

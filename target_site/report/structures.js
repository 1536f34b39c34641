// The table of a case's structures. Its values belong to the layer whose outlines are shown.
const formatScore = (score) => (score == null ? "–" : Math.round(score).toString());
const getOwnValue = (record, key) => (record && Object.hasOwn(record, key) ? record[key] : undefined);

function formatEstimate(estimate) {
  return estimate ? `${formatScore(estimate.value)} (${formatScore(estimate.lower)}–${formatScore(estimate.upper)})` : "–";
}

function formatVolume(volumeMl) {
  if (volumeMl == null) return "–";
  return volumeMl.toLocaleString("en", { maximumFractionDigits: volumeMl < 10 ? 2 : 0 });
}

function getVolume(caseEntry, layer, name, index) {
  if (layer === "before") return caseEntry.baseline ? (caseEntry.baseline.volumes_ml[index] ?? 0) : undefined;
  return getOwnValue((layer === "corrected" ? caseEntry.review : caseEntry.quality).volumes_ml, name);
}

// Each column is its heading and a function from a structure's name and index to the cell's text and optional remark.
function listColumns(caseEntry, layer, ranges, trueScores) {
  const { quality } = caseEntry;
  const hasVolumes = Object.keys(quality.volumes_ml).length > 0;
  const isResult = layer === "after";

  function describeVolume(name, index) {
    const volumeMl = getVolume(caseEntry, layer, name, index);
    const [lowerMl, upperMl] = ranges.get(name) ?? [];
    if (volumeMl < lowerMl) return [formatVolume(volumeMl), "below range"];
    return [formatVolume(volumeMl), volumeMl > upperMl && "above range"];
  }

  const columns = [
    hasVolumes && ["Volume, mL", describeVolume],
    hasVolumes && layer === "corrected" && ["Model's volume, mL", (name) => [formatVolume(getVolume(caseEntry, "after", name))]],
    hasVolumes && ranges.size > 0 && ["Source's range", (name) => [ranges.has(name) ? `≈ ${ranges.get(name).map(formatVolume).join("–")}` : "–"]],
    isResult &&
      Object.values(quality.removed_ml).some((volumeMl) => volumeMl > 0) &&
      ["Removed, mL", (name) => [formatVolume(getOwnValue(quality.removed_ml, name))]],
    isResult &&
      (quality.expected_dice
        ? ["Expected Dice (estimate)", (name) => [formatEstimate(getOwnValue(quality.structure_expected_dice, name))]]
        : ["Quality score", (name) => [formatScore(getOwnValue(quality.structures, name))]]),
  ];
  if (trueScores && caseEntry.review?.status === "edited") {
    columns.push(["Edited file's Dice", (name) => [formatScore(getOwnValue(trueScores, name)?.dice)]]);
  } else if (trueScores && layer !== "corrected") {
    const hasBaselineDice = Object.keys(caseEntry.baseline_dice).length > 0;
    columns.push(hasBaselineDice && ["True Dice before", (name) => [formatScore(getOwnValue(caseEntry.baseline_dice, name))]]);
    columns.push([hasBaselineDice ? "True Dice after" : "True Dice", (name) => [formatScore(getOwnValue(trueScores, name)?.dice)]]);
  }
  return columns.filter(Boolean);
}

function createElement(tagName, properties) {
  return Object.assign(document.createElement(tagName), properties);
}

function fillStructureTable(table, legend, columns, isMatch) {
  const headingRow = createElement("tr");
  headingRow.append(createElement("th", { textContent: "Structure" }));
  headingRow.append(...columns.map(([heading]) => createElement("th", { textContent: heading, className: "number" })));
  table.tHead.replaceChildren(headingRow);
  const rows = legend.map(([name, displayName, color], index) => {
    const row = createElement("tr", { className: isMatch(displayName) ? "match" : "" });
    const swatch = createElement("span", { className: "swatch" });
    swatch.style.background = color;
    row.insertCell().append(swatch, displayName);
    for (const [heading, describeCell] of columns) {
      const [text, remark] = describeCell(name, index);
      const cell = Object.assign(row.insertCell(), { textContent: text, className: "number" });
      cell.dataset.heading = heading;
      if (remark) cell.append(createElement("small", { textContent: remark, className: "muted" }));
    }
    return row;
  });
  table.tBodies[0].replaceChildren(...rows);
}

// The list of cases, worst first, with its search and filter.

import { getJson } from "./api.js";
import { createElement, getElement, setListItems } from "./dom.js";

export const STATUS_LABELS = {
  unreviewed: "",
  pending: "Imported",
  edited: "Draft",
  accepted: "Accepted",
  rejected: "Rejected",
};

const isUndecided = (summary) => !["accepted", "rejected"].includes(summary.status);
const normalizeText = (text) => text.toLowerCase().replace(/[\s_-]+/g, " ");

export class CaseList {
  /** Each case's summary, list item and searchable text by ID, in list order. */
  #rows = new Map();
  #selectedId = null;
  #previousReply = null;

  constructor() {
    getElement("search").oninput = getElement("filter").onchange = () => this.applyFilter();
  }

  async refresh() {
    const summaries = await getJson("cases");
    const reply = JSON.stringify(summaries);
    if (reply === this.#previousReply) return;
    this.#previousReply = reply;
    // Cases keep their order while the page is open, so that a decision does not move its case.
    const ranks = new Map([...this.#rows.keys()].map((id, index) => [id, index]));
    summaries.sort((first, second) => (ranks.get(first.id) ?? ranks.size) - (ranks.get(second.id) ?? ranks.size));
    this.#rows = new Map(summaries.map((summary) => [summary.id, createRow(summary)]));
    const items = new DocumentFragment();
    for (const { item } of this.#rows.values()) items.append(item);
    getElement("cases").replaceChildren(items);
    this.#markSelection(true);
    this.applyFilter();
  }

  async refreshProblems() {
    const problems = await getJson("problems");
    const section = getElement("problems");
    section.hidden = !problems.length;
    section.querySelector("h2").textContent = `Not shown (${problems.length})`;
    setListItems(section.querySelector("ul"), problems);
    this.applyFilter();
  }

  getSummary(caseId) {
    return this.#rows.get(caseId)?.summary;
  }

  updateCase(summary) {
    if (!this.#rows.has(summary.id)) return;
    const row = createRow(summary);
    this.#rows.get(summary.id).item.replaceWith(row.item);
    this.#rows.set(summary.id, row);
    this.#previousReply = null;
    this.#markSelection(true);
    this.applyFilter();
  }

  selectCase(caseId) {
    this.#markSelection(false);
    this.#selectedId = caseId;
    this.#markSelection(true);
    // scrollIntoView would also scroll the page, away from the images in a narrow window.
    const scroller = getElement("list-scroller");
    const itemBox = this.#rows.get(caseId)?.item.getBoundingClientRect();
    const { top, bottom } = scroller.getBoundingClientRect();
    if (itemBox?.height) scroller.scrollTop += Math.min(itemBox.top - top, 0) || Math.max(itemBox.bottom - bottom, 0);
  }

  /** Return the ID of the nearest visible case after (`direction` 1) or before (-1) the selected one. */
  findNeighbor(direction) {
    return this.#listRowsFromSelection(direction, false).find(({ item }) => !item.hidden)?.summary.id;
  }

  /** Return the ID of the next visible case without a decision. The search wraps around. */
  findUndecided() {
    return this.#listRowsFromSelection(1, true).find(({ item, summary }) => !item.hidden && isUndecided(summary))?.summary.id;
  }

  applyFilter() {
    const query = normalizeText(getElement("search").value).trim();
    const filter = getElement("filter").value;
    const predicates = { all: () => true, undecided: isUndecided, flagged: (summary) => summary.reasons.length > 0 };
    const isIncluded = predicates[filter] ?? ((summary) => summary.status === filter);
    const rows = [...this.#rows.values()];
    for (const { item, summary, text } of rows) item.hidden = !isIncluded(summary) || !text.includes(query);
    const visibleCount = rows.filter(({ item }) => !item.hidden).length;
    const problemCount = getElement("problems").querySelectorAll("li").length;
    getElement("list-summary").textContent = [
      `${visibleCount < rows.length ? `${visibleCount} of ` : ""}${rows.length} ${rows.length === 1 ? "case" : "cases"}, worst first`,
      `${rows.filter(({ summary }) => isUndecided(summary)).length} undecided`,
      ...(problemCount ? [`${problemCount} not shown`] : []),
    ].join(" · ");
  }

  #listRowsFromSelection(direction, wraps) {
    const rows = direction > 0 ? [...this.#rows.values()] : [...this.#rows.values()].reverse();
    const index = rows.findIndex(({ summary }) => summary.id === this.#selectedId);
    return [...rows.slice(index + 1), ...(wraps ? rows.slice(0, Math.max(index, 0)) : [])];
  }

  #markSelection(isSelected) {
    this.#rows.get(this.#selectedId)?.item.firstChild.setAttribute("aria-current", isSelected);
  }
}

function createRow(summary) {
  const status = createElement("span", STATUS_LABELS[summary.status]);
  status.dataset.status = summary.status;
  const link = createElement("a");
  link.href = `#${summary.id}`;
  link.append(status, createElement("span", summary.name, "name"));
  if (summary.patient) link.append(createElement("small", summary.patient, "muted"));
  link.append(createElement("small", `${summary.quality} · model ${summary.model_number}`, "muted"));
  if (summary.reasons.length) link.append(createElement("small", `Needs review: ${summary.reasons[0]}`, "flag"));
  const item = createElement("li");
  item.append(link);
  const searchedTexts = [summary.name, summary.patient, summary.study, ...summary.reasons];
  return { summary, item, text: searchedTexts.map(normalizeText).join("\n") };
}

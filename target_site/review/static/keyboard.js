// Maps key presses to the names of the actions in main.js.

const ACTIONS_BY_KEY = {
  a: "accept", r: "reject", n: "next", p: "previous",
  v: "useCrosshair", g: "usePan", b: "useBrush", e: "useEraser", "[": "shrinkBrush", "]": "growBrush",
  c: "toggleBaseline", o: "togglePrediction", h: "toggleContours", u: "toggleUncertainty", f: "toggleFill",
  "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "resetZoom", m: "toggleEnlargement", "?": "showHelp",
};
const SLICE_STEPS_BY_KEY = { ArrowUp: -1, ArrowDown: 1, ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10 };

/** Call `runAction(name, argument)` for each shortcut. */
export function listenToKeys(runAction) {
  // A control keeps the arrow keys only if the reader reached it with Tab. After a click they change the slice.
  let isTabbing = false;
  addEventListener("pointerdown", () => (isTabbing = false), true);
  addEventListener("keydown", (event) => {
    isTabbing ||= event.key === "Tab";
    if (document.querySelector("dialog[open]")) return;
    if (["Enter", "Escape"].includes(event.key) && event.target.matches("input")) return event.target.blur();
    const action = findAction(event, isTabbing);
    if (!action) return;
    event.preventDefault();
    // A key that is held down must not decide on one case after another.
    if (!event.repeat || !["accept", "reject"].includes(action[0])) runAction(...action);
  });
}

function findAction(event, isTabbing) {
  const { target } = event;
  const key = event.key.toLowerCase();
  const isTextField = target.matches("[type=search], [type=number]");
  // Some layouts type brackets with AltGr or Option.
  if (event.altKey && !"[]".includes(key)) return null;
  if ((event.ctrlKey || event.metaKey) && !event.altKey) {
    if (target.matches("[type=search]")) return null;
    return { z: [event.shiftKey ? "redo" : "undo"], y: ["redo"] }[key];
  }
  if (event.key in SLICE_STEPS_BY_KEY) {
    const movesCaret = isTextField && ["ArrowLeft", "ArrowRight"].includes(event.key);
    if (movesCaret || (isTabbing && target.matches("input, select"))) return null;
    return ["moveSlice", SLICE_STEPS_BY_KEY[event.key]];
  }
  if (target.matches("[type=search]") || (isTextField && /^[\d+-]$/.test(key))) return null;
  if (/^[1-9]$/.test(key)) return ["selectStructure", Number(key)];
  return key in ACTIONS_BY_KEY ? [ACTIONS_BY_KEY[key]] : null;
}

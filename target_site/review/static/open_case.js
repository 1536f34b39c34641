// The case on screen: its mask, a cache of its slices, and the queue that saves its changes in order.

import { getBytes, getJson, postJson } from "./api.js";
import { Mask } from "./mask.js";

const MAX_CACHED_BYTES = 200e6;

export class OpenCase {
  #slices = new Map();
  #cachedBytes = 0;
  #queue = Promise.resolve();
  #queuedCount = 0;

  static async load(caseId) {
    return new OpenCase(await getJson(`cases/${caseId}`));
  }

  constructor({ runs, ...details }) {
    this.details = details;
    this.id = details.summary.id;
    this.mask = new Mask(details.shape, details.structures.length + 1, runs);
    /** The voxel count of each class in each read-only label layer that `prepareLayer` has returned. */
    this.layerVoxelCounts = new Map();
    /** The error of the latest save. Nothing more is saved until it is cleared. */
    this.saveError = null;
    /** The status that the failed save would have stored. */
    this.failedStatus = null;
  }

  get isSaving() {
    return this.#queuedCount > 0;
  }

  get hasUnsavedChanges() {
    return this.isSaving || this.mask.unsavedIndices.size > 0;
  }

  /** Wait until the server has computed a read-only layer. */
  async prepareLayer(layer) {
    if (!this.layerVoxelCounts.has(layer)) {
      this.layerVoxelCounts.set(layer, await getJson(`cases/${this.id}/layers/${layer}`));
    }
  }

  /** Return one slice in C order: float32 for the layer "scan", and uint8 for the others. */
  async getSlice(layer, axis, sliceIndex, channel = 0) {
    const path = `cases/${this.id}/layers/${layer}/${axis}/${sliceIndex}?channel=${channel}`;
    if (!this.#slices.has(path)) {
      const buffer = await getBytes(path);
      if ((this.#cachedBytes += buffer.byteLength) > MAX_CACHED_BYTES) {
        this.#slices.clear();
        this.#cachedBytes = buffer.byteLength;
      }
      this.#slices.set(path, layer === "scan" ? new Float32Array(buffer) : new Uint8Array(buffer));
    }
    return this.#slices.get(path);
  }

  /** Save the unsaved voxels with `status`, after any earlier save. The promise gives whether all is saved. */
  save(status, reader) {
    this.#queuedCount++;
    this.#queue = this.#queue.then(() => this.#sendRevision(status, reader)).finally(() => this.#queuedCount--);
    return this.#queue;
  }

  async #sendRevision(status, reader) {
    if (this.saveError) return false;
    const indices = this.mask.unsavedIndices;
    if (status === "edited" && !indices.size) return true;
    this.mask.unsavedIndices = new Set();
    try {
      const { revision, result_key } = this.details;
      const body = { base_revision: revision, result_key, status, reader, runs: this.mask.encodeRuns(indices) };
      Object.assign(this.details, await postJson(`cases/${this.id}/revisions`, body));
      return true;
    } catch (error) {
      for (const index of indices) this.mask.unsavedIndices.add(index);
      this.saveError = error;
      this.failedStatus = status;
      return false;
    }
  }
}

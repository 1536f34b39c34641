// The editable label volume: class indices in C order on the display axes, with undo and the unsaved changes.

const MAX_UNDO_COUNT = 200;

/** Return the two volume axes that are the rows and the columns of a slice across `axis`. */
export const getInPlaneAxes = (axis) => [0, 1, 2].filter((other) => other !== axis);

export class Mask {
  /** `runs` is flat: start index, length and class index of each foreground run. */
  constructor(shape, classCount, runs) {
    this.shape = shape;
    this.strides = [shape[1] * shape[2], shape[2], 1];
    this.voxels = new Uint8Array(shape[0] * shape[1] * shape[2]);
    this.voxelCounts = new Array(classCount).fill(0);
    for (let offset = 0; offset < runs.length; offset += 3) {
      this.voxels.fill(runs[offset + 2], runs[offset], runs[offset] + runs[offset + 1]);
      this.voxelCounts[runs[offset + 2]] += runs[offset + 1];
    }
    this.changeCount = 0;
    this.unsavedIndices = new Set();
    // A stroke maps each voxel index that it changed to the previous class index.
    this.stroke = new Map();
    this.undoStack = [];
    this.redoStack = [];
  }

  getSlice(axis, sliceIndex) {
    const [rowAxis, columnAxis] = getInPlaneAxes(axis);
    const [rowCount, columnCount] = [this.shape[rowAxis], this.shape[columnAxis]];
    const columnStride = this.strides[columnAxis];
    const slice = new Uint8Array(rowCount * columnCount);
    for (let row = 0, output = 0; row < rowCount; row++) {
      let input = sliceIndex * this.strides[axis] + row * this.strides[rowAxis];
      for (let column = 0; column < columnCount; column++, input += columnStride) slice[output++] = this.voxels[input];
    }
    return slice;
  }

  /**
   * Set the voxels whose centers lie within `radius` of a line segment in one slice, as part of the current stroke.
   * `start` and `end` are [row, column] voxel indices. `radius` has the unit of `spacing`.
   */
  paintSegment(axis, sliceIndex, start, end, radius, spacing, classIndex) {
    const axes = getInPlaneAxes(axis);
    const [rowSpacing, columnSpacing] = axes.map((other) => spacing[other]);
    const [rowStride, columnStride] = axes.map((other) => this.strides[other]);
    const [rowReach, columnReach] = [Math.floor(radius / rowSpacing), Math.floor(radius / columnSpacing)];
    const stepCount = Math.max(Math.abs(end[0] - start[0]), Math.abs(end[1] - start[1]), 1);
    for (let step = 0; step <= stepCount; step++) {
      const [centerRow, centerColumn] = start.map((value, i) => Math.round(value + ((end[i] - value) * step) / stepCount));
      const lastRow = Math.min(centerRow + rowReach, this.shape[axes[0]] - 1);
      const lastColumn = Math.min(centerColumn + columnReach, this.shape[axes[1]] - 1);
      for (let row = Math.max(centerRow - rowReach, 0); row <= lastRow; row++) {
        const maxSquaredOffset = radius ** 2 - ((row - centerRow) * rowSpacing) ** 2;
        for (let column = Math.max(centerColumn - columnReach, 0); column <= lastColumn; column++) {
          if (((column - centerColumn) * columnSpacing) ** 2 <= maxSquaredOffset) {
            this.setVoxel(sliceIndex * this.strides[axis] + row * rowStride + column * columnStride, classIndex);
          }
        }
      }
    }
  }

  /** Set one voxel as part of the current stroke. */
  setVoxel(index, classIndex) {
    const previous = this.voxels[index];
    if (previous === classIndex) return;
    if (!this.stroke.has(index)) this.stroke.set(index, previous);
    this.voxelCounts[previous]--;
    this.voxelCounts[classIndex]++;
    this.voxels[index] = classIndex;
    this.unsavedIndices.add(index);
    this.changeCount++;
  }

  finishStroke() {
    if (!this.stroke.size) return;
    this.undoStack = [...this.undoStack, this.#takeStroke()].slice(-MAX_UNDO_COUNT);
    this.redoStack = [];
  }

  /** Revert the latest stroke, and return the position of one of its voxels, or null if there is no stroke. */
  undo() {
    this.finishStroke();
    return this.#revertStroke(this.undoStack, this.redoStack);
  }

  /** The inverse of `undo`. */
  redo() {
    this.finishStroke();
    return this.#revertStroke(this.redoStack, this.undoStack);
  }

  /** Return the current values of the voxels at `indices` as flat runs. */
  encodeRuns(indices) {
    const runs = [];
    for (const index of Uint32Array.from(indices).sort()) {
      if (runs.at(-3) + runs.at(-2) === index && runs.at(-1) === this.voxels[index]) runs[runs.length - 2]++;
      else runs.push(index, 1, this.voxels[index]);
    }
    return runs;
  }

  #takeStroke() {
    const stroke = this.stroke;
    this.stroke = new Map();
    return stroke;
  }

  #revertStroke(sourceStack, destinationStack) {
    const stroke = sourceStack.pop();
    if (!stroke) return null;
    for (const [index, classIndex] of stroke) this.setVoxel(index, classIndex);
    destinationStack.push(this.#takeStroke());
    const [firstIndex] = stroke.keys();
    return this.strides.map((stride, axis) => Math.floor(firstIndex / stride) % this.shape[axis]);
  }
}

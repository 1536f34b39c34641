// Draws one slice at a time with NiiVue, and copies it to a plane's canvas.
//
// Given a whole scan, NiiVue rebuilds several RGBA copies of it on the GPU at each change of the window. For a CT of
// 512×512×300 each copy is 315 MB. An RGBA slice takes NiiVue's 2D texture path instead, which also has no limit of
// 2,048 pixels a side, and so shows radiographs at full resolution.

const NIFTI_RGBA32 = 2304;
const UNCERTAINTY_COLOR = [255, 34, 34];
const MAX_UNCERTAINTY_OPACITY = 0.8;

// NiiVue's own 2D shader can only fill the drawing. This one draws each structure's outline on its inner side, in
// screen pixels, so that two structures that touch both keep their color. NiiVue finds only one uniform
// in each declaration.
const createSliceShader = (outlinePixels) => `#version 300 es
precision highp float;
uniform highp sampler2D volume;
uniform highp sampler2D drawing;
uniform highp sampler2D colormap;
uniform float drawOpacity;
in vec3 texPos;
out vec4 color;
float getLabel(vec2 position) {
  return position == clamp(position, 0.0, 1.0) ? texture(drawing, position).r : 0.0;
}
void main() {
  vec2 position = texPos.xy;
  vec2 dx = ${outlinePixels}.0 * dFdx(position), dy = ${outlinePixels}.0 * dFdy(position);
  float label = getLabel(position);
  vec4 neighbors = vec4(getLabel(position - dx), getLabel(position + dx), getLabel(position - dy), getLabel(position + dy));
  float opacity = label == 0.0 ? 0.0 : neighbors == vec4(label) ? drawOpacity : 1.0;
  // The last row of the colormap texture holds the drawing's colors.
  ivec2 entry = ivec2(round(label * 255.0), textureSize(colormap, 0).y - 1);
  color = vec4(mix(texture(volume, position).rgb, texelFetch(colormap, entry, 0).rgb, opacity), 1.0);
}`;

export class SliceRenderer {
  #niivue;
  #images = new Map();

  static async create() {
    await import("./vendor/niivue.umd.js"); // It defines the global `niivue`. The case list does not wait for it.
    const canvas = document.createElement("canvas");
    document.createElement("div").append(canvas); // NiiVue styles the canvas's parent.
    const renderer = new SliceRenderer();
    renderer.#niivue = new niivue.Niivue({
      interactive: false,
      isResizeCanvas: false,
      forceDevicePixelRatio: -1,
      sliceType: niivue.SLICE_TYPE.AXIAL,
      crosshairWidth: 0,
      isOrientationTextVisible: false,
      loadingText: "",
      logLevel: "error",
    });
    await renderer.#niivue.attachToCanvas(canvas, false);
    renderer.#niivue.setCustomSliceShader(createSliceShader(Math.round(2 * devicePixelRatio)));
    return renderer;
  }

  /** Set the #RRGGBB color of each structure, and forget the previous case's slices. */
  setColors(colors) {
    const getComponents = (offset) => [0, ...colors.map((color) => parseInt(color.slice(offset, offset + 2), 16))];
    const indices = [0, ...colors.map((_, index) => index + 1)];
    this.#images.clear();
    this.#niivue.setDrawColormap({ R: getComponents(1), G: getComponents(3), B: getComponents(5), I: indices });
  }

  /** Return the NiiVue image that `drawSlice` fills. `size` and `spacing` are [rows, columns]. */
  async prepareImage(size, spacing) {
    const key = [size, spacing].join();
    if (!this.#images.has(key)) {
      const [[rowCount, columnCount], [dy, dx]] = [size, spacing];
      // The image is centered on the origin, about which NiiVue zooms.
      const affine = [dx, 0, 0, (-dx * (columnCount - 1)) / 2, 0, dy, 0, (-dy * (rowCount - 1)) / 2, 0, 0, 1, 0, 0, 0, 0, 1];
      const pixels = new Uint8Array(4 * rowCount * columnCount);
      const file = niivue.NVImage.createNiftiArray([columnCount, rowCount, 1], [dx, dy, 1], affine, NIFTI_RGBA32, pixels);
      this.#images.set(key, await niivue.NVImage.new(file.buffer, "slice.nii"));
    }
    return this.#images.get(key);
  }

  /**
   * Draw a slice on `canvas`. Arrays are in C order with the top row first. `labels` and `uncertainty` may be null.
   * `offset` is the [down, right] distance from the slice's center to the canvas's center, in the unit of the spacing.
   */
  drawSlice(canvas, image, { scan, labels, uncertainty, window, fillOpacity, zoom, offset }) {
    const viewer = this.#niivue;
    if (viewer.gl.isContextLost()) throw new Error("The browser has stopped WebGL for this page. Reload it.");
    const [, columnCount, rowCount] = image.hdr.dims;
    fillPixels(image.img, scan, uncertainty, window, rowCount, columnCount);
    if (viewer.canvas.width !== canvas.width || viewer.canvas.height !== canvas.height) {
      Object.assign(viewer.canvas, { width: canvas.width, height: canvas.height });
    }
    viewer.volumes = [image];
    viewer.back = image;
    viewer.refreshLayers(image, 0);
    viewer.createEmptyDrawing();
    for (let row = 0; labels && row < rowCount; row++) {
      viewer.drawBitmap.set(labels.subarray(row * columnCount, (row + 1) * columnCount), (rowCount - 1 - row) * columnCount);
    }
    viewer.drawOpacity = fillOpacity;
    viewer.scene.pan2Dxyzmm = [-offset[1] * zoom, offset[0] * zoom, 0, zoom];
    viewer.refreshDrawing(true);
    canvas.getContext("2d").drawImage(viewer.canvas, 0, 0);
  }
}

/** Apply the window, and tint uncertain voxels. `pixels` is RGBA with the bottom row first. */
function fillPixels(pixels, scan, uncertainty, { level, width }, rowCount, columnCount) {
  const output = new Uint8ClampedArray(pixels.buffer, pixels.byteOffset, pixels.length);
  const [minValue, scale] = [level - width / 2, 255 / width];
  for (let row = 0, index = 0; row < rowCount; row++) {
    let offset = 4 * (rowCount - 1 - row) * columnCount;
    for (let column = 0; column < columnCount; column++, index++, offset += 4) {
      output[offset] = output[offset + 1] = output[offset + 2] = (scan[index] - minValue) * scale;
      output[offset + 3] = 255;
      if (uncertainty?.[index]) {
        const opacity = (MAX_UNCERTAINTY_OPACITY * uncertainty[index]) / 255;
        for (let component = 0; component < 3; component++) {
          output[offset + component] += (UNCERTAINTY_COLOR[component] - output[offset + component]) * opacity;
        }
      }
    }
  }
}

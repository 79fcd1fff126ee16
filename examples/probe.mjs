// A whole YOLOv8 application for Node.js 26, to try on the probe. It prints its detections as JSON.
//
//   npm install onnxruntime-web sharp
//   node probe.mjs DIR/model.onnx DIR/images > detections.json
import { readFileSync, readdirSync } from "node:fs";
import { join } from "node:path";
import * as ort from "onnxruntime-web";
import sharp from "sharp";

const [modelPath, imageDirectory] = process.argv.slice(2);
const session = await ort.InferenceSession.create(readFileSync(modelPath));
const side = session.inputMetadata[0].shape[2];

function iou([ax, ay, aw, ah], [bx, by, bw, bh]) {
  const w = Math.max(0, Math.min(ax + aw, bx + bw) - Math.max(ax, bx));
  const h = Math.max(0, Math.min(ay + ah, by + bh) - Math.max(ay, by));
  return (w * h) / (aw * ah + bw * bh - w * h);
}

async function detectObjects(name) {
  const image = sharp(join(imageDirectory, name), { autoOrient: true }).removeAlpha();
  const { width, height } = (await image.metadata()).autoOrient;
  const scale = side / Math.max(width, height);
  const [w, h] = [Math.round(width * scale), Math.round(height * scale)];
  const [left, top] = [(side - w) >> 1, (side - h) >> 1];
  const pixels = await image.resize(w, h, { fit: "fill" }).raw().toBuffer();
  const input = new Float32Array(3 * side * side).fill(114 / 255);
  for (let i = 0; i < pixels.length; i++) {
    const [c, x, y] = [i % 3, Math.floor(i / 3) % w, Math.floor(i / 3 / w)];
    input[(c * side + y + top) * side + x + left] = pixels[i] / 255;
  }

  const { output0 } = await session.run({ images: new ort.Tensor(input, [1, 3, side, side]) });
  const [, rows, slots] = output0.dims;
  const candidates = [];
  for (let slot = 0; slot < slots; slot++) {
    const column = Array.from({ length: rows }, (_, row) => output0.data[row * slots + slot]);
    const [cx, cy, bw, bh, ...scores] = column;
    const score = Math.max(...scores);
    if (score < 0.25) continue;
    const bbox = [cx - bw / 2 - left, cy - bh / 2 - top, bw, bh].map((value) => value / scale);
    candidates.push({ file_name: name, category_id: scores.indexOf(score), bbox, score });
  }
  const kept = [];
  for (const candidate of candidates.sort((a, b) => b.score - a.score)) {
    const sameClass = kept.filter((other) => other.category_id === candidate.category_id);
    if (sameClass.every((other) => iou(candidate.bbox, other.bbox) <= 0.5)) kept.push(candidate);
  }
  return kept;
}

const detections = [];
for (const name of readdirSync(imageDirectory)) detections.push(...(await detectObjects(name)));
console.log(JSON.stringify(detections));

// Loads crops from their shards, and draws each with its outline.

const MAX_CACHED_SHARDS = 64;
const OUTLINE_COLOR = "#ffe14a";
/** Promises of each shard's crops by shard index, least recently used first. */
const shards = new Map();

/** Each shard calls this. */
function registerCrops(digest, crops) {
  if (digest === index.digest) document.currentScript.crops = crops;
}

function loadShard(shardIndex) {
  return new Promise((resolve, reject) => {
    const script = document.createElement("script"), path = `${index.shardPrefix}${shardIndex}.js`;
    script.src = `${path}?${index.digest}`;
    script.onload = script.onerror = () => {
      script.remove();
      if (script.crops) resolve(script.crops);
      else reject(new Error(`${path} is missing, or is for other masks. Reload this page, with its directory beside it.`));
    };
    document.head.append(script);
  });
}

async function loadCrop(cropIndex) {
  const shardIndex = Math.floor(cropIndex / index.shardSize);
  const shard = shards.get(shardIndex) ?? loadShard(shardIndex);
  shards.delete(shardIndex);
  shards.set(shardIndex, shard);
  if (shards.size > MAX_CACHED_SHARDS) shards.delete(shards.keys().next().value);
  const crop = (await shard)[cropIndex % index.shardSize], image = new Image();
  image.src = `data:image/jpeg;base64,${crop.jpeg}`;
  await image.decode();
  return { ...crop, image };
}

/** Returns the run lengths of a compressed COCO RLE. `decompress_run_lengths` in Python describes the format. */
function decompressRunLengths(counts) {
  const runs = [];
  let value = 0, weight = 1;
  for (const character of counts) {
    const digit = character.charCodeAt(0) - 48, isLast = digit < 32;
    value += (isLast && digit >= 16 ? digit - 32 : digit & 31) * weight;
    weight *= 32;
    if (!isLast) continue;
    runs.push(runs.length > 2 ? value + runs.at(-2) : value);
    [value, weight] = [0, 1];
  }
  return runs;
}

/** Returns the pixel edges between a mask and its background, in image coordinates. */
function traceOutline([left, top, height, counts]) {
  const columns = [], path = new Path2D();  // For each column, the rows at which the mask starts or stops.
  let stop = 0;
  decompressRunLengths(counts).forEach((length, runIndex) => {
    let start = stop;
    stop += length;
    while (runIndex % 2 && start < stop) {
      const x = Math.floor(start / height), end = Math.min(stop, (x + 1) * height);
      (columns[x] ??= []).push(start - x * height, end - x * height);
      start = end;
    }
  });
  const addSegment = (x0, y0, x1, y1) => {
    path.moveTo(left + x0, top + y0);
    path.lineTo(left + x1, top + y1);
  };
  for (let x = 0; x <= columns.length; x++) {
    for (const y of columns[x] ?? []) addSegment(x, y, x + 1, y);
    // Two adjacent columns differ between alternate pairs of their merged rows.
    const rows = [...columns[x - 1] ?? [], ...columns[x] ?? []].sort((a, b) => a - b);
    for (let i = 0; i < rows.length; i += 2) if (rows[i] < rows[i + 1]) addSegment(x, rows[i], x, rows[i + 1]);
  }
  return path;
}

/** Returns a copy of `image` whose 1st and 99th percentiles are black and white. */
function maximizeContrast(image) {
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  const pixels = context.getImageData(0, 0, image.width, image.height), values = pixels.data;
  const sorted = values.filter((_, i) => i % 4 < 3).sort();
  const [low, high] = [0.01, 0.99].map(quantile => sorted[Math.floor(quantile * sorted.length)]);
  if (low === high) return image;
  for (let i = 0; i < values.length; i++) if (i % 4 < 3) values[i] = 255 * (values[i] - low) / (high - low);
  context.putImageData(pixels, 0, 0);
  return context.canvas;
}

/** Fills `canvas`, which is `cssSide` CSS pixels wide, with a result of `loadCrop`. */
function drawCrop(canvas, cssSide, crop, { showsOutlines, maximizesContrast }) {
  canvas.width = canvas.height = Math.round(cssSide * devicePixelRatio);
  const context = canvas.getContext("2d"), [left, top, side] = crop.view, scale = canvas.width / side;
  context.setTransform(scale, 0, 0, scale, -left * scale, -top * scale);
  context.imageSmoothingQuality = "high";
  context.drawImage(maximizesContrast ? maximizeContrast(crop.image) : crop.image, ...crop.region);
  if (!showsOutlines) return;
  const cssPixel = side / cssSide;
  const strokePath = (path, color, width) => {
    Object.assign(context, { strokeStyle: color, lineWidth: width * cssPixel, lineCap: "square" });
    context.stroke(path);
  };
  const [x0, y0, x1, y1] = crop.box, box = new Path2D();
  box.rect(x0, y0, x1 - x0, y1 - y0);
  context.setLineDash([2 * cssPixel, 4 * cssPixel]);
  strokePath(box, "#fff9", 1);
  context.setLineDash([]);
  if (!crop.mask) return;
  const outline = traceOutline(crop.mask);
  strokePath(outline, "#0008", 3);  // Keeps the outline visible on a bright image.
  strokePath(outline, OUTLINE_COLOR, 1.5);
}

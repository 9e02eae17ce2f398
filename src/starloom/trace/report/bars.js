// Reverses `pack` in lanes.py, and indexes the bars so that a frame costs the same however many there are.
async function unpack({ columns, bytes }) {
  const text = atob(bytes);
  const packed = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) packed[i] = text.charCodeAt(i);
  const stream = new Response(packed).body.pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const types = { float64: Float64Array, float32: Float32Array, uint32: Uint32Array, uint8: Uint8Array };
  const found = {};
  let offset = 0;
  for (const [name, type, count] of columns) {
    found[name] = new types[type](count);
    const target = new Uint8Array(found[name].buffer);
    const size = types[type].BYTES_PER_ELEMENT;
    for (let plane = 0; plane < size; plane++) {
      for (let i = plane; i < target.length; i += size) target[i] = planes[offset++];
    }
  }
  return found;
}

function accumulate(steps) {
  for (let i = 1; i < steps.length; i++) steps[i] += steps[i - 1];
  return steps;
}

async function loadBars() {
  const bars = await unpack(data.packed);
  bars.start = accumulate(bars.step);
  bars.detail = accumulate(bars.detailStep);
  bars.id = accumulate(bars.idStep);
  bars.busy = accumulate(bars.length.slice()); // up to and including each bar
  bars.reach = new Float64Array(bars.start.length); // the latest end so far in its layer
  for (const { first, last } of data.rows.flatMap((row) => row.layers)) {
    let reach = -Infinity;
    for (let i = first; i < last; i++) {
      bars.reach[i] = reach = Math.max(reach, bars.start[i] + bars.length[i]);
    }
  }
  return bars;
}

// Calls `wide(i, left, right)` for each bar on screen that is wide enough to see, and
// `crowd(i, x, share)` for each column of pixels that has narrower ones: i is one of them, and
// `share` is how much of the column's time they fill.
function visit(bars, { first, last }, wide, crowd) {
  const perPixel = view.perPixel;
  let i = search(bars.reach, view.from, first, last);
  while (i < last && bars.start[i] <= view.to) {
    const left = view.x(bars.start[i]);
    if (bars.length[i] >= perPixel) {
      const right = left + bars.length[i] / perPixel;
      if (right > GUTTER) wide(i, Math.max(left, GUTTER - 4), Math.min(right, GUTTER + view.width + 4));
      i++;
      continue;
    }
    const x = Math.floor(left);
    let next = search(bars.start, view.time(x + 1), i + 1, last);
    if (next - 1 > i && bars.length[next - 1] >= perPixel) next--;
    const filled = bars.busy[next - 1] - bars.busy[i] + bars.length[i];
    // The bar under the middle of the busy time, so that colours appear in proportion to time.
    crowd(search(bars.busy, bars.busy[next - 1] - filled / 2, i, next - 1), x, filled / perPixel);
    i = next;
  }
}

// The bar of a layer at a time, or within two pixels of it; otherwise -1.
function barAt(bars, { first, last }, time) {
  for (const slack of [0, 2 * view.perPixel]) {
    const i = search(bars.reach, time - slack, first, last);
    if (i < last && bars.start[i] <= time + slack) return i;
  }
  return -1;
}

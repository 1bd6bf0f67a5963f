// Latency histograms, and memory over time.
/* global count, duration, element, explain, shape, share, size */
/* exported histogram, memoryPlot */
'use strict';

/**
 * A plot that is drawn afresh whenever its width changes, so that its text keeps its size.
 * @param {number} height @param {(width: number) => SVGElement[]} draw
 */
function plot(height, draw) {
  const svg = shape('svg', {height});
  const box = element('div', {}, svg);
  new ResizeObserver(() => svg.replaceChildren(...draw(box.clientWidth))).observe(box);
  return box;
}

/**
 * Bucket 0 counts zeros, and bucket N the times from 2^(N-1) ns. Heights go by the square root, so
 * that a tail of a few stays visible beside a peak of millions.
 * @param {string} title @param {number[]} buckets
 */
function histogram(title, buckets) {
  const TOP = 16, BASE = 100, FEWEST = 10;
  const total = buckets.reduce((sum, each) => sum + each, 0);
  const peak = Math.max(...buckets);
  const used = buckets.flatMap((each, index) => each ? [index] : []);
  if (!total) return element('div', {}, element('h3', {}, `${title}: none finished`));
  const spare = Math.max(0, FEWEST - (used[used.length - 1] - used[0] + 1));
  const first = Math.max(0, used[0] - Math.floor(spare / 2));
  const columns = used[used.length - 1] + Math.ceil(spare / 2) - first + 1;
  /** @param {number} bucket */
  const from = (bucket) => duration(bucket ? 2 ** (bucket - 1) : 0);

  return element('div', {class: 'histogram'}, element('h3', {}, title), plot(BASE + 18, (width) => {
    const step = width / columns;
    const every = Math.ceil(62 / step);
    const shapes = [shape('line', {class: 'grid', x1: 0, x2: width, y1: BASE, y2: BASE})];
    for (let column = 0; column < columns; column++) {
      const bucket = first + column, x = column * step, found = buckets[bucket] ?? 0;
      if (column % every === 0 && x < width - 50) {
        shapes.push(shape('line', {class: 'grid', x1: x, x2: x, y1: BASE, y2: BASE + 14}),
            shape('text', {x: x + 3, y: BASE + 14}, from(bucket)));
      }
      if (!found) continue;
      const height = Math.max(2, (BASE - TOP) * Math.sqrt(found / peak));
      const bar = shape('rect',
          {class: 'column', x: x + 1, y: BASE - height, width: Math.max(step - 2, 1), height});
      shapes.push(explain(bar, () =>
        [`${from(bucket)} to ${from(bucket + 1)}`, `${count(found)} (${share(found, total)})`]));
      if (found === peak || count(found).length * 7 < step) {
        shapes.push(shape('text', {'x': x + step / 2, 'y': BASE - height - 3, 'text-anchor': 'middle'},
            count(found)));
      }
    }
    return shapes;
  }));
}

/** @typedef {{name: string, points: [number, number][]}} Series of nanoseconds and bytes */

/**
 * @param {string} title @param {Series[]} series @param {number} from @param {number} to
 * @param {number[]} marks the times of triggers
 */
function memoryPlot(title, series, from, to, marks) {
  const COLOURS = ['#2f7ed8', '#e8710a', '#1e9e63', '#c0399f', '#8c6d31', '#12a5b8', '#d93025', '#7e6bd9'];
  const LEFT = 62, TOP = 10, BASE = 170, TICKS = 4;
  const highest = Math.max(1, ...series.map(({points}) =>
    points.reduce((most, [, bytes]) => Math.max(most, bytes), 0)));
  const unit = 2 ** Math.ceil(Math.log2(highest / TICKS / 4));
  const ceiling = Math.ceil(highest / TICKS / unit) * unit * TICKS;
  /** @param {number} bytes */
  const y = (bytes) => BASE - (BASE - TOP) * bytes / ceiling;

  const box = plot(BASE + 20, (width) => {
    /** @param {number} time */
    const x = (time) => LEFT + (width - LEFT) * (time - from) / (to - from || 1);
    const shapes = [];
    for (let tick = 0; tick <= TICKS; tick++) {
      const bytes = ceiling * tick / TICKS, time = from + (to - from) * tick / TICKS;
      const anchor = tick === TICKS ? 'end' : tick ? 'middle' : 'start';
      shapes.push(shape('line', {class: 'grid', x1: LEFT, x2: width, y1: y(bytes), y2: y(bytes)}),
          shape('text', {'x': LEFT - 6, 'y': y(bytes) + 4, 'text-anchor': 'end'}, size(bytes)),
          shape('text', {'x': x(time), 'y': BASE + 16, 'text-anchor': anchor}, duration(time)));
    }
    for (const time of marks.filter((mark) => mark >= from && mark <= to)) {
      shapes.push(shape('line', {class: 'mark', x1: x(time), x2: x(time), y1: TOP, y2: BASE}));
    }
    return shapes.concat(series.map(({points}, index) => shape('polyline', {
      stroke: COLOURS[index],
      points: points.map(([time, bytes]) => `${x(time)},${y(bytes)}`).join(' '),
    })));
  });
  explain(box, (event) => {
    const {left, width} = box.getBoundingClientRect();
    const time = from + (to - from) * (event.clientX - left - LEFT) / (width - LEFT);
    return time < from ? [] : [`At ${duration(time)}`, ...series.flatMap(({name, points}) =>
      points.filter(([at]) => at <= time).slice(-1).map(([, bytes]) => `${size(bytes)}  ${name}`))];
  });
  const legend = series.map(({name}, index) =>
    element('span', {style: `border-color: ${COLOURS[index]}`}, name));
  return element('div', {}, element('h3', {}, title), box, element('div', {class: 'legend'}, ...legend));
}

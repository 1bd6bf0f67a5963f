// A flame graph, with callers above. Only frames that are wide enough to see become elements.
/* global element, explain, share */
/* exported flameGraph */
'use strict';

/**
 * @typedef {object} Frame
 * @property {string} name
 * @property {number} weight with all that it called
 * @property {boolean} inKernel
 * @property {boolean} [matches] the search
 * @property {number} matched the weight, in and under it, that does
 * @property {number} depth
 * @property {Frame} [parent]
 * @property {Frame[]} children
 */

/** @typedef {{nodes: number[], names: string[], total: number}} FlameData */

/** Parents come before their children. @param {FlameData} data */
function unpackFrames({nodes, names, total}) {
  /** @type {Frame[]} */
  const frames = [
    {name: 'all', weight: total, matched: 0, inKernel: false, depth: 0, children: []},
  ];
  for (let at = 0; at < nodes.length; at += 4) {
    const parent = frames[nodes[at]];
    const frame = {
      name: names[nodes[at + 1]] || '[unknown]',
      inKernel: nodes[at + 2] === 1,
      weight: nodes[at + 3],
      matched: 0,
      depth: parent.depth + 1,
      parent,
      children: [],
    };
    parent.children.push(frame);
    frames.push(frame);
  }
  for (const frame of frames) frame.children.sort((a, b) => b.weight - a.weight);
  return frames;
}

/** A function keeps its colour wherever it appears. @param {Frame} frame @param {number} hue */
function frameColour({name, inKernel, depth}, hue) {
  if (depth < 2) return '#c9d0dc';
  let hash = 0;
  for (const character of name) hash = (hash * 31 + character.charCodeAt(0)) % 1009;
  return inKernel ? `hsl(${125 + hash % 30} 38% ${72 + hash % 9}%)` :
                    `hsl(${hue + hash % 36} 85% ${72 + hash % 9}%)`;
}

/** Sets `matched` throughout, so that recursion counts once. @param {Frame[]} frames @param {string} text */
function markMatches(frames, text) {
  const wanted = text.toLowerCase();
  for (const frame of frames) frame.matched = 0;
  for (let index = frames.length - 1; wanted && index > 0; index--) {
    const frame = frames[index];
    frame.matches = frame.name.toLowerCase().includes(wanted);
    if (frame.matches) frame.matched = frame.weight;
    if (frame.parent) frame.parent.matched += frame.matched;
  }
}

/** @param {FlameData} data @param {(weight: number) => string} format @param {number} hue */
function flameGraph(data, format, hue) {
  const ROW = 19, FIRST_ROWS = 20, NARROWEST = 0.001;
  const frames = unpackFrames(data), [root] = frames;
  const input = element('input', {'type': 'search', 'placeholder': 'Search', 'aria-label': 'Search'});
  const status = element('span', {class: 'faint', role: 'status'});
  const reset = element('button', {}, 'Reset zoom');
  const more = element('button', {});
  const canvas = element('div', {class: 'frames'});
  let top = root, rowsBelow = FIRST_ROWS;

  /** @param {Frame} frame @param {number} left @param {number} width as shares of the graph */
  function place(frame, left, width) {
    const node = element('div', {class: 'frame'}, width > 0.015 && frame.name);
    node.classList.toggle('above', frame.depth < top.depth);
    if (frame.matched) {
      node.classList.add(frame.matches ? 'match' : 'leads');
      node.style.setProperty('--tint', `${10 + 45 * frame.matched / frame.weight}%`);
    }
    Object.assign(node.style, {
      left: `${100 * left}%`,
      width: `${100 * width}%`,
      top: `${frame.depth * ROW}px`,
      background: frameColour(frame, hue),
    });
    node.onclick = () => draw(frame);
    canvas.append(explain(node, () => [
      frame.inKernel ? `${frame.name} (kernel)` : frame.name,
      `${format(frame.weight)}, ${share(frame.weight, root.weight)} of all`,
    ]));
  }

  /** @param {Frame} zoomed */
  function draw(zoomed) {
    top = zoomed;
    canvas.replaceChildren();
    for (let frame = top.parent; frame; frame = frame.parent) place(frame, 0, 1);
    let deepest = 0;
    const pending = [{frame: top, left: 0}];
    for (const {frame, left} of pending) {
      if (frame.depth < top.depth + rowsBelow) place(frame, left, frame.weight / top.weight);
      deepest = frame.depth;
      let next = left;
      for (const child of frame.children) {
        if (child.weight < top.weight * NARROWEST) break;
        pending.push({frame: child, left: next});
        next += child.weight / top.weight;
      }
    }
    const rows = Math.min(deepest + 1, top.depth + rowsBelow);
    canvas.style.height = `${rows * ROW}px`;
    canvas.classList.toggle('searching', input.value !== '');
    more.hidden = rows > deepest;
    more.textContent = `Show ${deepest + 1 - rows} more levels`;
    reset.disabled = top === root;
    const {matched} = root;
    status.textContent = input.value ? `${share(matched, root.weight)} matches: ${format(matched)}` :
                                       'Click a frame to zoom in. The kernel’s frames are green.';
  }

  input.oninput = () => {
    markMatches(frames, input.value);
    draw(top);
  };
  more.onclick = () => {
    rowsBelow = Infinity;
    draw(top);
  };
  reset.onclick = () => draw(root);
  draw(root);
  return {
    node: element('div', {class: 'flame'}, element('div', {class: 'tools'}, input, status, reset),
        canvas, more),
    /** @param {string} text */
    search(text) {
      input.value = text;
      markMatches(frames, text);
      draw(root);
    },
  };
}

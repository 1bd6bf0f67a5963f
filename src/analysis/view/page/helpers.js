// Figures, elements and tables. Names reach the page only as text nodes, never as markup.
/* exported duration, size, count, share, element, shape, explain, table */
'use strict';

/** @param {number} value @param {number} step @param {string[]} units */
function scaled(value, step, units) {
  let unit = 0;
  for (; value >= 999.5 && unit < units.length - 1; unit++) value /= step;
  const digits = !unit || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
  return `${value.toFixed(digits)} ${units[unit]}`;
}

/** @param {number} ns */
const duration = (ns) => scaled(ns, 1000, ['ns', 'µs', 'ms', 's']);
/** @param {number} bytes */
const size = (bytes) => scaled(bytes, 1024, ['B', 'KiB', 'MiB', 'GiB', 'TiB']);
/** @param {number} number */
const count = (number) => number.toLocaleString('en-US');
/** @param {number} part @param {number} whole */
const share = (part, whole) => whole ? `${(100 * part / whole).toFixed(1)}%` : '–';

/** Shows the characters that would hide or reorder the text around them. @param {string} text */
function printable(text) {
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, (character) => {
    const code = character.charCodeAt(0);
    return `\\${code < 256 ? 'x' : 'u'}${code.toString(16).padStart(2, '0')}`;
  });
}

/** @typedef {Node | string | false | undefined} Child */

/**
 * @template {Element} T
 * @param {T} node @param {Record<string, string | number>} attributes @param {Child[]} children
 */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, `${value}`);
  for (const child of children) {
    if (child) node.append(typeof child === 'string' ? printable(child) : child);
  }
  return node;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, string | number>} attributes @param {Child[]} children
 */
function element(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Child[]} children */
function shape(tag, attributes, ...children) {
  return fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
}

/**
 * Gives a node a tooltip.
 * @template {HTMLElement | SVGElement} T
 * @param {T} node @param {(event: MouseEvent) => string[]} lines
 */
function explain(node, lines) {
  const tip = /** @type {HTMLElement} */ (document.getElementById('tip'));
  node.onmousemove = (event) => {
    tip.textContent = lines(event).map(printable).join('\n');
    tip.hidden = !tip.textContent;
    tip.style.left = '0';
    const left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24);
    const top = Math.min(event.clientY + 18, innerHeight - tip.offsetHeight - 8);
    Object.assign(tip.style, {left: `${Math.max(left, 0)}px`, top: `${Math.max(top, 0)}px`});
  };
  node.onmouseleave = () => {
    tip.hidden = true;
  };
  return node;
}

/**
 * A column of numbers has a `format`. `bar` is a row's share of the largest, behind the cell.
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: any) => any} value
 * @property {(value: number) => string} [format]
 * @property {(row: any) => number} [bar]
 * @property {(row: any) => string[]} [more] lines for its tooltip
 */

/** @param {Column} column @param {any} row @param {any[]} rows */
function cell(column, row, rows) {
  const value = column.value(row);
  if (column.format) return element('td', {}, value === undefined ? '–' : column.format(value));
  const node = element('td', {class: column.bar ? 'text bar' : 'text'}, value);
  if (column.bar) {
    const largest = Math.max(1, ...rows.map(column.bar));
    node.style.setProperty('--share', `${100 * column.bar(row) / largest}%`);
  }
  return explain(node, () => column.more?.(row) ?? [value]);
}

/**
 * A table that sorts by any column, and starts with its first few rows.
 * @param {any[]} rows @param {Column[]} columns @param {(row: any) => void} [choose]
 */
function table(rows, columns, choose) {
  const FIRST_ROWS = 8;
  const order = [...rows];
  const body = element('tbody', {});
  const more = element('button', {}, `Show ${rows.length - FIRST_ROWS} more`);
  more.hidden = rows.length <= FIRST_ROWS;
  /** @type {any} */
  let chosen;

  const draw = () => body.replaceChildren(...order.slice(0, more.hidden ? undefined : FIRST_ROWS)
      .map((row) => {
        const line = element('tr', {}, ...columns.map((column) => cell(column, row, rows)));
        if (!choose) return line;
        line.className = row === chosen ? 'choice chosen' : 'choice';
        line.onclick = () => {
          choose(chosen = row);
          draw();
        };
        return line;
      }));
  const headings = columns.map(({title, value, format}) => {
    const heading = element('th', {class: format ? '' : 'text'}, element('button', {}, title));
    heading.onclick = () => {
      for (const other of headings) other.removeAttribute('aria-sort');
      heading.setAttribute('aria-sort', format ? 'descending' : 'ascending');
      order.sort((a, b) =>
        format ? (value(b) ?? 0) - (value(a) ?? 0) : value(a).localeCompare(value(b)));
      draw();
    };
    return heading;
  });
  more.onclick = () => {
    more.hidden = true;
    draw();
  };
  draw();
  const head = element('thead', {}, element('tr', {}, ...headings));
  return element('div', {class: 'table'}, element('table', {}, head, body), more);
}

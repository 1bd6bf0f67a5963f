// Builds the page. `report` is what `kymo report --json` prints; html.c adds the rest of the data.
/* global count, duration, element, flameGraph, histogram, memoryPlot, share, size, table */
'use strict';

const data = JSON.parse(document.getElementById('data')?.textContent ?? '');
const {report} = data;
const {trace} = report;
const windowLength = trace.to_ns - trace.from_ns;

/** @param {any} row */
const processLabel = (row) => `${row.process || '[unknown]'} (pid ${row.pid})`;
/** @param {any} thread */
const threadLabel = (thread) => thread ? `${thread.name || thread.process} (tid ${thread.tid})` : '';
/** @param {number} ns */
const moment = (ns) => `${((ns - trace.start_ns) / 1e9).toFixed(3)} s`;
/** @param {any} row */
const growth = (row) => row.peak_bytes - row.first_bytes;
/** @param {any[]} rows @param {(row: any) => number} key */
const largest = (rows, key) => rows.reduce((a, b) => key(b) > key(a) ? b : a, rows[0]);

/** @param {string} id @param {string} title @param {string} note @param {Child[]} children */
function section(id, title, note, ...children) {
  return element('section', {id, 'aria-label': title},
      element('h2', {}, title, element('small', {}, note)), ...children);
}

/** @param {Child[]} children */
const split = (...children) => element('div', {class: 'split'}, ...children);

function heading() {
  const whole = trace.end_ns - trace.start_ns;
  const facts = [
    windowLength < whole ? `${moment(trace.from_ns)} to ${moment(trace.to_ns)} of ${duration(whole)}` :
                           duration(whole),
    trace.target && trace.path, trace.host, trace.kernel && `Linux ${trace.kernel}`, trace.wall_time,
    ...Object.entries(trace.labels).map(([key, value]) => `${key}=${value}`),
  ];
  return element('header', {}, element('h1', {}, trace.target || trace.path),
      element('p', {class: 'faint'}, facts.filter(Boolean).join(' · ')),
      ...report.triggers.slice(0, 5).map((/** @type {any} */ trigger) =>
        element('div', {class: 'banner trigger'},
            element('b', {}, `Trigger: ${trigger.name} ${trigger.subject}`),
            ` at ${moment(trigger.time_ns)}`, trigger.detail && `: ${trigger.detail}`)),
      ...report.notices.map((/** @type {string} */ notice) => element('div', {class: 'banner'}, notice)));
}

function tiles() {
  /** @param {string} id @param {string} title @param {string} figure @param {string} name */
  const tile = (id, title, figure, name) => element('a', {class: 'tile', href: `#${id}`},
      element('h3', {}, title), element('b', {}, figure), element('span', {}, name));
  // Scheduling data shows the whole machine, and the headlines are about what was recorded.
  const processes = data.targets.length ?
      data.targets.map((/** @type {number} */ index) => report.processes[index]) : report.processes;
  const [busiest] = processes, [hottest] = report.functions, [wait] = report.waits;
  const [grower] = report.memory_growth, [staller] = report.reclaim_stalls;
  const slowest = largest(report.spans, (span) => span.max_ns);
  const queued = largest(processes, (row) => row.runnable.max_ns);
  return element('div', {class: 'tiles'},
      slowest?.count && tile('spans', 'Slowest span', duration(slowest.max_ns), slowest.name),
      hottest && tile('stacks', 'Hottest function', share(hottest.self, report.weight), hottest.name),
      busiest?.cpu_ns && tile('cpu', 'Most CPU time', duration(busiest.cpu_ns), processLabel(busiest)),
      queued?.runnable.max_ns &&
          tile('cpu', 'Longest CPU delay', duration(queued.runnable.max_ns), processLabel(queued)),
      wait && tile('waits', 'Longest wait', duration(wait.waits.max_ns), threadLabel(wait.thread)),
      grower && tile('memory', 'Most memory growth', size(growth(grower)), processLabel(grower)),
      staller && tile('memory', 'Stalled in reclaim', duration(staller.stalls.total_ns), processLabel(staller)));
}

function spansSection() {
  if (!report.spans.length) return undefined;
  const side = element('div', {});
  /** @param {any} span */
  const choose = (span) => side.replaceChildren(
      histogram(`Durations of ${span.name}`, data.span_histograms[report.spans.indexOf(span)]));
  /** @param {string} title @param {string} key */
  const time = (title, key) => ({
    title, format: duration, value: (/** @type {any} */ span) => span.count ? span[key] : undefined,
  });
  choose(report.spans[0]);
  return section('spans', 'Spans', 'click one for its histogram', split(table(report.spans, [
    {
      title: 'Name',
      value: (span) => span.name + (span.unfinished ? ` (+${count(span.unfinished)} unfinished)` : ''),
      bar: (span) => span.total_ns,
    },
    {title: 'Count', value: (span) => span.count, format: count},
    time('Total', 'total_ns'), time('Self', 'self_ns'), time('p50', 'p50_ns'), time('p99', 'p99_ns'),
    time('Max', 'max_ns'),
  ], choose), side));
}

function stacksSection() {
  if (!report.samples) return undefined;
  const unit = report.weight === report.samples ? 'samples' : report.event;
  const flame = flameGraph(data.cpu_flame, (weight) => `${count(weight)} ${unit}`, 12);
  /** @param {number} weight */
  const format = (weight) => share(weight, report.weight);
  const event = report.event && report.event !== 'cpu-clock' ? ` of ${report.event}` : '';
  return section('stacks', 'On CPU', `${count(report.samples)} samples${event}`, flame.node,
      table(report.functions, [
        {title: 'Function', value: (row) => row.name, bar: (row) => row.self},
        {title: 'Self', value: (row) => row.self, format},
        {title: 'Total', value: (row) => row.total, format},
        {
          title: 'Mostly called from',
          value: (row) => (row.stack ?? []).slice(1, 4).join(' < '),
          more: (row) => (row.stack ?? []).slice(0, 40),
        },
      ], (row) => flame.search(row.name)));
}

function cpuSection() {
  if (report.cpu_from === 'none' || !report.processes.length) return undefined;
  const scheduled = report.cpu_from === 'sched';
  /** @type {Column[]} */
  const delays = [
    {title: 'Queued', value: (row) => row.runnable.total_ns, format: duration},
    {title: 'Longest', value: (row) => row.runnable.max_ns, format: duration},
  ];
  return section('cpu', 'Processes', report.cpu_from === 'samples' ? 'CPU time is from samples' : '',
      ...report.quotas.filter((/** @type {any} */ quota) => quota.throttled_ns)
          .map((/** @type {any} */ quota) => element('p', {},
              `A CPU quota held back ${duration(quota.throttled_ns)} of work in ${quota.cgroup}.`)),
      split(table(report.processes, [
        {
          title: 'Process',
          value: processLabel,
          bar: (row) => row.cpu_ns,
          more: (row) => [row.command || processLabel(row)],
        },
        {title: 'CPU time', value: (row) => row.cpu_ns, format: duration},
        {title: 'Of a CPU', value: (row) => row.cpu_ns, format: (ns) => share(ns, windowLength)},
        ...scheduled ? delays : [],
      ]), scheduled && histogram('Time queued for a CPU', data.runnable_histogram)));
}

function waitsSection() {
  if (!report.waits.length) return undefined;
  const hasStacks = data.wait_flame.total > 0;
  /** @type {Column} */
  const place = {title: 'In', value: (row) => row.place, more: (row) => row.stack.slice(0, 40)};
  return section('waits', 'Waits', hasStacks ? 'time blocked, by stack' : 'the source “waits” adds stacks',
      hasStacks && flameGraph(data.wait_flame, duration, 186).node,
      table(report.waits.map((/** @type {any} */ row, /** @type {number} */ index) =>
        ({...row, place: data.wait_places[index]})), [
        {
          title: 'Thread',
          value: (row) => threadLabel(row.thread) + (row.finished ? '' : ', still waiting'),
          bar: (row) => row.waits.max_ns,
          more: (row) => [threadLabel(row.thread), `of ${processLabel(row.thread)}`],
        },
        {title: 'Longest', value: (row) => row.waits.max_ns, format: duration},
        {title: 'Total', value: (row) => row.waits.total_ns, format: duration},
        {title: 'Times', value: (row) => row.waits.count, format: count},
        ...hasStacks ? [place] : [],
        {
          title: 'Woken by',
          value: (row) => threadLabel(row.waker),
          more: (row) => [threadLabel(row.waker), ...row.waker_stack.slice(0, 40)],
        },
      ]));
}

function memorySection() {
  const {memory_growth: growers, reclaim_stalls: stallers} = report;
  const marks = report.triggers.map((/** @type {any} */ trigger) => trigger.time_ns - trace.start_ns);
  /** @param {string} title @param {Series[]} series */
  const draw = (title, series) =>
    memoryPlot(title, series, trace.from_ns - trace.start_ns, trace.to_ns - trace.start_ns, marks);
  const plots = [
    data.resident.length && draw('Resident', data.resident.map((/** @type {any} */ row) =>
      ({name: processLabel(row), points: row.points}))),
    data.available.length > 1 && draw('Available', [{name: 'the machine', points: data.available}]),
  ];
  const tables = [
    growers.length && table(growers, [
      {title: 'Process', value: processLabel, bar: growth},
      {title: 'Grew by', value: growth, format: size},
      {title: 'Peak', value: (row) => row.peak_bytes, format: size},
      {title: 'Last', value: (row) => row.last_bytes, format: size},
    ]),
    stallers.length && table(stallers, [
      {title: 'Stalled in reclaim', value: processLabel, bar: (row) => row.stalls.total_ns},
      {title: 'Total', value: (row) => row.stalls.total_ns, format: duration},
      {title: 'Longest', value: (row) => row.stalls.max_ns, format: duration},
      {title: 'Times', value: (row) => row.stalls.count, format: count},
    ]),
  ];
  if (![...plots, ...tables].some(Boolean)) return undefined;
  return section('memory', 'Memory', '', split(...plots), split(...tables));
}

function footer() {
  const skipped = trace.unknown_packets + trace.skipped_events;
  return element('footer', {}, [
    `${count(trace.events)} events`,
    ...report.sources.map((/** @type {any} */ source) =>
      `${source.name}: ${count(source.events)}${source.lost ? `, ${count(source.lost)} lost` : ''}`),
    ...skipped ? [`${count(skipped)} unknown packets or events skipped`] : [],
  ].join(' · '));
}

function build() {
  const sections = [spansSection(), stacksSection(), cpuSection(), waitsSection()];
  sections.splice(data.is_about_memory ? 0 : sections.length, 0, memorySection());
  const shown = sections.flatMap((each) => each ?? []);
  document.title = `kymo: ${trace.path}`;
  document.querySelector('nav')?.append(
      ...shown.map((each) => element('a', {href: `#${each.id}`}, each.getAttribute('aria-label') ?? '')));
  document.querySelector('main')?.append(heading(), tiles(), ...shown, footer());
}

build();

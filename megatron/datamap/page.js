// Deepy's part of the map's page. viewers.py has the places from which Embedding Atlas calls it.

const CITED_ID = /^\s*(?:id[\s:]*)?(0|[1-9]\d{0,14})\s*$/i;
const TEXTS = ["text", "prompt", "response", "rejected_response"];
const COPY_FORMATS = { json: "JSON, ARRAY true", jsonl: "JSON", csv: "CSV", parquet: "PARQUET" };

// Read before the viewer starts, and never from the browser's cache. site.py writes it.
const metadata = await fetch("data/metadata.json", { cache: "no-store" }).then((response) => response.json());
const { records, digest, ownIds } = metadata;

// The viewer saves its view in the address, and prefers that to the map's own. So another map's view must go.
if (new URLSearchParams(location.hash.split("?")[1]).get("map") !== digest) {
  history.replaceState(null, "", `#?map=${digest}`);
}

const identifier = (name) => `"${name.replaceAll('"', '""')}"`;

// In hexadecimal, so that nothing in it can be read as SQL.
function literal(text) {
  const digits = Array.from(new TextEncoder().encode(text), (byte) => byte.toString(16).padStart(2, "0"));
  return `decode(unhex('${digits.join("")}'))`;
}

// An accent is the same whether or not it is a character of its own. nfc_normalize stops at a zero byte.
const composed = (text) => `nfc_normalize(replace(${text}, chr(0), chr(1)))`;

const rowsOf = async (coordinator, sql) => Array.from(await coordinator.query(sql, { cache: false }));

// Calls `use` with each file of records that has some of `rows`, one at a time, until it returns true.
async function forRecordsOf(coordinator, rows, use) {
  const database = await coordinator.databaseConnector().getDuckDB();
  for (const { name, first, last } of records.files) {
    const some = await rowsOf(coordinator, `SELECT id FROM ${rows} WHERE id BETWEEN ${first} AND ${last} LIMIT 1`);
    if (!some.length) continue;
    const response = await fetch(`data/${name}`);
    if (!response.ok) throw new Error("The map has changed since this page was opened. Reload the page.");
    const copy = `${Math.random()}-${name}`;
    await database.registerFileBuffer(copy, new Uint8Array(await response.arrayBuffer()));
    try {
      if (await use(`read_parquet('${copy}')`, last)) return;
    } finally {
      await database.dropFile(copy);
    }
  }
}

// The viewer searches only when the query changes, though the results are of the selected samples.
// So when the selection changes, the query is entered again: at once, or when the box is next shown.
const followedSelections = new WeakSet();
const boxWatcher = new MutationObserver(searchAgain);

function searchAgain() {
  const box = document.querySelector("input[type=search]");
  if (!box) return boxWatcher.observe(document.body, { childList: true, subtree: true });
  boxWatcher.disconnect();
  for (const value of ["", box.value]) {
    box.value = value;
    box.dispatchEvent(new Event("input", { bubbles: true }));
  }
}

function followSelections(coordinator) {
  for (const selection of coordinator.filterGroups.keys()) {
    if (followedSelections.has(selection)) continue;
    followedSelections.add(selection);
    let last = String(selection.predicate(null));
    selection.addEventListener("value", () => {
      const predicate = String(selection.predicate(null));
      if (predicate !== last) searchAgain();
      last = predicate;
    });
  }
}

// What a search in a column reads: columns of the page's table, and the same in full from the files of records.
function searched(column) {
  if (column === "text") {
    const texts = records.texts.filter((name) => TEXTS.includes(name));
    return { shown: texts, whole: texts };
  }
  const whole = {
    prompt: ["left(text, coalesce(response_start, 0))"],
    response: ["substr(text, coalesce(response_start, 0) + 1)"],
    rejected_response: ["rejected_response"],
  };
  return { shown: [column], whole: whole[column] ?? [] };
}

// Finds the selected samples that contain the query, in either letter case, after those that have it as an id.
export class Searcher {
  constructor(coordinator, table, column) {
    Object.assign(this, { coordinator, table, column, searches: 0 });
  }

  async fullTextSearch(query, { limit, predicate, onStatus }) {
    followSelections(this.coordinator);
    const search = ++this.searches;
    const selected = `(SELECT * FROM ${this.table} WHERE ${predicate || "true"})`;
    const contains = (texts) => {
      const each = texts.map((text) => `regexp_matches(${composed(text)}, ${composed(literal(query))}, 'il')`);
      return `(${each.join(" OR ")})`;
    };
    const ids = async (from, where) => {
      const rows = await rowsOf(this.coordinator, `SELECT id FROM ${from} WHERE ${where} ORDER BY id LIMIT ${limit}`);
      return rows.map((row) => Number(row.id));
    };
    const { shown, whole } = searched(this.column);
    try {
      const cited = query.match(CITED_ID);
      const named = cited ? await ids(selected, `id = ${cited[1]}`) : [];
      for (const name of ownIds) {
        named.push(...(await ids(selected, `${identifier(name)} = ${literal(query.trim())}`)));
      }
      const isWhole = whole.length ? "NOT __shortened" : "true";
      const found = await ids(selected, `${contains(shown.map(identifier))} AND ${isWhole}`);
      const shortened = `(SELECT id FROM ${selected} WHERE NOT ${isWhole})`;
      await forRecordsOf(this.coordinator, shortened, async (file, last) => {
        found.push(...(await ids(file, `id IN ${shortened} AND ${contains(whole)}`)));
        if (search !== this.searches) return true;
        onStatus(`Searching long texts: ${Math.round((100 * last) / records.files.at(-1).last)}%`);
        return found.filter((id) => id <= last).length >= limit;
      });
      return [...new Set([...named, ...found.sort((a, b) => a - b)])].slice(0, limit).map((id) => ({ id }));
    } catch (error) {
      onStatus(`The search failed. ${error.message}`);
      throw error;
    }
  }
}

// The selected samples, with their whole texts and the input's fields.
async function exportSelection(coordinator, table, predicate, format) {
  const selected = `(SELECT * FROM ${table} WHERE ${predicate || "true"})`;
  const shown = (await rowsOf(coordinator, `DESCRIBE ${table}`)).map((column) => column.column_name);
  const ours = shown.filter((name) => !name.startsWith("__") && ![...TEXTS, ...ownIds].includes(name));
  const stored = [...records.texts, ...records.fields];
  const field = (name) => {
    const value = `records.${identifier(name)}`;
    const nested = format.startsWith("json") && records.nested.includes(name);
    return `${nested ? `coalesce(try_cast(${value} AS JSON), to_json(${value}))` : value} AS ${identifier(name)}`;
  };
  const columns = [...ours.map((name) => `samples.${identifier(name)}`), ...stored.map(field)];
  const name = `selection-${Date.now()}.${format}`;
  const gathered = identifier(`rows of ${name}`);
  let started = false;
  await forRecordsOf(coordinator, selected, async (file) => {
    const rows = `SELECT ${columns} FROM ${selected} samples JOIN ${file} records ON samples.id = records.id`;
    await coordinator.exec(started ? `INSERT INTO ${gathered} ${rows}` : `CREATE TABLE ${gathered} AS ${rows}`);
    started = true;
  });
  if (!started) throw new Error("No sample is selected.");
  const database = await coordinator.databaseConnector().getDuckDB();
  await database.registerEmptyFileBuffer(name);
  await coordinator.exec(`COPY (FROM ${gathered} ORDER BY id) TO '${name}' (FORMAT ${COPY_FORMATS[format]})`);
  const content = new Blob([await database.copyFileToBuffer(name)]);
  await Promise.all([database.dropFile(name), coordinator.exec(`DROP TABLE ${gathered}`)]);
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(content), download: name }).click();
}

// In pixels: what the viewer puts around a map, and over its edges. page.css limits the table's height.
const AROUND_MAP = { width: 454, height: 54, table: Math.min(300, 0.34 * innerHeight) };
const BESIDE_LEGEND = { left: 48, right: 220, top: 56, bottom: 28 };
const BELOW_LEGEND = { left: 48, right: 48, top: 250, bottom: 28 };

// With viewports that show every point in this window, clear of the menu and the legend.
function fitted(state) {
  const width = Math.max(innerWidth - AROUND_MAP.width, 100);
  const height = Math.max(innerHeight - AROUND_MAP.height - AROUND_MAP.table, 100);
  const chartStates = {};
  for (const [chart, box] of Object.entries(metadata.bounds)) {
    const zoomWithin = ({ left, right, top, bottom }) =>
      Math.min(
        Math.max(width - left - right, 1) / (box.right - box.left || 1),
        Math.max(height - top - bottom, 1) / (box.top - box.bottom || 1),
      );
    const margins = zoomWithin(BESIDE_LEGEND) >= zoomWithin(BELOW_LEGEND) ? BESIDE_LEGEND : BELOW_LEGEND;
    const { left, right, top, bottom } = margins;
    const pixelsPerUnit = Math.max(zoomWithin(margins), 2);
    const viewport = {
      x: (box.left + box.right + (right - left) / pixelsPerUnit) / 2,
      y: (box.bottom + box.top + (top - bottom) / pixelsPerUnit) / 2,
      scale: (2 * pixelsPerUnit) / Math.max(width, height),
    };
    chartStates[chart] = { viewport };
  }
  return { ...state, chartStates };
}

export const dataSource = (ViewersSource) =>
  class extends ViewersSource {
    async metadata() {
      const datasetUrl = new URL(`data/dataset.parquet?${digest}`, location).href;
      return { ...metadata, database: { ...metadata.database, datasetUrl } };
    }

    async initializeCoordinator(coordinator, table, onStatus) {
      const props = await super.initializeCoordinator(coordinator, table, onStatus);
      this.downloadSelection = (predicate, format) =>
        exportSelection(coordinator, table, predicate, format).catch((error) => {
          alert(`Nothing was exported. ${error.message}`);
        });
      return { ...props, initialState: fitted(props.initialState) };
    }
  };

export const plainText = {
  name: "plain",
  label: "Plain text",
  description: "Show the value as it is, with its line breaks and indentation",
  renderer(node, { value }) {
    node.className = "plain-text";
    node.textContent = value;
  },
};

export const number = (value) => value.toLocaleString(undefined, { useGrouping: false });

// For a column's name or one of its values. The losses and the text fit side by side in a window of 1280 pixels.
export function columnWidth(value) {
  const widest = "response" in metadata.props.initialState.columnStyles ? 240 : 480;
  return typeof value === "number" ? 96 : Math.min(widest, String(value).length * 8 + 56);
}

// Null for a column that the viewer colours by itself. `sql` is its tag for a fragment of SQL.
export function legend(column, sql) {
  if (!Object.hasOwn(metadata.legends, column)) return null;
  const indexColumn = `__${column}_band`;
  const predicate = (band) => sql`(${identifier(indexColumn)} = ${String(band)})`;
  return { indexColumn, legend: metadata.legends[column].map((item, band) => ({ ...item, predicate: predicate(band) })) };
}

// A row of a chart of counts. If the chart has `losses`, the bar is the loss, and the count follows it in brackets.
export function bar(chart, value, counts) {
  const loss = () => chart().losses?.[value()];
  const ofLosses = {
    bars: () => [{ ...counts.bars.at(counts.bars.at(-1).value ? -1 : 0), value: loss() }],
    maxValue: () => Math.max(...Object.values(chart().losses)),
    width: () => counts.width - 20,
    label: () => `${loss().toFixed(3)} (${counts.label})`,
  };
  return new Proxy(counts, { get: (_, key) => (key in ofLosses && loss() != null ? ofLosses[key]() : counts[key]) });
}

// Deepy's part of the map's page. viewer.py has the places from which Embedding Atlas calls it.

const CITED_ID = /^\s*(?:id[\s:]*)?(0|[1-9]\d{0,14})\s*$/i;
const HALVES = ["prompt", "response"];
const COPY_FORMATS = { json: "JSON, ARRAY true", jsonl: "JSON", csv: "CSV", parquet: "PARQUET" };

// Read before the viewer starts, and never from the browser's cache. site.py writes it.
const metadata = await fetch("data/metadata.json", { cache: "no-store" }).then((response) => response.json());
const { records, digest } = metadata;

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

// Finds the selected samples that contain the query, in either letter case, after the sample that has it as its id.
export class Searcher {
  constructor(coordinator, table, column) {
    Object.assign(this, { coordinator, table, column, searches: 0 });
  }

  async fullTextSearch(query, { limit, predicate, onStatus }) {
    const search = ++this.searches;
    const selected = `(SELECT * FROM ${this.table} WHERE ${predicate || "true"})`;
    const contains = (text) => `regexp_matches(${composed(text)}, ${composed(literal(query))}, 'il')`;
    const ids = async (from, where) => {
      const rows = await rowsOf(this.coordinator, `SELECT id FROM ${from} WHERE ${where} ORDER BY id LIMIT ${limit}`);
      return rows.map((row) => Number(row.id));
    };
    const whole = {
      text: "text",
      prompt: "left(text, coalesce(response_start, 0))",
      response: "substr(text, coalesce(response_start, 0) + 1)",
    }[this.column];
    try {
      const cited = query.match(CITED_ID);
      const named = cited ? await ids(selected, `id = ${cited[1]}`) : [];
      const found = await ids(selected, contains(identifier(this.column)) + (whole ? " AND NOT __shortened" : ""));
      const shortened = `(SELECT id FROM ${selected} WHERE __shortened AND ${Boolean(whole)})`;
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
  const ours = shown.filter((name) => !name.startsWith("__") && !["text", ...HALVES].includes(name));
  const stored = ["text", ...(shown.includes("response") ? ["response_start"] : []), ...records.fields];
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
      return props;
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

// Ten values get a colour: the clusters of highest loss, or any other column's most frequent values.
export const legendOrder = (column) => (column.endsWith("_cluster") ? `min(__${column}_rank)` : "count(*) DESC");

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

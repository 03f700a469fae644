// A chart, with its table and its files.
const MOST_SVG_ROWS = 12000;
// Of a chart's width, roughly what its axes, legends and gaps take.
const MARGINS = 190;
const LEAST_ROOM_FOR_THREE_PANELS = 500;

// Vega writes a missing value as text.
function tooltip(values, escape) {
  const known = Object.entries(values).filter(([, value]) => !["null", "NaN", "undefined"].includes(String(value)));
  const cells = known.map(([name, value]) => `<tr><td class="key">${escape(name)}</td><td class="value">${escape(value)}</td></tr>`);
  return `<table>${cells.join("")}</table>`;
}

// Narrower panels with labels of the same size, where scaling the picture would make them illegible.
function narrowed(spec, factor, checkpoints) {
  if (Array.isArray(spec)) return spec.map((part) => narrowed(part, factor, checkpoints));
  if (spec === null || typeof spec !== "object") return spec;
  const { data, config, ...rest } = spec;
  const made = { ...spec, ...Object.fromEntries(Object.entries(rest).map(([key, part]) => [key, narrowed(part, factor, checkpoints)])) };
  const has = (type) => (layer) => layer.mark?.type === type;
  if (typeof spec.width === "number" && !has("text")(spec)) made.width = Math.floor(spec.width * factor);
  if (spec.width?.step) made.width = { ...spec.width, step: spec.width.step * Math.max(factor, 0.5) };
  // Numbers on tiles would overprint each other.
  if (spec.layer?.some(has("rect")) && made.width < 32 * checkpoints) made.layer = made.layer.filter((layer) => !has("text")(layer));
  if (spec.title === "Checkpoint") Object.assign(made, { labelAngle: -45, labelOverlap: true });
  if (spec.field === "task" && spec.axis?.labelLimit) made.axis.labelLimit = Math.max(170, spec.axis.labelLimit * factor);
  if (["top", "bottom"].includes(spec.orient) && spec.title !== "Checkpoint") made.columns = factor < 0.6 ? 2 : 5;
  return made;
}

// Two panels to a line, for a phone's screen.
function wrapped(spec) {
  if (spec.vconcat) return { ...spec, vconcat: spec.vconcat.map(wrapped) };
  const isText = (part) => part.mark?.type === "text";
  // A panel with numbers written in it needs the whole line.
  if (spec.facet) return { ...spec, facet: spec.facet.column ?? spec.facet, columns: spec.spec.layer?.some(isText) ? 1 : 2 };
  // Columns of text belong beside the tiles that they describe.
  if (!(spec.hconcat?.length > 2) || spec.hconcat.some(isText)) return spec;
  const { hconcat, ...rest } = spec;
  return { ...rest, concat: hconcat, columns: 2 };
}

class Figure extends Exhibit {
  constructor(root) {
    super(root);
    this.drawing = Promise.resolve();
    root.querySelector(".save").onclick = async () => this.save(await this.bare(), "image/svg+xml", "svg");
    root.querySelector(".pdf").onclick = () => this.print();
    root.querySelector(".csv").onclick = () => this.save(`\ufeff${csvOf(this.shown)}`, "text/csv", "csv");
    root.querySelector(".rows").ontoggle = () => this.list();
  }

  select() {
    const picked = this.narrow(this.rows, this.data.pick);
    const [ofRows, { views }] = [this.pickers.splice(0), this.data];
    const offered = views.filter(({ needs }) => !needs || picked.some((row) => row[needs] !== null));
    [this.view] = this.narrow(offered.length ? offered : views, Object.keys(views[0].choices), (each, name) => each.choices[name]);
    this.pickers.push(...ofRows);
    const rows = this.narrow(picked, this.view.pick);
    const { marks } = this.data;
    if (marks) return rows.map((row) => ({ ...row, is_marked: row[marks] === menuOf(marks)?.value }));
    if (!("final_concept" in rows[0])) return rows;
    return rows.map((row) => ({ ...row, is_marked: choices.among("concept", [row.final_concept]) !== undefined }));
  }

  get context() {
    const marked = this.shown.find((row) => row.is_marked);
    return [this.room, marked?.final_concept, marked?.[this.data.marks]];
  }

  get room() {
    return this.root.querySelector(".chart").clientWidth;
  }

  show() {
    const names = (rows) => new Set(this.data.expects ? rows.map((row) => row[this.data.expects]) : []);
    const drawn = names(this.shown);
    const missing = [...names(this.rows)].filter((name) => !drawn.has(name));
    const lack = element("span", { className: "warning" }, `These have no results with this choice, and are not drawn: ${missing.join("; ")}.`);
    const marked = this.data.marks && this.shown.find((row) => row.is_marked);
    const caption = this.view.caption + (marked ? ` The marked line is the menu's: ${marked[this.data.marks]}.` : "");
    this.root.querySelector("figcaption").replaceChildren(caption, missing.length ? lack : "");
    this.spec = this.filled(this.view.spec, this.shown);
    this.list();
    this.root.dataset.state = "drawing";
    const drawing = (this.drawing = this.drawing.then(() => this.draw()).then((state) => {
      if (drawing === this.drawing) this.root.dataset.state = state;
    }));
  }

  list() {
    const fold = this.root.querySelector(".rows");
    if (this.shown) fold.lastElementChild.replaceChildren(...(fold.open ? [tableOf(this.shown)] : []));
  }

  filled({ $schema, config, data, ...chart }, rows) {
    const { repeat } = this.data;
    if (!repeat) return { ...chart, data: { values: rows }, config: theme };
    const vconcat = [...new Set(rows.map((row) => row[repeat]))].map((name) => ({
      ...chart,
      // The space is for Vega, which fails on a title that is exactly "constructor" or the like.
      title: { text: `${name} ` },
      data: { values: rows.filter((row) => row[repeat] === name) },
    }));
    const scale = { color: "independent", shape: "independent" };
    return { vconcat, resolve: { scale }, config: theme };
  }

  async draw() {
    const chart = this.root.querySelector(".chart");
    const renderer = this.shown.length > MOST_SVG_ROWS ? "canvas" : "svg";
    // Keeps the page from jumping while the chart is replaced.
    chart.style.minHeight = `${chart.offsetHeight}px`;
    const laidOut = this.room < LEAST_ROOM_FOR_THREE_PANELS ? wrapped(this.spec) : this.spec;
    const embed = async (factor) => {
      this.embedded?.finalize();
      const spec = structuredClone(factor < 1 ? narrowed(laidOut, factor, new Set(this.shown.map((row) => row.checkpoint)).size) : laidOut);
      this.embedded = await vegaEmbed(chart, spec, { mode: "vega-lite", actions: false, renderer, tooltip: { formatTooltip: tooltip } });
      const drawn = chart.querySelector("svg, canvas");
      return drawn.getAttribute("width") / (renderer === "canvas" ? devicePixelRatio : 1);
    };
    try {
      const width = await embed(1);
      if (width > 1.06 * this.room) {
        const factor = Math.max(0.3, (this.room - MARGINS) / (width - MARGINS));
        const left = await embed(factor);
        // Now it is known how much of the width gives way.
        if (left > 1.06 * this.room) await embed(Math.max(0.3, 1 - ((1 - factor) * (width - this.room)) / Math.max(1, width - left)));
      }
      // Vega names a gradient by the page's whole address, which the next choice changes.
      for (const mark of chart.querySelectorAll("[fill^='url(']")) mark.setAttribute("fill", mark.getAttribute("fill").replace(/^url\(.*#/, "url(#"));
      // What is still a little too wide is shrunk. Anything wider scrolls.
      const picture = chart.querySelector("svg");
      if (picture?.getAttribute("width") < 1.4 * this.room) picture.style.maxWidth = "100%";
      const isMark = (item) => item?.mark?.role === "mark" && item.datum;
      this.embedded.view.addEventListener("click", (_, item) => isMark(item) && this.open(item.datum));
      return "drawn";
    } catch (error) {
      chart.textContent = `This chart could not be drawn: ${error.message}`;
      console.error(error);
      return "failed";
    } finally {
      chart.style.minHeight = "0";
    }
  }

  // A suite's tile leads to its task. In the dashboard, other marks lead to their cells.
  open(row) {
    if (this.data.marks !== "task") return links.mark?.(row, this.root);
    choices.go(choices.with({ task: row.task }, "#when"));
    document.getElementById("when").scrollIntoView();
  }

  // A file's name says what it shows.
  get subject() {
    const penalty = this.root.closest("[data-penalty]")?.dataset.penalty;
    const condition = this.root.closest("[data-condition]") && document.getElementById("condition")?.selectedOptions[0].text;
    return [document.body.dataset.study, condition, penalty && `λ = ${penalty}`, ...this.chosen].filter(Boolean);
  }

  // The chart as SVG, at its full width and without title, caption or marked line.
  async bare() {
    const rows = this.shown.map(({ is_marked, ...row }) => row);
    const { view, finalize } = await vegaEmbed(element("div"), structuredClone(this.filled(this.view.spec, rows)));
    const svg = await view.toSVG();
    finalize();
    return svg;
  }

  // Prints the chart alone, on a page of its own size. The browser's dialogue saves that as a PDF.
  async print() {
    const svg = new DOMParser().parseFromString(await this.bare(), "image/svg+xml").documentElement;
    const [width, height] = ["width", "height"].map((side) => Math.ceil(svg.getAttribute(side)) + 1);
    const size = element("style", {}, `@page { size: ${width}px ${height}px; margin: 0; }`);
    const [sheet, { title }] = [element("div", { className: "sheet" }, size, svg), document];
    document.body.append(sheet);
    document.title = this.name;
    addEventListener("afterprint", () => (sheet.remove(), (document.title = title)), { once: true });
    window.print();
  }

  save(text, type, ending) {
    const href = URL.createObjectURL(new Blob([text], { type }));
    element("a", { href, download: `${this.name}.${ending}` }).click();
  }

  get name() {
    const parts = [this.data.title, ...this.subject].map((part) => part.replace(": ", " ").slice(0, 40));
    return parts.join(" - ").slice(0, 200);
  }
}

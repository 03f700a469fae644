// A chart, with its table and its files.
const MOST_SVG_ROWS = 12000;
// Of a chart's width, roughly what its axes, legends and gaps take.
const MARGINS = 190;

// Vega writes a missing value as text.
function tooltip(values, escape) {
  const known = Object.entries(values).filter(([, value]) => !["null", "NaN", "undefined"].includes(String(value)));
  const cells = known.map(([name, value]) => `<tr><td class="key">${escape(name)}</td><td class="value">${escape(value)}</td></tr>`);
  return `<table>${cells.join("")}</table>`;
}

// Narrower panels with labels of the same size, where scaling the picture would make them illegible.
function narrowed(spec, factor) {
  if (Array.isArray(spec)) return spec.map((part) => narrowed(part, factor));
  if (spec === null || typeof spec !== "object") return spec;
  const { data, config, ...rest } = spec;
  const made = { ...spec, ...Object.fromEntries(Object.entries(rest).map(([key, part]) => [key, narrowed(part, factor)])) };
  if (typeof spec.width === "number" && spec.mark?.type !== "text") made.width = Math.floor(spec.width * factor);
  if (spec.title === "Checkpoint") Object.assign(made, { labelAngle: -45, labelOverlap: true });
  if (spec.orient === "top") made.columns = 5;
  return made;
}

class Figure extends Exhibit {
  constructor(root) {
    super(root);
    this.drawing = Promise.resolve();
    root.querySelector(".save").onclick = () => this.saveSvg();
    root.querySelector(".csv").onclick = () => this.save(`\ufeff${csvOf(this.shown)}`, "text/csv", "csv");
    root.querySelector(".rows").ontoggle = () => this.list();
  }

  select() {
    const { views, pick } = this.data;
    [this.view] = this.narrow(views, Object.keys(views[0].choices), (each, name) => each.choices[name]);
    const rows = this.narrow(this.rows, [...pick, ...this.view.pick]);
    if (!("final_concept" in rows[0])) return rows;
    return rows.map((row) => ({ ...row, is_marked: choices.among("concept", [row.final_concept]) !== undefined }));
  }

  get context() {
    return [this.room, this.shown.find((row) => row.is_marked)?.final_concept];
  }

  // The page's width, since a folded figure has none.
  get room() {
    return document.querySelector("main").clientWidth - 96;
  }

  show() {
    this.root.querySelector("figcaption").textContent = this.view.caption;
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
    const embed = async (factor) => {
      this.embedded?.finalize();
      const spec = structuredClone(factor < 1 ? narrowed(this.spec, factor) : this.spec);
      this.embedded = await vegaEmbed(chart, spec, { actions: false, renderer, tooltip: { formatTooltip: tooltip } });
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
      if (links.mark) {
        const isMark = (item) => item?.mark?.role === "mark" && item.datum;
        this.embedded.view.addEventListener("click", (_, item) => isMark(item) && links.mark(item.datum, this.root));
      }
      return "drawn";
    } catch (error) {
      chart.textContent = `This chart could not be drawn: ${error.message}`;
      console.error(error);
      return "failed";
    } finally {
      chart.style.minHeight = "0";
    }
  }

  // Away from the page, a file must still say what it shows.
  get place() {
    const penalty = this.root.closest("[data-penalty]")?.dataset.penalty;
    const condition = this.root.closest("[data-condition]") && document.getElementById("condition")?.selectedOptions[0].text;
    return [document.body.dataset.study, condition, penalty && `λ = ${penalty}`, ...this.chosen].filter(Boolean);
  }

  async saveSvg() {
    const subtitle = [this.place.join(" · "), ...(this.view.caption.match(/\S.{0,150}(?=\s|$)/g) ?? [])];
    const title = { text: this.data.title, subtitle, fontSize: 15, offset: 14 };
    const { view, finalize } = await vegaEmbed(element("div"), { ...structuredClone(this.spec), title });
    this.save(await view.toSVG(), "image/svg+xml", "svg");
    finalize();
  }

  save(text, type, ending) {
    const parts = [this.data.title, ...this.place].map((part) => part.replace(": ", " ").slice(0, 40));
    const href = URL.createObjectURL(new Blob([text], { type }));
    element("a", { href, download: `${parts.join(" - ").slice(0, 200)}.${ending}` }).click();
  }
}

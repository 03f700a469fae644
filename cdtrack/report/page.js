// Draws each figure when the reader nears it. Users' text reaches the page as data or textContent only.
const theme = JSON.parse(document.getElementById("theme").textContent);
const study = document.querySelector("h1").textContent;
const MOST_BUTTONS = 6;
const MOST_SVG_ROWS = 12000;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function picker(name, options, chosen, choose) {
  let inputs;
  if (options.length > MOST_BUTTONS) {
    const select = element("select", { ariaLabel: name }, ...options.map((option) => new Option(option)));
    select.selectedIndex = options.indexOf(chosen);
    select.onchange = () => choose(options[select.selectedIndex]);
    inputs = [select];
  } else {
    inputs = options.map((option) =>
      element("button", { ariaPressed: option === chosen, onclick: () => choose(option) }, option),
    );
  }
  return element("div", { role: "group", ariaLabel: name }, element("span", {}, name), ...inputs);
}

async function unpack(table) {
  const bytes = Uint8Array.from(atob(table), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const columns = Object.entries(await new Response(stream).json());
  return columns[0][1].map((_, i) => Object.fromEntries(columns.map(([name, values]) => [name, values[i]])));
}

// Rows, of which pickers show a part.
class Exhibit {
  constructor(root, data, rows) {
    Object.assign(this, { root, data, rows, wanted: new Map(Object.entries(data.start)) });
  }

  // Each picker offers only what the ones before it leave, so no choice gives an empty chart.
  narrow(items, names, valueOf = (row, name) => row[name]) {
    for (const name of names) {
      const options = [...new Set(items.map((item) => valueOf(item, name)))];
      const preferred = items.find((item) => item.is_preferred);
      const usual = preferred ? valueOf(preferred, name) : options.at(name === "checkpoint" ? -1 : 0);
      const chosen = options.includes(this.wanted.get(name)) ? this.wanted.get(name) : usual;
      items = items.filter((item) => valueOf(item, name) === chosen);
      const label = name.replaceAll("_", " ");
      this.chosen.push(`${label}: ${chosen}`);
      this.pickers.set(name, picker(label, options, chosen, (option) => this.choose(name, option)));
    }
    return items;
  }

  choose(name, option) {
    this.wanted.set(name, option);
    this.update();
    this.pickers.get(name).querySelector("select, [aria-pressed=true]").focus({ preventScroll: true });
  }

  update() {
    this.chosen = [];
    this.pickers = new Map();
    this.show();
    this.root.querySelector(".pickers").replaceChildren(...this.pickers.values());
  }
}

const visible = (text) => (text ?? "").replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/ {3,}/g, "  ");

function profile({ frequency, histogram, lowest, highest }) {
  // On a scale of square roots, so that a thin tail shows.
  const bars = histogram.map((count) => element("i", { style: `height: ${100 * Math.sqrt(count / Math.max(...histogram))}%` }));
  const short = (value) => Number(value.toPrecision(2));
  return [
    element("div", { className: "histogram", role: "img", ariaLabel: `Counts of its codes: ${histogram.join(", ")}` }, ...bars),
    element("small", {}, `${short(lowest)} to ${short(highest)} · fires on ${short(100 * frequency)}%`),
  ];
}

class Excerpts extends Exhibit {
  show() {
    const concepts = this.narrow(this.rows, this.data.pick).map((row) => {
      const scores = [["τ", row.tau], ["ω", row.omega]].map(([name, x]) => `${name} ${x.toExponential(1)}`);
      if (row.effect !== null) scores.push(`effect ${row.effect.toPrecision(2)}`);
      const about = element(
        "div",
        { className: "about" },
        element("b", {}, `Concept ${row.concept}`),
        element("span", { className: row.selected ? "kept" : "" }, `gate ${row.gate.toFixed(2)}`),
        element("small", {}, scores.join(" · ")),
      );
      const passages = [...row.passages, ...row.weaker].map(([before, token, after, percentile]) =>
        element(
          "li",
          { className: percentile ? "weaker" : "" },
          element("span", { className: "before" }, element("span", {}, visible(before))),
          element("span", { className: row.model_kind }, element("mark", {}, visible(token)), visible(after)),
          ...(percentile ? [element("small", {}, `${percentile}%`)] : []),
        ),
      );
      if (!passages.length) passages.push(element("li", { className: "causal" }, "Its code is zero on every train passage."));
      if (row.histogram) about.append(...profile(row));
      if (row.promoted) {
        const listed = (tokens) => tokens.map((token) => JSON.stringify(token)).join(" ");
        passages.push(element("li", { className: "tokens" }, `↑ ${listed(row.promoted)}   ↓ ${listed(row.suppressed)}`));
      }
      return element("div", { className: "concept" }, about, element("ul", {}, ...passages));
    });
    this.root.querySelector(".chart").replaceChildren(...concepts);
    this.root.dataset.state = "drawn";
  }
}

class Prompts extends Exhibit {
  show() {
    const concepts = this.narrow(this.rows, this.data.pick).map((row) => {
      const gate = row.gate === null ? "no mask" : `gate ${row.gate.toFixed(2)}`;
      const about = element(
        "div",
        { className: "about" },
        element("b", {}, `Concept ${row.concept}`),
        element("span", { className: row.gate > 0.5 ? "kept" : "" }, gate),
        element("small", {}, row.effect_text),
      );
      const ends = Object.entries({ "Highest codes": row.highest, "Lowest codes": row.lowest }).map(([title, rows]) =>
        element(
          "ul",
          {},
          element("li", {}, title),
          ...(rows ?? []).map(([prompt, answer, foil]) =>
            element("li", {}, visible(prompt), element("mark", {}, visible(answer)), element("s", {}, visible(foil).trim())),
          ),
        ),
      );
      return element("div", { className: "concept prompts" }, about, ...ends);
    });
    this.root.querySelector(".chart").replaceChildren(...concepts);
    this.root.dataset.state = "drawn";
  }
}

class Figure extends Exhibit {
  constructor(...parts) {
    super(...parts);
    this.drawing = Promise.resolve();
    this.root.querySelector(".save").onclick = () => this.save();
  }

  show() {
    const { views, pick } = this.data;
    const [view] = this.narrow(views, Object.keys(views[0].choices), (each, name) => each.choices[name]);
    const rows = this.narrow(this.rows, [...pick, ...view.pick]);
    this.root.querySelector("figcaption").textContent = this.caption = view.caption;
    this.spec = this.filled(view.spec, rows);
    const options = { actions: false, renderer: rows.length > MOST_SVG_ROWS ? "canvas" : "svg" };
    this.root.dataset.state = "drawing";
    const drawing = (this.drawing = this.drawing.then(() => this.draw(options)).then((state) => {
      if (drawing === this.drawing) this.root.dataset.state = state;
    }));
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

  async draw(options) {
    const chart = this.root.querySelector(".chart");
    // Keeps the page from jumping while the chart is replaced.
    chart.style.minHeight = `${chart.offsetHeight}px`;
    try {
      this.embedded?.finalize();
      this.embedded = await vegaEmbed(chart, structuredClone(this.spec), options);
      return "drawn";
    } catch (error) {
      chart.textContent = `This chart could not be drawn: ${error.message}`;
      console.error(error);
      return "failed";
    } finally {
      chart.style.minHeight = "0";
    }
  }

  // Away from the page, a chart must still say what it shows.
  async save() {
    const penalty = this.root.closest("[data-penalty]")?.dataset.penalty;
    const condition = this.root.closest("[data-condition]") && document.getElementById("condition").selectedOptions[0].text;
    const context = [study, ...(condition ? [condition] : []), ...(penalty ? [`λ = ${penalty}`] : []), ...this.chosen].join(" · ");
    const subtitle = [context, ...this.caption.match(/\S.{0,150}(?=\s|$)/g)];
    const title = { text: this.data.title, subtitle, fontSize: 15, offset: 14 };
    const { view, finalize } = await vegaEmbed(element("div"), { ...structuredClone(this.spec), title });
    const href = URL.createObjectURL(new Blob([await view.toSVG()], { type: "image/svg+xml" }));
    finalize();
    element("a", { href, download: `${study} - ${this.data.title}.svg` }).click();
  }
}

const waiting = new Set(document.querySelectorAll(".figure"));

async function reveal(root) {
  if (!waiting.delete(root)) return;
  const data = JSON.parse(root.querySelector("script").textContent);
  new (data.views ? Figure : { passages: Excerpts, prompts: Prompts }[data.layout])(root, data, await unpack(data.table)).update();
}

const observer = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => reveal(entry.target)),
  { rootMargin: "600px" },
);
waiting.forEach((root) => observer.observe(root));

// The rest follow one at a time, so that links land where they should and printing finds every chart.
async function revealNext() {
  const next = [...waiting].find((root) => !root.closest("[hidden]"));
  if (!next) return;
  await reveal(next);
  setTimeout(revealNext, 60);
}
revealNext();

const menus = document.querySelectorAll(".menus select");
for (const menu of menus) {
  menu.addEventListener("change", () => {
    for (const panel of document.querySelectorAll("[data-penalty], [data-condition]")) {
      panel.hidden = [...menus].some(({ id, value }) => id in panel.dataset && panel.dataset[id] !== value);
    }
    revealNext();
  });
}

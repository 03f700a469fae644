// Rows, of which pickers show a part. Users' text reaches the page as data or textContent only.
const MOST_BUTTONS = 6;

// The dashboard has pages for these, and replaces them.
const links = { concept: (row) => `Concept ${row.concept}`, cell: (id) => String(id), mark: null, address: null };

// The menu at the top of the page that chooses among a column's values, if there is one.
const menuOf = (name) => document.getElementById({ task: "task", on: "task", model: "model" }[name]);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function picker(name, options, chosen, choose) {
  let inputs;
  if (options.length === 1) {
    inputs = [element("b", {}, chosen)];
  } else if (options.length > MOST_BUTTONS) {
    const select = element("select", { ariaLabel: name }, ...options.map((option) => new Option(option)));
    select.selectedIndex = options.indexOf(chosen);
    select.onchange = () => choose(options[select.selectedIndex]);
    inputs = [select];
  } else {
    inputs = options.map((option) =>
      element("button", { ariaPressed: option === chosen, onclick: () => choose(option) }, option),
    );
  }
  return element("div", { role: "group", ariaLabel: name }, element("span", {}, name.replace(/^[a-z]/, (first) => first.toUpperCase())), ...inputs);
}

async function unpack(table) {
  const bytes = Uint8Array.from(atob(table), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const columns = Object.entries(await new Response(stream).json());
  return columns[0][1].map((_, i) => Object.fromEntries(columns.map(([name, values]) => [name, values[i]])));
}

class Exhibit {
  constructor(root) {
    this.root = root;
  }

  async load(data) {
    Object.assign(this, { rows: await unpack(data.table), data, drawnAs: null });
    this.update();
  }

  // Each picker offers only what the ones before it leave, so no choice gives an empty chart.
  narrow(items, names, valueOf = (row, name) => row[name]) {
    // The page's menus come first, so that no picker can leave them without rows.
    for (const name of names.toSorted((a, b) => !menuOf(a) - !menuOf(b))) {
      const ordered = name === "checkpoint" ? items.toSorted((a, b) => a.checkpoint_rank - b.checkpoint_rank) : items;
      const options = [...new Set(ordered.map((item) => valueOf(item, name)))];
      const preferred = items.find((item) => item.is_preferred);
      const usual = preferred ? valueOf(preferred, name) : options.at(name === "checkpoint" ? -1 : 0);
      const start = options.includes(this.data.start[name]) ? this.data.start[name] : usual;
      const menu = menuOf(name);
      const chosen = (menu ? options.find((option) => option === menu.value) : choices.among(name, options)) ?? start;
      items = items.filter((item) => valueOf(item, name) === chosen);
      const label = name.replaceAll("_", " ");
      const choose = (option) => choices.go(choices.with({ [name]: option }, location.hash, options));
      this.picked[name] = chosen;
      this.chosen.push(`${label}: ${chosen}`);
      if (name === "layer") options.sort((a, b) => a - b);
      // A printed page has no menus, so a chart names its model.
      if (!menu || name === "model") this.pickers.push(picker(label, menu ? [chosen] : options, chosen, choose));
    }
    return items;
  }

  select() {
    return this.narrow(this.rows, this.data.pick);
  }

  // What else, besides its pickers, would make it look different.
  get context() {
    return [];
  }

  update() {
    if (!this.data || !this.root.checkVisibility()) return;
    Object.assign(this, { chosen: [], picked: {}, pickers: [] });
    this.shown = this.select();
    const state = JSON.stringify([this.chosen, this.context]);
    if (state === this.drawnAs) return;
    this.drawnAs = state;
    for (const statement of this.root.parentElement.querySelectorAll(":scope > [data-picked]")) {
      const isPicked = Object.entries(JSON.parse(statement.dataset.picked)).every(([name, value]) => this.picked[name] === value);
      statement.classList.toggle("unpicked", !isPicked);
    }
    const holder = this.root.querySelector(".pickers");
    const focused = [...holder.children].findIndex((group) => group.contains(document.activeElement));
    holder.replaceChildren(...this.pickers);
    this.pickers[focused]?.querySelector("select, [aria-pressed=true]")?.focus({ preventScroll: true });
    this.show();
  }
}

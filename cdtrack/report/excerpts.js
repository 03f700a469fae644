// Concepts with their passages or prompts.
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

function lineageLink(row) {
  const place = Object.fromEntries(["model", "layer", "method", "concept"].map((name) => [name, row[name]]));
  const address = choices.with(place, "#lineage");
  const onclick = (event) => {
    event.preventDefault();
    choices.go(address);
    unfold();
    document.getElementById("lineage")?.scrollIntoView();
  };
  return element("a", { href: address, onclick }, "Its lineage");
}

class Excerpts extends Exhibit {
  show() {
    const concepts = this.shown.map((row) => {
      const scores = [["τ", row.tau], ["ω", row.omega]].map(([name, x]) => `${name} ${x.toExponential(1)}`);
      if (row.effect !== null) scores.push(`effect ${row.effect.toPrecision(2)}`);
      const about = element(
        "div",
        { className: "about" },
        element("b", {}, links.concept(row)),
        element("span", { className: row.selected ? "kept" : "" }, `gate ${row.gate.toFixed(2)}`),
        element("small", {}, scores.join(" · ")),
        element("small", {}, lineageLink(row)),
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
    const concepts = this.shown.map((row) => {
      const gate = `gate ${row.gate.toFixed(2)}`;
      const about = element(
        "div",
        { className: "about" },
        element("b", {}, links.concept(row)),
        element("span", { className: row.gate > 0.5 ? "kept" : "" }, gate),
        element("small", {}, row.effect_text),
      );
      // Only a masked model reads what follows the answer.
      const read = (suffix) => (row.model_kind === "masked" ? visible(suffix) : "");
      const ends = Object.entries({ "Highest codes": row.highest, [row.is_sparse ? "Some where it does not fire" : "Lowest codes"]: row.lowest }).map(([title, rows]) =>
        element(
          "ul",
          {},
          element("li", {}, title),
          ...(rows ?? []).map(([prompt, answer, foil, suffix]) =>
            element("li", {}, visible(prompt), element("mark", {}, visible(answer)), element("s", {}, visible(foil).trim()), read(suffix)),
          ),
        ),
      );
      return element("div", { className: "concept prompts" }, about, ...ends);
    });
    this.root.querySelector(".chart").replaceChildren(...concepts);
    this.root.dataset.state = "drawn";
  }
}

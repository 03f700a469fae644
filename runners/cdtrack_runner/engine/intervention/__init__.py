"""Reading a site's activations, and running the rest of the model from changed ones.

Read `hook` first: it does this with forward hooks, and runs the whole model each time. **Replay** gives the same
numbers faster. It makes a **recording** of a batch's clean pass, and **resumes** from it, running only what a
change can reach:

- `blocks` skips the blocks before the site.
- `replay` also skips every token but the target, where it can. It needs `attention`, to supply keys and values.
- `tails` skips the tokens before the first changed one, for answers of several tokens. `layouts` arranges their
  tokens.

`network.prepare` picks the fastest of these that agrees with the hook, and `rounding` checks a lower precision.
`memory` decides how much fits on the device, `chunks` divides a split accordingly, and `recordings` and `clean`
cache the clean passes.
"""

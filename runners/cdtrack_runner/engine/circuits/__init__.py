"""Circuits: which heads and MLPs carry a task.

A **component** is one attention head or one MLP. A **circuit** has a gate z for each, which gives the component's
activation as `z * own + (1 - z) * ablation` at all positions. C is the number of components.
The **empty circuit** has every component ablated, and **clean-less-empty** is the untouched model's score less the
empty circuit's. A **row** here is one example of the task.

1. `components` finds them in a model's blocks, and `passes` runs some rows with their gates set.
2. `subject.CircuitSubject` is a checkpoint reading a task. It checks the fast passes against the plain hook.
3. `fitting` fits gates on train and chooses among them on calibration, and `faithfulness` measures circuits on test.
4. `effects` measures each component alone, and `verdicts` judges those numbers.
5. `attention_scores` reads what the heads attend to.

`run` puts these together for one cell, and `remeasure` does part of it again for `verify`. `whole_model` serves the
cells of concepts.
"""

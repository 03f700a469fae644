"""Measuring what a mask preserves, and describing concepts.

For a mask, start with `measures.measure`. `replacements` lists the activations to try, `effects` runs them through
the model, and `predictions` compares each prediction with the clean one. `measures` and `task_measures` average
over the examples, `intervals` adds the uncertainty, and `quadratic` estimates the KL to second order.

For a dictionary, `concepts` finds the passages on which each concept fires, `logit_lens` the tokens that it
promotes, `concept_effects` what ablating it does, and `matching` its partner in another checkpoint.

`remeasure` computes the numbers again in a slow and plain way, for `cdtrack verify`.
"""

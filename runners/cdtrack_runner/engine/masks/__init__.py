"""Fitting a mask: a gate for each concept, with as few open as will keep what the objective asks for.

Start with `fitting.fit`. Each module of `objectives` gives one loss, and `objectives.downstream` is the simplest.
`losses` has the base classes that let many masks share a pass, and `batches` picks each step's examples.
"""

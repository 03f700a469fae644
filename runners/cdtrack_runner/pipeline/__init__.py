"""From cells to their results: the steps that workers and `cdtrack.analyze` have in common.

The pipeline decides what to compute and in which order. It leaves all arithmetic to `engine`, and all storage to
its caller. Read it in this order:

1. `run.run` takes a `group.Group` of cells, and picks the code for their kind.
2. `concept_cells`, `behaviour_cells` and `circuit_cells` are that code. Each calls the engine, and hands the
   results to `Group.finish`.
3. `shared_results` gets what cells of concepts share, such as K and the dictionaries. It reads them from a
   `store.ResultStore`, and computes and stores those that are missing.
4. `model_cache` keeps one checkpoint in memory, and retries in smaller chunks if memory runs out.
5. `inputs` turns stored text into the engine's examples.

A worker's store is PostgreSQL and MLflow (`worker/store.py`). The store of `analyze` is in memory
(`analysis/store.py`).

A cell's **target** checkpoint is the one that is run, and its **source** is the one whose concepts are gated. They
differ only for the objective `transfer`. A **budget** is the rule that gives K, the number of concepts. The
engine's `__init__.py` defines the method's other words.
"""

"""A worker: one process that takes cells from the queue in PostgreSQL and computes them, whatever fails around it.

A **cell** is one unit of work, such as one mask at one layer of one checkpoint. Read its way in this order:

1. `loop` **claims** a group of cells that can share work. Each claim is a new **attempt** at the cell, and comes
   with a **lease**, which a thread in `lease` keeps renewing. If the worker dies, the lease ends and another worker
   takes the cell.
2. `claim` hands the cells to `pipeline.run`, and decides what each error means for them.
3. `checkpoints` gives the pipeline its models, which `weights` loads and `downloads` fetches.
4. `store` and `inputs` give the pipeline what cells share: rows from PostgreSQL and, through `files`, tensors from
   MLflow.
5. `publisher` uploads a finished cell's file, and then commits its result. The database accepts it only from the
   cell's latest attempt.

A claimed cell that is not finished either **fails**, which counts against its attempts, or is **handed back** to
the queue at no cost. A worker hands cells back when it is stopped, and when it **declines** a checkpoint that this
machine cannot run.

Between claims, `lineage`, `lost_files` and `missing_effects` do the work that belongs to no waiting cell. `retry`
waits for a service that is down, and `signals` stops the worker without losing a result. `device`, `plug_ins`,
`display` and `timings` choose the hardware, find other packages' methods, show progress and count time.
`in_process` runs a worker from Python.
"""

"""The names that studies, the database and the engine agree on.

The engine holds one module for each method and each objective, under the same name. `methods` has a method's full id.
"""

# Part of every cell's identity. A release that changes any number raises it, unless that number was wrong.
METHOD_VERSION = 1

DEFAULT_METHODS = ("svd", "ica", "nmf", "seminmf")
NEURONS, TOPK = "neurons", "topk"
# These have at most as many concepts as the activations have dimensions.
LOW_RANK_METHODS = (*DEFAULT_METHODS, "pca", "nmf_signed", "random")
METHODS = (*LOW_RANK_METHODS, NEURONS, TOPK)
BASELINES = ("random", NEURONS)
# These take away the train mean, which costs a dimension.
CENTRED_METHODS = ("ica", "pca")

TRANSFER = "transfer"
DEFAULT_OBJECTIVES = ("reconstruction", "fixed_head", "downstream", TRANSFER)
# Only a task has this objective.
TASK = "task"
DEFAULT_TASK_OBJECTIVES = (TASK, "downstream", TRANSFER)
FISHER = "fisher"
OBJECTIVES = (*DEFAULT_OBJECTIVES, TASK, FISHER)

SITES = ("mlp", "attention", "residual")
ALL = "all"
POSITIONS = ("target", ALL)

BUILTIN_TASKS = ("agreement", "induction", "ioi", "greater_than")

PRECISIONS = ("float32", "tf32", "bfloat16")
DTYPES = ("float32", "bfloat16")

# What an interval needs on test, as equally large documents. The engine has the same number.
FEWEST_DOCUMENTS = 10

SPLITS = ("train", "calibration", "test")

"""The names that studies, the database and the engine agree on.

The engine holds one module for each method and each objective, under the same name.
"""

# Part of every cell's identity. A release that changes any number raises it.
METHOD_VERSION = 1

DEFAULT_METHODS = ("svd", "ica", "nmf", "seminmf")
METHODS = (*DEFAULT_METHODS, "pca", "nmf_signed")

TRANSFER = "transfer"
OBJECTIVES = ("reconstruction", "fixed_head", "downstream", TRANSFER)

SPLITS = ("train", "calibration", "test")

"""One module for each objective, named as in `cdtrack.catalogue.OBJECTIVES`.

A module has `loss(subject, decoder) -> Loss`; masks with equal losses are batched. If its masks do not
decode through the cell's own dictionary, it also has `decoders(subject, cells, precision) -> list[Decoder]`.
"""

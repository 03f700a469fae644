"""One module for each objective, named as in `cdtrack.domain.catalogue.OBJECTIVES`.

A module has `loss(activations, decoder) -> Loss`. If its masks do not
decode through the cell's own dictionary, it also has `decoders(activations, cells, precision) -> list[Decoder]`.
"""

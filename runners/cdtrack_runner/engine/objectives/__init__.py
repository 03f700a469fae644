"""One module for each objective, named as in `cdtrack.catalogue.OBJECTIVES`.

A module has `loss(subject, layer) -> Loss`. If its masks do not decode through the cell's own dictionary,
it also has `decoders(subject, cells) -> list[Decoder]`.
"""

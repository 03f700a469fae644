"""The method: tensors in, numbers out."""

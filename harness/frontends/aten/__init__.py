"""The catalogue: aten's overloads as ops, with cases grown from OpInfo's samples."""

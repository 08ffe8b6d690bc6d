"""Linear algebra on stacks of matrices: products, Newton-Schulz, QR and triangular inverses."""

"""The k largest, the k-th smallest and the median, without sorting."""

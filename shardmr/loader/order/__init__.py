"""Which samples make each step of a loader. Any process can work that out, without reading a sample."""

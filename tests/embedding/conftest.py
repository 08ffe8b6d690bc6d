from support.c_compiler import backend  # noqa: F401

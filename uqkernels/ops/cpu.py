"""The C++ kernels' wrapper."""


def unsupported(op: str, *args: object) -> str | None:
    return "the C++ extension is not built"

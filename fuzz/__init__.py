"""Fuzz targets. Each module has `run(data)`, which must return for any input, and `seeds()`."""

import pkgutil


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]

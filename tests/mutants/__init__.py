"""Correct implementations that share no code with ours, and faults to plant in them."""

from pathlib import Path
from types import ModuleType


def plant(name, edits=(), keep=None, **settings):
    """The adapter in `name`.py after some replacements, with only the functions in `keep`."""
    path = Path(__file__).with_name(f"{name}.py")
    source = path.read_text(encoding="utf-8")
    for old, new in edits:
        assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times in {path.name}"
        source = source.replace(old, new)
    code = ModuleType(name)
    exec(compile(source, path, "exec"), vars(code))
    vars(code).update(settings)
    if keep is None:
        return code
    adapter = ModuleType(name)
    vars(adapter).update({k: v for k, v in vars(code).items() if k in keep or k.isupper()})
    return adapter

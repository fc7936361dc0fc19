#!/usr/bin/env python3
"""Checks that the modules of every crate import each other in one direction.

Each source file is a module. One depends on another if it names an item that the other defines,
directly or through a re-export. Declaring a child module and re-exporting from it count for nothing.
The provider's top-level modules must also keep to the order of PROVIDER_LAYERS.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Each may import only those before it.
PROVIDER_LAYERS = [
    *("log", "settings", "sockets", "thread", "core_provider"),
    *("credentials", "auth_key", "handshake", "lease_monitor"),
    *("key_domain", "cq_hook", "ep_hook", "tracker"),
    *("fabric", "domain", "msg", "rdm"),
    *("extension", "provider"),
]

# A module or an item, by its path from the crate's root.
RustPath = tuple[str, ...]


def code_of(file: Path) -> str:
    """The file's source without its comments, strings and tests."""
    code = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
    return re.sub(r"""//.*|r#".*?"#|'"'|"(?:\\[\s\S]|[^"\\])*\"""", "", code)


def expand(tree: str) -> Iterator[tuple[str, RustPath]]:
    """Each name that the tree of a `use` declaration binds, with its path."""
    prefixes: list[RustPath] = [()]
    for text, end in re.findall(r"([^{},]*)([{},]|$)", tree):
        path_text, _, alias = text.partition(" as ")
        path = prefixes[-1] + tuple(re.findall(r"\w+|\*", path_text))
        if end == "{":
            prefixes.append(path)
        elif text.strip():
            path = path[:-1] if path[-1] == "self" else path
            yield alias.strip() or path[-1], path
        if end == "}":
            prefixes.pop()


class Crate:
    """The modules of one crate."""

    def __init__(self, source: Path) -> None:
        self.code: dict[RustPath, str] = {}
        for file in sorted(source.rglob("*.rs")):
            parts = file.relative_to(source).with_suffix("").parts
            if "bin" not in parts and "tests" not in parts:
                is_index = parts[-1] in ("lib", "main", "mod")
                self.code[parts[:-1] if is_index else parts] = code_of(file)
        self.imports = {
            module: dict(
                pair
                for tree in re.findall(r"\buse\s+([^;]+);", code)
                for pair in expand(tree)
            )
            for module, code in self.code.items()
        }

    def definer(self, module: RustPath, path: RustPath) -> RustPath | None:
        """The module that defines what `module` calls `path`, unless that is in another crate."""
        for index, name in enumerate(path):
            imported = self.imports[module].get(name, (name,))
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.code:
                module = (*module, name)
            elif name != "*" and imported[0] != name:
                return self.definer(module, imported + path[index + 1 :])
            elif name != "self":
                return module if index > 0 else None
        return None

    def dependencies(self, module: RustPath) -> set[RustPath]:
        """The other modules whose items `module` uses."""
        body = re.sub(r"\buse\s+[^;]+;", "", self.code[module])
        paths = re.findall(r"(?<![\w:.])\w+(?:::\w+)*", body)
        used = {tuple(path.split("::")) for path in paths}
        # A trait or a glob is used without being named.
        for tree in re.findall(r"^\s*use\s+([^;]+);", self.code[module], re.MULTILINE):
            used.update(path for _, path in expand(tree))
        definers = (self.definer(module, path) for path in used)
        return {
            definer for definer in definers if definer is not None and definer != module
        }


def circle_in(graph: dict[RustPath, set[RustPath]]) -> str | None:
    """One import circle, if there is any."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " -> ".join(
            "::".join(module) or "crate" for module in reversed(error.args[1])
        )
    return None


def faults(source: Path, layers: list[str]) -> Iterator[str]:
    """What is wrong with the imports of the crate in `source`."""
    crate = Crate(source)
    graph = {module: crate.dependencies(module) for module in crate.code}
    if circle := circle_in(graph):
        yield f"these modules import each other in a circle: {circle}"
    if not layers:
        return
    for module, dependencies in graph.items():
        if module and module[0] not in layers:
            yield f"{module[0]} has no place in PROVIDER_LAYERS"
        elif module:
            allowed = layers[: layers.index(module[0]) + 1]
            for other in dependencies:
                if not other or other[0] not in allowed:
                    yield f"{'::'.join(module)} imports {'::'.join(other)} from a later layer"


def main() -> int:
    """Prints each fault, and gives the exit status."""
    crates = {source: list[str]() for source in sorted(ROOT.glob("crates/*/src"))}
    crates[ROOT / "src"] = PROVIDER_LAYERS
    found = [
        f"{source.relative_to(ROOT)}: {fault}"
        for source, layers in crates.items()
        for fault in faults(source, layers)
    ]
    for line in found:
        print(line, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())

"""No files of `src` import each other in a circle, and neither do its top-level folders.

A path counts as an import of the file that defines the item, however many `pub use` lines lie between. A file that
reaches an item through a `mod.rs` above it imports that `mod.rs` too. Code under `#[cfg(test)]` is left out.
"""

import re
from collections import deque
from dataclasses import dataclass, field

import pytest

from support.project import ROOT

TOKEN = re.compile(
    r"""
    (?P<skipped> //[^\n]* | /\*.*?\*/
        | \b[bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])' )
    | (?:r\#)?\w+ | :: | \S
    """,
    re.VERBOSE | re.DOTALL,
)
CLOSERS = {"(": ")", "[": "]", "{": "}"}
TEST_ATTRIBUTE = ["#", "[", "cfg", "(", "test", ")", "]"]
DEFINERS = {"fn", "struct", "enum", "trait", "type", "const", "static", "union"}


@dataclass(eq=False)
class Module:
    file: str
    parent: "Module | None"
    children: dict = field(default_factory=dict)
    # The names that the module defines, and the paths that its `use` lines give other names to.
    items: set = field(default_factory=set)
    aliases: dict = field(default_factory=dict)
    globs: list = field(default_factory=list)
    # Every path that it writes, in `use` lines or in code.
    paths: list = field(default_factory=list)

    def lineage(self):
        return [self, *self.parent.lineage()] if self.parent else [self]


def tokenize(text):
    return [match[0] for match in TOKEN.finditer(text) if not match["skipped"]]


def is_name(token):
    return token[0].isalpha() or token[0] == "_"


def after_group(tokens, start):
    """The position after the bracket that closes the one at `start`."""
    position = start + 1
    while tokens[position] != CLOSERS[tokens[start]]:
        position = after_group(tokens, position) if tokens[position] in CLOSERS else position + 1
    return position + 1


def after_item(tokens, position):
    """The position after an item, a statement or a field."""
    # Only in a field does a comma end it. In an item it may stand between generic parameters.
    is_field = True
    while position < len(tokens) and tokens[position] not in CLOSERS.values():
        token = tokens[position]
        if token == "{":
            return after_group(tokens, position)
        if token == ";" or (token == "," and is_field):
            return position + 1
        if token in DEFINERS or token == "impl":
            is_field = False
        position = after_group(tokens, position) if token in CLOSERS else position + 1
    return position


def without_tests(tokens):
    kept, position = [], 0
    while position < len(tokens):
        if tokens[position : position + len(TEST_ATTRIBUTE)] == TEST_ATTRIBUTE:
            position = after_item(tokens, position + len(TEST_ATTRIBUTE))
        else:
            kept.append(tokens[position])
            position += 1
    return kept


def read_use_tree(module, tokens, position, prefix):
    """Notes each leaf of the tree at `position`, and returns the position after it."""
    path = list(prefix)
    while tokens[position] not in (",", ";", "}", "as"):
        if tokens[position] == "{":
            position += 1
            while tokens[position] != "}":
                position = read_use_tree(module, tokens, position, path)
                if tokens[position] == ",":
                    position += 1
            return position + 1
        if tokens[position] != "::":
            path.append(tokens[position])
        position += 1
    if path[-1] == "*":
        module.globs.append(path[:-1])
        module.paths.append(path[:-1])
        return position
    if path[-1] == "self":
        path.pop()
    module.paths.append(path)
    if tokens[position] == "as":
        module.aliases[tokens[position + 1]] = path
        return position + 2
    module.aliases[path[-1]] = path
    return position


def read_path(module, tokens, position):
    path = [tokens[position]]
    while tokens[position + 1 : position + 2] == ["::"] and is_name(tokens[position + 2]):
        position += 2
        path.append(tokens[position])
    if len(path) > 1:
        module.paths.append(path)
    return position + 1


def read_module(source, file, tokens, folder, parent):
    """`folder` is where the files of the module's children lie."""
    module = Module(file, parent)
    position, depth = 0, 0
    while position < len(tokens):
        token = tokens[position]
        if token == "mod":
            name = tokens[position + 1]
            if tokens[position + 2] == "{":
                end = after_group(tokens, position + 2)
                child = read_module(source, file, tokens[position + 3 : end - 1], folder / name, module)
            else:
                end = position + 3
                flat = folder / f"{name}.rs"
                child = read_file(source, flat if flat.exists() else folder / name / "mod.rs", folder / name, module)
            module.children[name] = child
            position = end
        elif token == "use" and tokens[position + 1] != "<":
            position = read_use_tree(module, tokens, position + 1, [])
        elif is_name(token):
            if token in DEFINERS and depth == 0:
                module.items.add(tokens[position + 1])
            position = read_path(module, tokens, position)
        else:
            depth += {"{": 1, "}": -1}.get(token, 0)
            position += 1
    return module


def read_file(source, path, folder, parent):
    tokens = without_tests(tokenize(path.read_text(encoding="utf-8")))
    return read_module(source, path.relative_to(source).as_posix(), tokens, folder, parent)


@dataclass
class Target:
    """Where a path leads."""

    module: Module
    is_item: bool = False
    # The modules whose `use` lines it went through.
    via: tuple = ()


def look_up(module, name, pending):
    """What a name means in a module, if it is of this crate. `pending` keeps `use log::log` from looping."""
    if name in module.children:
        return Target(module.children[name])
    if name in module.items:
        return Target(module, is_item=True)
    if (module, name) in pending:
        return None
    pending = pending | {(module, name)}
    paths = [module.aliases[name]] if name in module.aliases else [[*glob, name] for glob in module.globs]
    for path in paths:
        if target := resolve(module, path, pending):
            return Target(target.module, target.is_item, (module, *target.via))
    return None


def resolve(module, path, pending=frozenset()):
    target = Target(module)
    for name in path:
        if target.is_item:
            break
        if name == "crate":
            step = Target(module.lineage()[-1])
        elif name == "super":
            step = Target(target.module.parent)
        elif name == "self":
            step = Target(target.module)
        else:
            step = look_up(target.module, name, pending)
        if step is None:
            # Another crate's item, or one that a macro or `include!` defines in the module reached so far.
            is_generated = target.module is not module and not is_behind_glob(module, path)
            return Target(target.module, True, target.via) if is_generated else None
        target = Target(step.module, step.is_item, target.via + step.via)
    return target


def is_behind_glob(module, path):
    """Whether the path only tries a name behind one of the module's globs."""
    return path[:-1] in module.globs


def all_modules(module):
    yield module
    for child in module.children.values():
        yield from all_modules(child)


def file_imports(source):
    """For each file, the files that it imports, each with one path that does so."""
    imports = {}
    for module in all_modules(read_file(source, source / "lib.rs", source, None)):
        imported = imports.setdefault(module.file, {})
        for path in module.paths:
            target = resolve(module, path)
            if target is None:
                continue
            files = [above.file for above in target.via if above in module.lineage()]
            # Naming a folder imports nothing yet: the paths that start with that name do.
            if target.is_item or not target.module.children:
                files.append(target.module.file)
            for file in files:
                if file != module.file:
                    imported.setdefault(file, "::".join(path))
    return imports


def folder_imports(imports):
    folders = {}
    for file, imported in imports.items():
        folder = file.split("/")[0]
        uses = folders.setdefault(folder, {})
        for other, path in imported.items():
            if other.split("/")[0] != folder:
                uses.setdefault(other.split("/")[0], f"{path} in {file}")
    return folders


def shortest_circle(imports, start):
    queue, seen = deque([[start]]), set()
    while queue:
        trail = queue.popleft()
        for other in imports[trail[-1]]:
            if other == start:
                return trail
            if other not in seen:
                seen.add(other)
                queue.append([*trail, other])
    return None


def circles(imports):
    """A shortest circle through each name that is on one."""
    found = {}
    for start in sorted(imports):
        if circle := shortest_circle(imports, start):
            found.setdefault(frozenset(circle), circle)
    return list(found.values())


def assert_no_circles(imports):
    lines = []
    for circle in circles(imports):
        steps = zip(circle, [*circle[1:], circle[0]], strict=True)
        lines.append("".join(f"{one} --({imports[one][other]})--> " for one, other in steps) + circle[0])
    if lines:
        pytest.fail("\n".join([f"{len(lines)} circles:", *lines]), pytrace=False)


@pytest.fixture(scope="module")
def imports():
    return file_imports(ROOT / "src")


def test_no_files_import_each_other(imports):
    assert_no_circles(imports)


def test_no_folders_import_each_other(imports):
    assert_no_circles(folder_imports(imports))


def test_the_real_sources_are_understood(imports):
    assert "onnx" in folder_imports(imports)["ops"]
    assert "engine" in folder_imports(imports)["cli"]


CRATE = {
    "lib.rs": "mod a; mod b;",
    "a/mod.rs": "mod one; pub mod two; pub use one::One; pub use self::two::*;",
    "a/one.rs": "pub struct One;",
    "a/two.rs": "use super::one::One; pub fn two() {}",
    "b.rs": "use crate::a::{self, One as Uno}; pub fn b() { a::two::two() }",
}


def imports_of_crate(folder, changes):
    for name, text in (CRATE | changes).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return file_imports(folder)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("", None),
        ("use super::two::two;", ["a/one.rs", "a/two.rs"]),
        ("use super::two::*;", ["a/one.rs", "a/two.rs"]),
        ("use crate::{a::{two::{self}}};", ["a/one.rs", "a/two.rs"]),
        ("fn f<'a>(c: &'a u8) { let _ = '\"'; crate::b::b() }", ["a/one.rs", "b.rs"]),
        ("mod inner { use super::super::two; }", ["a/one.rs", "a/two.rs"]),
        ("use super::One as Same;", ["a/one.rs", "a/mod.rs"]),
        ("#[cfg(test)] mod tests { use crate::b::b; } #[cfg(test)] mod absent;", None),
        ("#[cfg(test)] fn f<A, B>(a: [A; 1]) { crate::b::b() }", None),
        ("struct S { #[cfg(test)] a: u8, b: crate::b::B }", ["a/one.rs", "b.rs"]),
        ('/// crate::b::b\nconst S: [&str; 2] = ["\\" crate::b::b", r#"" crate::b::b"#]; /* crate::b::b */', None),
    ],
)
def test_circles_of_files_are_found(tmp_path, code, expected):
    imports = imports_of_crate(tmp_path, {"a/one.rs": f"{code}\npub struct One;"})
    assert shortest_circle(imports, "a/one.rs") == expected


def test_a_re_export_leads_to_the_defining_file(tmp_path):
    changes = {
        "a/mod.rs": "mod one; mod two; pub use one::*; pub use two::*;",
        "a/two.rs": "pub fn second() {}",
        "b.rs": "use crate::a::second;",
    }
    assert list(imports_of_crate(tmp_path, changes)["b.rs"]) == ["a/two.rs"]


def test_folders_can_form_a_circle_where_files_do_not(tmp_path):
    imports = imports_of_crate(tmp_path, {"b.rs": "use crate::a::One;", "a/two.rs": "use crate::b::B;"})
    assert circles(imports) == []
    assert circles(folder_imports(imports)) == [["a", "b.rs"]]

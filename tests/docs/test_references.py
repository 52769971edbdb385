"""Checks that the manual's links, paths, options and signatures exist in the code."""

import inspect
import re
from annotationlib import Format
from pkgutil import resolve_name

import pytest
import typer.main
from manual_pages import PAGE_PATHS, ROOT, read_code_blocks, read_prose

from relscene.cli import COMMANDS, _build_app

API_SECTIONS = dict(
    re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## )", read_prose(ROOT / "docs/api.md"), re.S | re.M)
)
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def list_anchors(path):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_code_snippets(path):
    """Return the page's shell lines and inline code spans."""
    lines = "".join(read_code_blocks(path, "sh")).splitlines()
    return lines + re.findall(r"`([^`]+)`", read_prose(path))


def format_signature(function):
    """Return the signature without annotations and ``self``. A callable default is ``...``."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            default=... if inspect.isfunction(parameter.default) else parameter.default,
        )
        for parameter in inspect.signature(
            function, annotation_format=Format.STRING
        ).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


@pytest.fixture(scope="module")
def options_by_command():
    commands = typer.main.get_command(_build_app(COMMANDS)).commands
    return {
        name: {"--help"}.union(*(option.opts + option.secondary_opts for option in command.params))
        for name, command in commands.items()
    }


def test_relative_links_resolve():
    for path in (*PAGE_PATHS, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"):
        for target in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(path)):
            filename, _, anchor = target.partition("#")
            target_path = path.parent / filename if filename else path
            assert target_path.is_file(), f"{path.name} links to {target}"
            assert not anchor or anchor in list_anchors(target_path), f"{path.name}: {target}"


def test_readme_links_to_every_page():
    readme, *pages = PAGE_PATHS
    assert [page.name for page in pages if f"(docs/{page.name})" not in read_prose(readme)] == []


def test_repository_paths_exist():
    source_paths = [
        path
        for directory in ("src", "scripts", "benchmarks")
        for path in (ROOT / directory).rglob("*")
        if path.suffix in (".py", ".toml")
    ]
    pattern = r"(?<![\w/])(?:docs|benchmarks|scripts|examples|tests)/[\w/-]+\.(?:md|py|jpg)"
    for path in (*PAGE_PATHS, ROOT / "Makefile", *source_paths):
        for name in re.findall(pattern, path.read_text("utf-8")):
            assert (ROOT / name).is_file(), f"{path.name} refers to {name}"


@pytest.mark.parametrize("path", PAGE_PATHS, ids=lambda path: path.name)
def test_options_exist(path, options_by_command):
    """An option must belong to the command or script before it, or else to any command."""
    for snippet in list_code_snippets(path):
        if match := re.search(r"\brelscene ([a-z]+)(.*)", snippet, re.DOTALL):
            known_options, arguments = options_by_command[match[1]], match[2]
        elif match := re.search(r"((?:benchmarks|scripts)/\w+\.py)(.*)", snippet, re.DOTALL):
            known_options = set(OPTION.findall((ROOT / match[1]).read_text("utf-8")))
            arguments = match[2]
        elif snippet.startswith(("pip ", "curl ")):
            continue
        else:
            known_options, arguments = set().union(*options_by_command.values()), snippet
        assert set(OPTION.findall(arguments)) <= known_options, snippet


@pytest.mark.parametrize("owner_name", API_SECTIONS)
def test_api_signatures_match_the_code(owner_name):
    owner = resolve_name(owner_name)
    signatures = re.findall(r"`(\w+)(\(.*?\))`", API_SECTIONS[owner_name])
    assert signatures
    for name, documented_signature in signatures:
        function = owner if name == owner.__name__ else getattr(owner, name)
        assert name + documented_signature == name + format_signature(function)


@pytest.mark.parametrize(
    "module_name", ["relscene", "relscene.datasets", "relscene.evaluation", "relscene.search"]
)
def test_api_page_lists_every_exported_name(module_name):
    documented_names = re.findall(r"`(?:relscene\.)?(\w+)", read_prose(ROOT / "docs/api.md"))
    assert set(resolve_name(module_name).__all__) <= set(documented_names)

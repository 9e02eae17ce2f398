"""MkDocs hooks: the commands' help, and pages for the files outside docs/ that the manual links to.

Links are written as they work in the repository, and are changed here to work in the site.
"""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page
from typer.main import get_command
from typer.testing import CliRunner

from starloom.cli import app

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
_HELP = re.compile(r"<!-- help: (\w+) -->")
_LANGUAGES = {".py": "python", ".hpp": "cpp", ".yml": "yaml", ".sbatch": "sh"}
_sources: dict[str, Path] = {}  # of each Markdown page, by its path in the site


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pending = [ROOT / "README.md", *DOCS.rglob("*.md")]
    seen = set(pending)
    while pending:
        path = pending.pop()
        text = path.read_text()
        if path.suffix == ".md":
            _sources[_in_site(path)] = path
            linked = {(path.parent / target).resolve() for target in _LINK.findall(text)} - seen
            pending += [each for each in linked if each.is_file() and DOCS not in each.parents]
            seen |= linked
        else:
            language = _LANGUAGES.get(path.suffix, "text")
            text = f"# `{path.relative_to(ROOT)}`\n\n````{language}\n{text}````\n"
        if DOCS not in path.parents:
            shown = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _in_site(path), content=text, inclusion=shown))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source = _sources.get(page.file.src_uri)
    if source is None:
        return markdown

    def moved(link: re.Match[str]) -> str:
        target = _in_site((source.parent / link[0]).resolve())
        return posixpath.relpath(target, posixpath.dirname(page.file.src_uri) or ".")

    return _HELP.sub(lambda found: "\n\n".join(_help(found[1])), _LINK.sub(moved, markdown))


def _in_site(path: Path) -> str:
    if DOCS in path.parents:
        return path.relative_to(DOCS).as_posix()
    if path == ROOT / "README.md":
        return "index.md"
    name = path.relative_to(ROOT).as_posix().lstrip(".")
    return f"repository/{name.removesuffix('.md')}.md"


def _help(name: str) -> Iterator[str]:
    """The command's help, or that of each of its subcommands."""
    subcommands = getattr(get_command(app).commands[name], "commands", None)
    for words in [[name, each] for each in subcommands] if subcommands else [[name]]:
        shown = CliRunner().invoke(app, [*words, "--help"], prog_name="starloom", terminal_width=84)
        if shown.exit_code:
            raise RuntimeError(f"`starloom {' '.join(words)} --help` failed: {shown.output}")
        yield f"```text\n{shown.output.rstrip()}\n```"

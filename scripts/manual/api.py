"""Writes docs/api.md from the docstrings: python -m scripts.manual.api"""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from scripts.manual.blocks import ROOT

PAGE = ROOT / "docs" / "api.md"

# Each module's page in the guide. A module's `__all__` lists its public names.
MODULES = {
    "fracbp": "python.md",
    "fracbp.study": "python.md",
    "fracbp.rules": "rules.md",
    "fracbp.optim": "optimizers.md",
    "fracbp.estimators": "estimators.md",
    "fracbp.search": "search.md",
    "fracbp.caputo": "method.md",
    "fracbp.report": "reports.md",
    "fracbp.errors": "python.md",
}
HIDDEN_SIGNATURES = ("Study", "Verdict", "Step", "UserError")  # users never construct these

# "Args:" as Google writes it, or an underlined "Parameters" as scikit-learn does.
_SECTION = re.compile(r"(Args|Parameters|Attributes)(?::|\n-+)\n(.*)", re.DOTALL)
_ENTRY = re.compile(r"^(?:    )?(\w+(?:, \w+)*) ?: ", re.MULTILINE)


def render_page() -> str:
    parts = [
        "# API reference",
        "<!-- Made from the docstrings by `python -m scripts.manual.api`. Edit those, and not this page. -->",
        "These are the public functions and classes. Everything else may change between releases. "
        "The guides have examples.",
        "\n".join(
            f"- [`{name}`](#{name.replace('.', '')}) ([guide]({guide}))" for name, guide in MODULES.items()
        ),
    ]
    names_by_details: dict[tuple[str, str], str] = {}
    for name in MODULES:
        module = import_module(name)
        parts.append(f"## {name}")
        for public in module.__all__:
            parts += _describe_object(public, getattr(module, public), names_by_details)
    return "\n\n".join(parts) + "\n"


def _describe_object(name: str, value: Any, names_by_details: dict[tuple[str, str], str]) -> Iterator[str]:
    """Yield paragraphs. If only the summary differs from an object in `names_by_details`, link to that."""
    if not (inspect.isfunction(value) or value.__module__.startswith("fracbp")):
        return  # a type alias
    yield f"### {name}"
    signature = "" if name in HIDDEN_SIGNATURES else _format_signature(value)
    docstring = _format_docstring(name, value)
    summary, _, details = docstring.partition("\n\n")
    first_name = names_by_details.setdefault((signature, details), name)
    if details and first_name != name:
        yield f"{summary} Its arguments and attributes are those of [`{first_name}`](#{first_name.lower()})."
    else:
        yield f"`{name}{signature}`\n\n{docstring}" if signature else docstring
    if inspect.isclass(value):
        for member_name, member in vars(value).items():
            function = member.fget if isinstance(member, property) else member
            # torch copies an inherited `step` into an optimizer's class, once that has an instance.
            is_defined_here = inspect.isfunction(function) and function.__qualname__.startswith(f"{name}.")
            if is_defined_here and member.__doc__ and not member_name.startswith("_"):
                call = "" if isinstance(member, property) else _format_signature(member)
                yield f"**`{name}.{member_name}{call}`**: {_format_docstring(member_name, member)}"


def _format_signature(function: Any) -> str:
    """Format the signature with defaults but without annotations, which would obscure them."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if isinstance(default, float):
            default = float(f"{default:.4g}")
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _format_docstring(name: str, value: Any) -> str:
    if not value.__doc__:
        raise ValueError(f"{name} is public, and needs a docstring")
    paragraphs = inspect.cleandoc(value.__doc__).split("\n\n")
    # An example block is for `help()`: the guides show the same calls.
    return "\n\n".join(_format_paragraph(each) for each in paragraphs if not each.startswith("Example:\n"))


def _format_paragraph(text: str) -> str:
    """Convert a section of arguments or attributes to a list. Other `text` is already Markdown."""
    section = _SECTION.fullmatch(text)
    if not section:
        return text
    _, *names_and_meanings = _ENTRY.split(section[2])
    items = ["Attributes:\n"] if section[1] == "Attributes" else []
    for names, meaning in zip(names_and_meanings[::2], names_and_meanings[1::2], strict=True):
        quoted = ", ".join(f"`{name}`" for name in names.split(", "))
        items.append(f"- {quoted}: {' '.join(meaning.split())}")
    return "\n".join(items)


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")

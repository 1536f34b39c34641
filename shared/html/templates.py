"""Jinja templates. Every value is escaped, because names come from users and from other sites."""

from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render_template(package: str, template_name: str, **variables: object) -> bytes:
    """Render a template of `package` as UTF-8. It can extend and include the templates of `shared.html`."""
    return _create_environment(package).get_template(template_name).render(variables).encode(errors="replace")


@cache  # An environment keeps its compiled templates.
def _create_environment(package: str) -> Environment:
    loader = ChoiceLoader([PackageLoader(package, "."), PackageLoader("shared.html", ".")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["format_number"] = _format_number
    return environment


def _format_number(value: float | None, decimal_count: int = 0) -> str:
    return "–" if value is None else f"{value:,.{decimal_count}f}"

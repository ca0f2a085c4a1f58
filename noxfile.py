"""Sessions that install the project in an environment of their own. With `--no-venv` they use the current one."""

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"


def install(session: nox.Session, target: str) -> None:
    if session.venv_backend != "none":
        session.install("--editable", target)


@nox.session(name="reproduce-dapro")
def reproduce_dapro(session: nox.Session) -> None:
    """Rerun DA-Pro's tables; without arguments, the demo."""
    install(session, ".")
    session.run("daod-reproduce", "dapro", *session.posargs)


@nox.session(name="reproduce-rpa")
def reproduce_rpa(session: nox.Session) -> None:
    """Rerun RPA's tables; without arguments, the demo."""
    install(session, ".[tsne]")
    session.run("daod-reproduce", "rpa", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests; `-- --benchmark` runs the benchmarks."""
    install(session, ".[dev]")
    session.run("pytest", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install(session, ".[dev]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")

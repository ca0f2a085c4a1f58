"""Sessions that install the project in an environment of their own. With `--no-venv` they use the current one."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

# The tests need ONNX Runtime, which has no build for a later Python.
DEVELOPMENT_PYTHON = Path(".python-version").read_text().strip()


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


@nox.session(python=DEVELOPMENT_PYTHON)
def tests(session: nox.Session) -> None:
    """Run all but the slow tests, on every core. With arguments, such as `-- -m slow`, it is plain pytest."""
    install(session, ".[dev]")
    if session.posargs:
        session.run("pytest", *session.posargs)
    else:
        options = ("--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal", "--benchmark-disable")
        session.run("pytest", "-m", "not slow", *options, env={"OMP_NUM_THREADS": "1"})


@nox.session(python=DEVELOPMENT_PYTHON)
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install(session, ".[dev]")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")

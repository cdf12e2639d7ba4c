"""Finds out whether a stage has the packages that it needs.

Each package is really imported, because a package that can be found may still lack its own dependencies.
"""

from importlib import import_module

_FOR_TESTS = ("pytest", "hypothesis")
# Optuna imports the others only when a study first uses them.
_FOR_TUNING = ("optuna", "sqlalchemy", "alembic", "tkernels.autotune.storing.storages")


def obstacle_to_tests() -> str | None:
    """Return the reason why the tests cannot run here, or None if they can."""
    return _obstacle(_FOR_TESTS)


def obstacle_to_tuning() -> str | None:
    """Return the reason why the tuner cannot run here, or None if it can."""
    return _obstacle(_FOR_TUNING)


def _obstacle(modules: tuple[str, ...]) -> str | None:
    for module in modules:
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            package = (error.name or module).partition(".")[0]
            return f"{package.replace('optuna', 'Optuna')} is not installed"
        except ImportError as error:
            return f"{module} cannot be imported: {error}"
    return None

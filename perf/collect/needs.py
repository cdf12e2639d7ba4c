"""Whether a stage has its packages. They are imported, because finding a package says nothing of its own needs."""

from importlib import import_module

_FOR_TESTS = ("pytest", "hypothesis")
# Optuna imports the others only when a study first uses them.
_FOR_TUNING = ("optuna", "sqlalchemy", "alembic", "tkernels.autotune.storing.storages")


def _obstacle(modules: tuple[str, ...]) -> str | None:
    for module in modules:
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            return f"{(error.name or module).partition('.')[0].replace('optuna', 'Optuna')} is not installed"
        except ImportError as error:
            return f"{module} cannot be imported: {error}"
    return None


def obstacle_to_tests() -> str | None:
    return _obstacle(_FOR_TESTS)


def obstacle_to_tuning() -> str | None:
    return _obstacle(_FOR_TUNING)

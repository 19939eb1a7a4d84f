from tests.warehouse.trials import settings, warehouse  # noqa: F401

from tests.torchtitan import on_cpu  # noqa: F401

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the models are tiny, and the tests may run side by side

from hypothesis import HealthCheck, settings

quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, **quiet)
settings.register_profile("deep", max_examples=1000, **quiet)
settings.load_profile("quick")

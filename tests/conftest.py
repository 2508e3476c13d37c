import os
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers already fill the cores

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.common import fit_eight_schools

if jax.__version_info__ < (0, 11):  # halves the time that the tests' own fits take to compile
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
else:  # the workers already fill the cores
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

settings.register_profile(
    "lpi",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("LPI_EXAMPLES", 5)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("lpi")


@pytest.fixture(scope="session")
def eight_schools():
    return fit_eight_schools()


@pytest.fixture(scope="session")
def reference_data():
    if "LPI_REFERENCE_DATA" not in os.environ:
        pytest.skip("LPI_REFERENCE_DATA is not set")
    return Path(os.environ["LPI_REFERENCE_DATA"])

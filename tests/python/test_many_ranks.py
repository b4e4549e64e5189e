"""A large job stays within the descriptors that docs/accelerators.md states."""

import json
import statistics
import subprocess
import sys

import pytest
from launching import SCRIPTS, clean_environment, repeats


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "ranks"), [("fake", repeats(64, 512)), ("convoy", 32)])
def test_descriptors_through_set_up_a_save_and_a_regrouping(backend, ranks):
    command = [sys.executable, SCRIPTS.with_name("many_ranks.py"), str(ranks), backend]
    output = subprocess.check_output(command, env=clean_environment())
    machines, for_gloo = ranks // 8, ranks if backend == "convoy" else 0
    for phase, by_rank in json.loads(output).items():
        first, *others = (descriptors for descriptors, _, _ in by_rank)
        assert first <= 100 + for_gloo + 3 * ranks + 4 * machines, phase
        assert max(others) <= 100 + for_gloo + 4 * machines, phase
        assert statistics.median(others) <= 30 + for_gloo, phase

"""The guide's service, from its first command to the start of its container. The executor stands in for the GPU."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
GUIDE = (ROOT / "docs" / "guides" / "compiling-ahead.md").read_text()
WITH_NO_GPU = {
    "tkernels tune -- python serve.py": "tkernels run --execute --on-miss tune -- python with_made_up_times.py",
    "tkernels record": "tkernels record --execute",
    "tkernels run": "tkernels run --execute",
}
WITH_MADE_UP_TIMES = """
import serve

def do_bench(launch, quantiles):
    launch()
    return [1.0] * len(quantiles)

serve.rms_norm_kernel.do_bench = do_bench
serve.main()
"""


def first_block(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


def shell(script, folder, **variables):
    script = re.sub("|".join(WITH_NO_GPU), lambda command: WITH_NO_GPU[command[0]], script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, **variables}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.ecosystem
def test_the_container_starts_with_no_tuning_and_no_compiling(tmp_path):
    context = shutil.copytree(ROOT / "examples" / "service", tmp_path / "context")
    (context / "with_made_up_times.py").write_text(WITH_MADE_UP_TIMES)
    shell(f"git init -q\n{first_block('sh')}", context)

    # The first paragraph installs tkernels, which this environment has done already.
    installing, building = first_block("dockerfile").split("\n\n", 1)
    assert installing.endswith("RUN pip install /opt/tkernels")
    folder, variables = None, {}
    for line in filter(None, building.replace("/app", str(tmp_path / "app")).splitlines()):
        match line.split(" ", 1):
            case "WORKDIR", path:
                folder = Path(path)
                folder.mkdir()
            case "ENV", settings:
                variables |= dict(setting.split("=") for setting in settings.split())
            case "COPY", paths:
                *sources, destination = paths.split()
                subprocess.run(["cp", "-r", *sources, folder / destination], cwd=context, check=True)
            case "RUN", command:
                built = shell(command, folder, **variables)
            case "CMD", words:
                started = shell(shlex.join(json.loads(words)), folder, **variables)
            case unknown:
                pytest.fail(f"this test cannot follow {unknown}")

    # Three kinds of length, for fewer than the six configs.
    assert 6 <= int(re.search(r"serve.rms_norm_kernel: (\d+) compiled", built)[1]) < 18
    assert "calls served: 3 by an entry, 0 by a neighbour, 0 by Triton" in started
    compiles = re.findall(r"launches: \d+; compiles: (\d+);", started)
    assert (len(compiles) > 2, set(compiles), started.count("answered a request")) == (True, {"0"}, 3)

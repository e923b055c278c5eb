"""Shows that the emulated tests bite: `python -m tests.emulator.mutations [name ...]`.

Each mutation breaks one line of a kernel, in a copy of the tree. It is caught if a test fails there
that passes here.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.emulator.build import REPOSITORY

# A file under csrc/kernels, some text that stands in it once, and what replaces that.
MUTATIONS = {
    "causal-bound": ("common/visibility.h", "row + high + 1}", "row + high + 2}"),
    "softmax-rescale": ("common/row_max.h", "(before - logit(r, unit))", "(before - before)"),
    "barrier-phase": ("sm90/pipeline.h", ".wait(lap(item));", ".wait(0);"),
    "lse-stride": (
        "common/epilogue.h",
        "at<float>(call.residual, head, query)",
        "at<float>(call.residual, head) + query * call.heads",
    ),
    "gqa-head": (
        "common/query_tile.h",
        "key_head * schedule.packs.value",
        "(call.key_heads - 1 - key_head) * schedule.packs.value",
    ),
}


def run_tests(tree, *selection):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--tb=line", "-m", "emulator"]
    return subprocess.run([*command, *selection], cwd=tree, capture_output=True, text=True)


def is_caught(name):
    source, old, new = MUTATIONS[name]
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for part in ("csrc", "jax_sdpa", "tests"):
            shutil.copytree(REPOSITORY / part, tree / part)
        shutil.copy(REPOSITORY / "pyproject.toml", tree)
        path = tree / "csrc/kernels" / source
        text = path.read_text()
        if text.count(old) != 1:
            sys.exit(f"{name} is out of date: {source} has {old!r} {text.count(old)} times")
        path.write_text(text.replace(old, new))
        report = run_tests(tree, "tests/backends", "-k", "emulated-sm90").stdout

    failed = re.search(r"^FAILED (.+?\])(?: - |$)", report, re.MULTILINE)
    if not failed or "CompileError" in report:
        print(f"{name}: NOT CAUGHT\n{report}")
        return False
    if run_tests(REPOSITORY, failed[1]).returncode:
        print(f"{name}: UNKNOWN, because {failed[1]} fails without the mutation too")
        return False
    reason = re.search(r"^E +(.*)", report, re.MULTILINE)
    print(f"{name}: caught by {failed[1]}\n    {reason[1] if reason else report}")
    return True


if __name__ == "__main__":
    names = sys.argv[1:] or list(MUTATIONS)
    if unknown := set(names) - set(MUTATIONS):
        sys.exit(f"there is no mutation {', '.join(unknown)}: choose from {', '.join(MUTATIONS)}")
    outcomes = [is_caught(name) for name in names]
    sys.exit(not all(outcomes))

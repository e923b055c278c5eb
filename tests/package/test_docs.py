"""The manual's code runs, prints what the manual says it prints, and its links lead somewhere.

A page's `python` blocks run in order, in a process of their own. A `text` block after a line that
ends in "prints:" is the output of the block before it. A block after `<!-- needs a GPU -->` runs
only on one. A `py` block holds signatures, which must be the package's own.
"""

import inspect
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jax_sdpa

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?P<lead>[^\n]*)\n+```(?P<kind>\w*)\n(?P<body>.*?)^```$", re.S | re.M)
SIGNATURE = re.compile(r"^[\w, =]*jax_sdpa\.(?P<name>\w+)\((?P<inside>.*?)\)\n", re.S | re.M)
SEPARATOR = "\f"
EIGHT_CPUS = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}


def examples_of(text):
    """Each block that runs here as [line number, code, the output stated for it or None]."""
    examples, latest = [], None
    for block in BLOCK.finditer(text):
        if block["kind"] == "python":
            latest = [text.count("\n", 0, block.start("body")), block["body"], None]
            if block["lead"] != "<!-- needs a GPU -->" or jax.default_backend() == "gpu":
                examples.append(latest)
        elif block["kind"] == "text" and block["lead"].endswith("prints:"):
            latest[2] = block["body"]
    return examples


def lines_of(text):
    return [line.rstrip() for line in text.strip("\n").splitlines()]


def run_page(page, folder):
    examples = examples_of(page.read_text(encoding="utf-8"))
    # Leading newlines make a traceback point at the page's own lines.
    blocks = ["\n" * line + code for line, code, _ in examples]
    script = folder / "page.py"
    script.write_text(
        f"names = {{'__name__': '__main__'}}\n"
        f"for block in {blocks!a}:\n"
        f"    exec(compile(block, {str(page)!a}, 'exec'), names)\n"
        f"    print(end={SEPARATOR!a})\n"
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "PYTHONUTF8": "1",
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",  # a GPU then gives the same figures
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if page.name == "many-devices.md":
        environment |= EIGHT_CPUS
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    for (line, _, stated), printed in zip(examples, done.stdout.split(SEPARATOR)[:-1], strict=True):
        if stated is not None:
            assert lines_of(printed) == lines_of(stated), f"{page.name}:{line} prints\n{printed}"


@pytest.mark.parametrize(
    "page", [x for x in PAGES if "```python" in x.read_text("utf-8")], ids=lambda page: page.name
)
def test_code_runs(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Intro\n```python\n1 / 0\n```\n", "line 3"),
        ("Intro\n```python\nprint(1)\n```\n\nThis prints:\n\n```text\n2\n```\n", "prints\n *1"),
    ],
)
def test_a_wrong_page_fails(text, message, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=message):
        run_page(tmp_path / "page.md", tmp_path)


def parameters_of(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def check_signatures(text):
    """One that ends in "..." states only the first parameters."""
    for block in (x["body"] for x in BLOCK.finditer(text) if x["kind"] == "py"):
        assert not SIGNATURE.sub("", block), "code that is no signature belongs in a python block"
        for name, inside in SIGNATURE.findall(block):
            listed, is_cut, _ = inside.partition("...")
            stated = parameters_of(eval(f"(lambda {listed}: None)", {"jnp": jnp}))
            actual = parameters_of(getattr(jax_sdpa, name))
            assert stated == actual[: len(stated) if is_cut else None], name


def test_signatures_are_those_of_the_package():
    for page in PAGES:
        check_signatures(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("line", ["jax_sdpa.zigzag(x, num_shards, axis=0)", "print(1)"])
def test_a_wrong_signature_fails(line):
    with pytest.raises(AssertionError):
        check_signatures(f"Intro\n```py\n{line}\n```\n")


def prose_of(page):
    return BLOCK.sub(r"\g<lead>", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"

"""Turns the JSON of benchmarks.run into the tables of docs/performance.md and the README's chart.

examples:
  python -m benchmarks.report results/benchmark.json --head-dims 64 128
  python -m benchmarks.report results/benchmark.json --page docs/performance.md \\
      --chart docs/images/speedup.svg
  python -m benchmarks.report results/sm80.json --page docs/performance.md --section sm80
"""

import argparse
import json
import pathlib
import sys
from collections.abc import Sequence

from benchmarks import chart, tables


def combine(paths: Sequence[pathlib.Path]) -> tables.Run:
    """Joins runs on one kind of card.

    A later row replaces an earlier one whole, so a speed-up always compares times of one run.
    """
    runs = [json.loads(path.read_text()) for path in paths]
    rows = {}
    for path, run in zip(paths, runs, strict=True):
        if not isinstance(run, dict) or run.get("format") != tables.FORMAT:
            raise ValueError(f"{path} is not a result of benchmarks.run in format {tables.FORMAT}")
        if run["device"] != runs[0]["device"]:
            raise ValueError(f"{path} is from an {run['device']}, not an {runs[0]['device']}")
        for row in run["rows"]:
            rows[row["workload"]["name"], row["workload"]["dtype"], row["pass"]] = row
    return runs[0] | {
        "versions": {name: version for run in runs for name, version in run["versions"].items()},
        "commands": [command for run in runs for command in run["commands"]],
        "rows": list(rows.values()),
    }


def replace_section(page: str, section: str, text: str) -> str:
    """Puts `text` between a page's two comments that name `section`."""
    opening, closing = f"<!-- results: {section} -->\n", f"<!-- end of {section} -->"
    before, _, rest = page.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"the page needs the lines {opening.strip()} and {closing}")
    return before + opening + text + closing + after


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.report",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("results", nargs="+", type=pathlib.Path, help="later files replace earlier files' rows")
    add("--head-dims", nargs="+", type=int, help="keep only the workloads with these")
    add("--page", type=pathlib.Path, help="a page to put the tables in, instead of printing them")
    add("--section", default="main", help="which marked section of the page")
    add("--chart", type=pathlib.Path, help="an SVG file to write")
    options = parser.parse_args(arguments)
    try:
        run = combine(options.results)
        if dims := options.head_dims:
            run["rows"] = [row for row in run["rows"] if row["workload"]["head_dim"] in dims]
        if not tables.titles(run):
            raise ValueError("there are no results to report")
        if options.page:
            page = replace_section(options.page.read_text(), options.section, tables.markdown(run))
            options.page.write_text(page)
        else:
            print(tables.markdown(run))
        if options.chart:
            options.chart.write_text(chart.svg(run))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])

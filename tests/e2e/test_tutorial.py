"""docs/tutorial.md, as it is written, with the real model."""

import os
import re
import subprocess
from pathlib import Path

from tests.server import PATIENCE_S, SORDINO, serving

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def test_the_tutorials_commands_do_what_it_says(tmp_path):
    def run(lines):
        """Each command's output and exit code."""
        script = "".join(f'{line}\necho "@exit $?"\n' for line in lines)
        path = {"PATH": f"{Path(SORDINO).parent}:{os.environ['PATH']}"}
        ran = subprocess.run(
            ["bash", "-c", script],
            cwd=tmp_path,
            env=os.environ | path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=2 * PATIENCE_S,
        )
        return dict(zip(lines, re.findall(r"(.*?)@exit (\d+)\n", ran.stdout, re.S), strict=True))

    def said(start):
        return next(output for line, (output, _) in ran.items() if line.startswith(start))

    lines = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.S)).splitlines()
    serve = lines.index("sordino serve sordino.yaml")
    ran = run(lines[:serve])
    with serving(tmp_path / "sordino.yaml") as server:
        offered = re.search(r"^curl .*", server.output, re.M)[0]
        assert '"choices"' in run(["source keys.env", offered])[offered][0]
        ran |= run(lines[serve + 1 :])

    failed = {line: output for line, (output, code) in ran.items() if code != "0"}
    assert list(failed) == ["$PROBE --html before.html"], failed
    assert f"Next: {lines[serve]}" in said("sordino init")
    assert "Paris" in said("curl")
    assert '"bounded":false' in said("curl")
    assert "A leak was found in: load" in said("$PROBE --html before")
    assert "None was found in: load" in said("$PROBE --html after")
    assert "Medians of time to first token" in said("$PROBE --html after")
    assert "flat charge" in said("sordino tenant show")
    assert "punctual" in said("sordino tenant show")
